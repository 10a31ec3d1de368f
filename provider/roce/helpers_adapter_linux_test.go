package roce_test

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// This file simulates an adapter that sends to software RoCE through real sockets.
//
// No program sends at line rate, so the simulation goes in rounds. In each, the receiver is
// kept from its socket while the adapter sends all that its rate and the peer's windows
// allow. The receiver then catches up, and the adapter reads its answers.

const (
	adapterMTU = 1024
	// lineRate is the packets in a round. At 100 Gb/s they take 80 µs.
	lineRate = 1024
	// ect0 is the ECN bits with which an adapter sends.
	ect0 = 2
)

// A slowHost is a real port, with a reader that can be held up.
type slowHost struct {
	softib.OverflowPort

	hold     sync.Mutex   // Receive waits for it
	returned int64        // the packets that Receive has returned
	handled  atomic.Int64 // those of them that have been dealt with
	enlarges atomic.Bool  // Enlarge has been called
}

// A slowNetwork opens the one port of a slowHost.
type slowNetwork struct {
	hostNetwork
	host *slowHost
}

func (n slowNetwork) Open(addr netip.Addr) (softib.Port, error) {
	port, err := n.hostNetwork.Open(addr)
	if err != nil {
		return nil, err
	}
	n.host.OverflowPort = port.(softib.OverflowPort)
	return n.host, nil
}

type hostNetwork = udplink.Network // a field called Network would hide that method

func (h *slowHost) Receive(wait bool) ([]softib.Arrival, error) {
	h.handled.Store(h.returned)
	h.hold.Lock()
	h.hold.Unlock() //nolint:staticcheck // it only waits
	arrivals, err := h.OverflowPort.Receive(wait)
	h.returned += int64(len(arrivals))
	return arrivals, err
}

// Enlarge only takes note, so that the buffer stays the same throughout a test.
func (h *slowHost) Enlarge() { h.enlarges.Store(true) }

// An adapter is the simulated sender. One goroutine uses it.
type adapter struct {
	t        *testing.T
	host     *slowHost
	provider *softib.Provider // the receiver's
	local    netip.AddrPort
	remote   netip.Addr
	socket   *net.UDPConn
	envelope ib.Envelope
	cm       *cm.Manager
	qps      []*adapterQP

	sent int64
	// notifications are the CNPs that have arrived, and notifiedFrom is where from.
	notifications [][]byte
	notifiedFrom  netip.AddrPort
}

// An adapterQP is one connection of an adapter.
type adapterQP struct {
	conn *cm.Conn
	// requests are the packets that the peer has yet to acknowledge, from the PSN firstPSN.
	requests []ib.Packet
	firstPSN uint32
	next     int // the index of the request to send next
	rate     int // in packets for each round
	notified bool

	expected uint32 // the PSN of the peer's next request
	ackDue   bool   // the next round acknowledges what has arrived
	// onWrite, if not nil, gets each of the peer's Writes.
	onWrite func(*ib.Packet)
}

// newAdapter returns an adapter whose packets have the given ECN bits, and a software
// provider for it to send to.
func newAdapter(t *testing.T, ecn int) *adapter {
	a := &adapter{t: t, host: new(slowHost), remote: conntest.Loopback()}
	a.provider = softib.New(slowNetwork{udplink.Network{Buffer: udplink.StockBuffer}, a.host}, softib.Config{})
	t.Cleanup(func() { _ = a.provider.Close() })

	var err error
	a.local = netip.AddrPortFrom(conntest.Loopback(), ib.UDPPort)
	a.socket, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(a.local))
	require.NoError(t, err)
	t.Cleanup(func() { a.socket.Close() })
	a.setOption(unix.SOL_SOCKET, unix.SO_NO_CHECK, 1)
	a.setOption(unix.IPPROTO_IP, unix.IP_TOS, ecn)
	a.envelope.Reset(a.local, a.remote)
	a.cm = cm.New(cm.Config{GUID: 0x0002c90300000001, Send: func(_ cm.Route, mad []byte) {
		a.send(ib.Packet{
			Opcode: ib.UDSend, DestQP: ib.ManagementQPN, SourceQP: ib.ManagementQPN, QKey: ib.ManagementQKey,
			Payload: mad,
		})
	}})
	return a
}

func (a *adapter) setOption(level, option, value int) {
	raw, err := a.socket.SyscallConn()
	require.NoError(a.t, err)
	require.NoError(a.t, raw.Control(func(fd uintptr) {
		require.NoError(a.t, unix.SetsockoptInt(int(fd), level, option, value))
	}))
}

func (a *adapter) route() cm.Route { return cm.Route{Local: a.local.Addr(), Remote: a.remote} }

// firstQPN is the number of an adapter's first queue pair.
const firstQPN = 0x118

// dial connects to a port of the receiver.
func (a *adapter) dial(port uint16, privateData []byte) *adapterQP {
	q := &adapterQP{rate: lineRate}
	params := cm.Params{QPN: uint32(firstQPN + len(a.qps)), Data: privateData}
	a.qps = append(a.qps, q)
	connected := false
	var err error
	q.conn, err = a.cm.Connect(time.Now(), cm.Dial{
		Local: netip.AddrPortFrom(a.local.Addr(), 0), Remote: netip.AddrPortFrom(a.remote, port),
		Route: a.route(), MTU: adapterMTU, Params: params,
	}, func(err error) {
		require.NoError(a.t, err)
		q.firstPSN = q.conn.Peer.PSN
		connected = true
	})
	require.NoError(a.t, err)
	a.runUntil(func() bool { return connected })
	return q
}

func (a *adapter) send(p ib.Packet) {
	p.PKey = ib.DefaultPKey
	b := p.Append(nil)
	a.envelope.Seal(b, 0)
	_, err := a.socket.WriteToUDPAddrPort(b, netip.AddrPortFrom(a.remote, ib.UDPPort))
	require.NoError(a.t, err)
	a.sent++
}

// dropped returns how many packets the receiver's socket had no room for.
func (a *adapter) dropped() int64 { return int64(a.host.Overflows()) }

// runUntil runs rounds until done returns true.
func (a *adapter) runUntil(done func() bool) {
	deadline := time.Now().Add(testTimeout)
	for !done() {
		dropped := a.dropped()
		a.host.hold.Lock()
		for _, q := range a.qps {
			a.sendBurst(q)
		}
		a.host.hold.Unlock()
		for caughtUp := false; !caughtUp; {
			require.True(a.t, time.Now().Before(deadline), "the transfer is stuck")
			caughtUp = a.host.handled.Load()+a.dropped() == a.sent
			a.readAnswers()
		}
		for _, q := range a.qps {
			if a.dropped() > dropped {
				q.next = 0 // A NAK or the ACK timeout makes it go back.
			}
			q.adjustRate()
		}
	}
}

// adjustRate does roughly what DCQCN does.
func (q *adapterQP) adjustRate() {
	if q.notified {
		q.rate = max(q.rate/2, 1)
	} else {
		q.rate = min(q.rate+lineRate/64, lineRate)
	}
	q.notified = false
}

func (a *adapter) sendBurst(q *adapterQP) {
	if q.ackDue {
		q.ackDue = false
		a.send(ib.Packet{Opcode: ib.Acknowledge, DestQP: q.conn.Peer.QPN, PSN: q.expected - 1, Syndrome: ib.ACKUnlimited})
	}
	end := min(q.next+q.rate, len(q.requests))
	for ; q.next < end; q.next++ {
		p := q.requests[q.next]
		p.DestQP = q.conn.Peer.QPN
		p.PSN = (q.firstPSN + uint32(q.next)) & ib.Mask24
		p.AckRequest = q.next%16 == 0 || q.next == end-1
		a.send(p)
	}
}

// readAnswers handles packets until none has come for a moment.
func (a *adapter) readAnswers() {
	for buf := make([]byte, 2*adapterMTU); ; {
		require.NoError(a.t, a.socket.SetReadDeadline(time.Now().Add(500*time.Microsecond)))
		n, from, err := a.socket.ReadFromUDPAddrPort(buf)
		if err != nil {
			return
		}
		var p ib.Packet
		require.NoError(a.t, p.Parse(buf[:n]))
		if p.DestQP == ib.ManagementQPN {
			a.cm.Receive(time.Now(), a.route(), p.Payload)
			continue
		}
		if p.Opcode == ib.CNP {
			a.notifications = append(a.notifications, slices.Clone(buf[:n]))
			a.notifiedFrom = from
		}
		a.qps[p.DestQP-firstQPN].input(&p)
	}
}

func (q *adapterQP) input(p *ib.Packet) {
	switch {
	case p.Opcode == ib.CNP:
		q.notified = true
	case p.Opcode == ib.Acknowledge:
		acked := int((p.PSN - q.firstPSN + 1) & ib.Mask24)
		if p.Syndrome.Kind() != ib.ACK {
			acked--
		}
		if acked >= 0 && acked <= len(q.requests) {
			q.requests = q.requests[acked:]
			q.firstPSN += uint32(acked)
			q.next = max(q.next-acked, 0)
		}
	case p.PSN != q.expected:
		q.ackDue = true // This is a retransmission, since the rounds are slow.
	default:
		q.expected++
		q.ackDue = true
		if q.onWrite != nil {
			q.onWrite(p)
		}
	}
}

var zeros [adapterMTU]byte

// write posts a Write of n zeros.
func (q *adapterQP) write(addr uint64, key uint32, n int) {
	for off := 0; off < n; off += adapterMTU {
		size := min(n-off, adapterMTU)
		q.requests = append(q.requests, ib.Packet{
			Opcode: ib.WriteOnly, Addr: addr + uint64(off), Key: key, Length: uint32(size), Payload: zeros[:size],
		})
	}
}

// An adapterStream is the sending end of an rsockets stream. It fills each buffer at once.
type adapterStream struct {
	*adapterQP
	buffers []streamBuffer
	left    int // the bytes that are yet to be posted
}

type streamBuffer struct {
	addr      uint64
	key, size uint32
}

func parseStreamBuffer(b []byte, order binary.ByteOrder) streamBuffer {
	return streamBuffer{order.Uint64(b), order.Uint32(b[8:]), order.Uint32(b[12:])}
}

func (a *adapter) dialStream(port uint16) *adapterStream {
	// This is version 1 with 64 credits, a table of 2 slots, and a first buffer of 1 byte.
	hello := []byte{0: 1, 3: 64, 23: 2, 39: 1}
	s := &adapterStream{adapterQP: a.dial(port, hello)}
	s.buffers = []streamBuffer{parseStreamBuffer(s.conn.Peer.Data[24:], binary.BigEndian)}
	s.onWrite = func(p *ib.Packet) {
		if len(p.Payload) > 0 {
			s.buffers = append(s.buffers, parseStreamBuffer(p.Payload, binary.LittleEndian))
			s.send(0)
		}
	}
	return s
}

// send posts n more bytes, as buffers are announced for them.
func (s *adapterStream) send(n int) {
	s.left += n
	for s.left > 0 && len(s.buffers) > 0 {
		b := &s.buffers[0]
		size := min(s.left, int(b.size))
		s.write(b.addr, b.key, size)
		last := &s.requests[len(s.requests)-1]
		last.Opcode, last.Imm = ib.WriteOnlyImm, uint32(size)
		s.left -= size
		b.addr += uint64(size)
		b.size -= uint32(size)
		if b.size == 0 {
			s.buffers = s.buffers[1:]
		}
	}
}

func (s *adapterStream) done() bool { return s.left == 0 && len(s.requests) == 0 }
