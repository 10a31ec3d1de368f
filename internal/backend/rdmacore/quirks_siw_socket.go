//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A kernelSocket is one of siw's TCP sockets, seen through sock_diag. Its count
// of acknowledged bytes proves that earlier requests have reached the peer.
type kernelSocket struct {
	diag    *socketDiag
	request []byte // a struct inet_diag_req_v2
}

// tcpInfoAttr is the attribute of a reply that holds a struct tcp_info.
const tcpInfoAttr = 2

// A socketDiag is a netlink socket for asking the kernel about TCP sockets. A device keeps
// one open, so that its connections have their proofs when no descriptor is free.
type socketDiag struct {
	mu     sync.Mutex
	handle nl.SocketHandle
}

// openSocketDiag returns nil and no error if the process may not use sock_diag.
func openSocketDiag() (*socketDiag, error) {
	socket, err := nl.Subscribe(unix.NETLINK_SOCK_DIAG)
	switch {
	case err == nil:
		return &socketDiag{handle: nl.SocketHandle{Socket: socket}}, nil
	case verbs.DescriptorShortage(err) != nil:
		return nil, verbs.ExplainShortage(fmt.Errorf("open a sock_diag socket: %w", err))
	}
	return nil, nil
}

// close makes later queries fail. d may be nil.
func (d *socketDiag) close() {
	if d == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.handle.Socket.Close()
}

// query sends a struct inet_diag_req_v2, and returns the replies.
func (d *socketDiag) query(request []byte) ([][]byte, error) {
	req := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, 0)
	req.AddRawData(request)
	req.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_SOCK_DIAG: &d.handle}
	d.mu.Lock()
	defer d.mu.Unlock()
	return req.Execute(unix.NETLINK_SOCK_DIAG, nl.SOCK_DIAG_BY_FAMILY)
}

// socketFinder returns a function that returns the socket beneath a connection,
// or nil if none can be seen. The function looks the socket up only once.
func (d *device) socketFinder(local, remote netip.AddrPort) func() *kernelSocket {
	if d.diag == nil {
		return func() *kernelSocket { return nil }
	}
	return sync.OnceValue(func() *kernelSocket { return d.diag.findSocket(local, remote) })
}

// findSocket returns nil if the kernel does not show the socket to this process.
func (d *socketDiag) findSocket(local, remote netip.AddrPort) *kernelSocket {
	request := make([]byte, 56)
	request[0] = unix.AF_INET6
	if local.Addr().Is4() {
		request[0] = unix.AF_INET
	}
	request[1] = unix.IPPROTO_TCP
	request[2] = 1 << (tcpInfoAttr - 1)
	binary.BigEndian.PutUint16(request[8:], local.Port())
	binary.BigEndian.PutUint16(request[10:], remote.Port())
	copy(request[12:], local.Addr().AsSlice())
	copy(request[28:], remote.Addr().AsSlice())
	const noCookie = 1<<64 - 1
	binary.NativeEndian.PutUint64(request[48:], noCookie)

	s := &kernelSocket{d, request}
	if _, ok := s.state(); !ok {
		return nil
	}
	return s
}

// A socketState counts a socket's bytes.
type socketState struct {
	// written and acked count from the start of the connection. written may be too
	// high: it is the sum of the queued and the acknowledged bytes, which the kernel
	// reads in that order, so an ack between the two counts twice.
	written, acked uint64
	// unread is how many bytes have arrived and have not been read.
	unread uint32
	// received counts the bytes that have arrived.
	received uint64
	// silence is the time since the peer's TCP last sent data or an ack, and
	// sinceData is the time since it last sent data.
	silence, sinceData      time.Duration
	roundTrip, minRoundTrip time.Duration
}

// state fails unless the connection is still established.
func (s *kernelSocket) state() (_ socketState, ok bool) {
	const (
		stateAt, unreadAt, queuedAt, headerLen = 1, 56, 60, 72 // in a struct inet_diag_msg
		established                            = 1
	)
	replies, err := s.diag.query(s.request)
	if err != nil || len(replies) != 1 {
		return socketState{}, false
	}
	reply := replies[0]
	if len(reply) < headerLen || reply[stateAt] != established {
		return socketState{}, false
	}
	attributes, _ := nl.ParseRouteAttr(reply[headerLen:])
	for _, a := range attributes {
		if a.Attr.Type != tcpInfoAttr {
			continue
		}
		// The structure grows with the kernel. Every kernel that has siw has these fields.
		var info unix.TCPInfo
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&info)), unsafe.Sizeof(info)), a.Value)
		queued := binary.NativeEndian.Uint32(reply[queuedAt:])
		return socketState{
			written:      info.Bytes_acked + uint64(queued),
			acked:        info.Bytes_acked,
			unread:       binary.NativeEndian.Uint32(reply[unreadAt:]),
			received:     info.Bytes_received,
			sinceData:    time.Duration(info.Last_data_recv) * time.Millisecond,
			silence:      time.Duration(min(info.Last_ack_recv, info.Last_data_recv)) * time.Millisecond,
			roundTrip:    time.Duration(info.Rtt) * time.Microsecond,
			minRoundTrip: time.Duration(min(info.Min_rtt, info.Rtt)) * time.Microsecond,
		}, true
	}
	return socketState{}, false
}

// needsTCPAckLocked reports whether the completion with the given ID must wait for
// TCP's acknowledgement. It needs q.pollMu.
func (q *queuePair) needsTCPAckLocked(id uint64) bool {
	switch id &^ idMask {
	case tagProbe:
		return q.probe == probeNeedsTCPAck
	case tagSend:
		return q.sends.needsTCPAck(id & idMask)
	}
	return false
}

// deferUntilTCPAckLocked queues a completion for completeOnTCPAck. It needs q.pollMu.
func (q *queuePair) deferUntilTCPAckLocked(id uint64) {
	q.awaitingTCPAck = append(q.awaitingTCPAck, id)
	if len(q.awaitingTCPAck) == 1 {
		go q.completeOnTCPAck()
	}
}

// completeOnTCPAck runs until q.awaitingTCPAck is empty or the queue pair fails.
func (q *queuePair) completeOnTCPAck() {
	// Only the completions that were queued before a wait began are covered by it.
	covered := 1
	for covered > 0 && q.awaitTCPAck() {
		q.pollMu.Lock()
		if !q.cqClosed {
			for _, id := range q.awaitingTCPAck[:covered] {
				q.completeSendLocked(id)
			}
			q.awaitingTCPAck = slices.Delete(q.awaitingTCPAck, 0, covered)
			q.wake()
		}
		covered = len(q.awaitingTCPAck)
		q.pollMu.Unlock()
	}
}

// awaitTCPAck polls the socket until the peer has acknowledged all that was
// written before the call. It returns false if the queue pair fails first.
func (q *queuePair) awaitTCPAck() bool {
	var pace verbs.AckPacer
	goal := newAckGoal()
	for !q.failed() {
		if state, ok := q.proofs.socket().state(); ok && goal.reached(state) {
			return true
		}
		time.Sleep(pace.Next())
	}
	return false
}

// An ackGoal waits for the acknowledgement of all that was written before it was made.
type ackGoal struct{ bytes uint64 }

func newAckGoal() ackGoal { return ackGoal{bytes: math.MaxUint64} }

// reached takes the socket's latest state. Each state's count of written bytes is
// at least the goal, but one that is too high might never be reached, so the
// lowest is kept.
func (g *ackGoal) reached(state socketState) bool {
	g.bytes = min(g.bytes, state.written)
	return state.acked >= g.bytes
}
