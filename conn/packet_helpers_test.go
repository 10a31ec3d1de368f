package conn_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	packetPort    = 7471
	packetTimeout = qos.DefaultFailureTimeout
	// packetWaitLimit bounds a wait for something that should happen at once.
	packetWaitLimit = 50 * time.Second
	maxMessage      = 64 << 10
)

// A packetEnd is a PacketConn that records its events.
type packetEnd struct {
	*conn.PacketConn
	t *testing.T

	mu     sync.Mutex
	events []conn.PeerEvent
}

func (e *packetEnd) record(event conn.PeerEvent) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.events = append(e.events, event)
}

func (e *packetEnd) eventsOf(kinds ...conn.PeerEventKind) []conn.PeerEvent {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(e.events), func(event conn.PeerEvent) bool {
		return len(kinds) > 0 && !slices.Contains(kinds, event.Kind)
	})
}

// requireEvents checks all events so far, in virtual time, and their counters.
func (e *packetEnd) requireEvents(want ...conn.PeerEventKind) {
	e.t.Helper()
	synctest.Wait()
	var got []conn.PeerEventKind
	for _, event := range e.eventsOf() {
		got = append(got, event.Kind)
	}
	require.Equal(e.t, want, got, "%v", e.eventsOf())
	s := e.Stats()
	for kind, n := range map[conn.PeerEventKind]int64{
		conn.PeerChanged: s.Changes, conn.PeerLost: s.Losses, conn.PeerReturned: s.Returns,
		conn.PeerEvicted: s.Evictions, conn.PeerShortage: s.Shortages, conn.PeerModeChanged: s.ModeChanges,
	} {
		require.Len(e.t, e.eventsOf(kind), int(n), "the counter of %q", kind)
	}
}

func listenPacket(t *testing.T, lc conn.ListenConfig, network, address string) *packetEnd {
	t.Helper()
	e := &packetEnd{t: t}
	lc.Packet.OnEvent = e.record
	c, err := lc.ListenPacket(context.Background(), network, address)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	e.PacketConn = c.(*conn.PacketConn)
	return e
}

func (e *packetEnd) send(b []byte, to net.Addr) {
	e.t.Helper()
	n, err := e.WriteTo(b, to)
	require.NoError(e.t, err)
	require.Equal(e.t, len(b), n)
}

// expect returns the sender of the next message, which must be want.
func (e *packetEnd) expect(want []byte) *conn.PacketAddr {
	e.t.Helper()
	require.NoError(e.t, e.SetReadDeadline(time.Now().Add(packetWaitLimit)))
	buf := make([]byte, maxMessage)
	n, from, err := e.ReadFrom(buf)
	require.NoError(e.t, err)
	require.True(e.t, bytes.Equal(want, buf[:n]), "a message of %d bytes is not the one of %d", n, len(want))
	require.NoError(e.t, e.SetReadDeadline(time.Time{}))
	return from.(*conn.PacketAddr)
}

// reaches checks that a message of size bytes arrives at to, and returns the sender's
// address as to reports it.
func (e *packetEnd) reaches(to *packetEnd, size int) *conn.PacketAddr {
	e.t.Helper()
	message := conntest.Bytes(byte(size), size)
	e.send(message, to.LocalAddr())
	return to.expect(message)
}

func (e *packetEnd) info(peer *packetEnd) conn.PeerInfo {
	e.t.Helper()
	info, ok := e.Peer(peer.LocalAddr())
	require.True(e.t, ok, "no entry for %v", peer.LocalAddr())
	return info
}

// drain reads until e is closed, and answers each message if echo is set.
func (e *packetEnd) drain(echo bool) {
	go func() {
		buf := make([]byte, maxMessage)
		for {
			n, from, err := e.ReadFrom(buf)
			if err != nil {
				return
			}
			if echo {
				_, _ = e.WriteTo(buf[:n], from) // if this fails, the sender's read does too
			}
		}
	}()
}

// A steadySender writes numbered messages to one address, and ignores errors.
type steadySender struct {
	mu      sync.Mutex
	writes  int
	lastErr error
	every   time.Duration
	stop    func()
}

// Each message of a steadySender begins with steadyTag, and has steadyLen bytes.
const (
	steadyTag = "steady"
	steadyLen = len(steadyTag) + 2
)

func (e *packetEnd) sendSteadily(to net.Addr, every time.Duration) *steadySender {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	s := &steadySender{every: every}
	s.stop = func() {
		cancel()
		running.Wait()
	}
	running.Go(func() {
		for i := uint16(0); ctx.Err() == nil; i++ {
			_, err := e.WriteTo(binary.BigEndian.AppendUint16([]byte(steadyTag), i), to)
			s.mu.Lock()
			s.writes++
			s.lastErr = err
			s.mu.Unlock()
			time.Sleep(every)
		}
	})
	e.t.Cleanup(s.stop)
	return s
}

// err returns the result of the latest write.
func (s *steadySender) err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastErr
}

func (s *steadySender) writeCount() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.writes
}

// requireWithin waits for done, and fails if the sender first makes as many writes
// as fit in limit. Unlike the clock, that count stops while the process is not running.
func (s *steadySender) requireWithin(t *testing.T, limit time.Duration, done func() bool) {
	t.Helper()
	first := s.writeCount()
	giveUp := time.Now().Add(packetWaitLimit)
	for {
		writes := s.writeCount() - first
		if done() {
			return
		}
		require.Less(t, writes, int(limit/s.every), "the writes that were made meanwhile")
		require.True(t, time.Now().Before(giveUp), "the sender is blocked")
		time.Sleep(s.every)
	}
}

// awaitSteady waits until e gets a message from a steady sender.
func (e *packetEnd) awaitSteady(deadline time.Time) {
	e.t.Helper()
	require.NoError(e.t, e.SetReadDeadline(deadline))
	buf := make([]byte, 64)
	n, _, err := e.ReadFrom(buf)
	require.NoError(e.t, err)
	require.Equal(e.t, steadyTag, string(buf[:n-2]))
	require.NoError(e.t, e.SetReadDeadline(time.Time{}))
}

// A packetNet is two simulated hosts in virtual time.
type packetNet struct {
	*simfabric.Fabric
	t    *testing.T
	a, b *simfabric.Host
}

func onFabric(t *testing.T, cfg simfabric.Config, rails int, test func(*testing.T, packetNet)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		cfg.Faults.Delay = 10 * time.Microsecond
		f, a, b := simfabric.Pair(cfg, rails)
		t.Cleanup(f.Close)
		test(t, packetNet{f, t, a, b})
	})
}

// onBothKinds runs test on Ethernet and on InfiniBand.
func onBothKinds(t *testing.T, test func(*testing.T, packetNet)) {
	t.Helper()
	for _, kind := range []simfabric.Kind{simfabric.Ethernet, simfabric.InfiniBand} {
		t.Run(kind.String(), func(t *testing.T) { onFabric(t, simfabric.Config{Kind: kind}, 1, test) })
	}
}

func portOf(h *simfabric.Host, port int) netip.AddrPort {
	return netip.AddrPortFrom(h.Port(0).Addr(), uint16(port))
}

func udpAt(h *simfabric.Host, port int) *net.UDPAddr { return net.UDPAddrFromAddrPort(portOf(h, port)) }

func (n packetNet) listen(h *simfabric.Host, port int, cfg conn.PacketConfig) *packetEnd {
	n.t.Helper()
	return listenPacket(n.t, conn.ListenConfig{Providers: h.Providers(), Packet: cfg}, "rdma", portOf(h, port).String())
}

// pair returns an end on each host, both with cfg.
func (n packetNet) pair(cfg conn.PacketConfig) (a, b *packetEnd) {
	n.t.Helper()
	return n.listen(n.a, packetPort, cfg), n.listen(n.b, packetPort, cfg)
}

// foreign returns a queue pair with no PacketConn, which behaves as a C program's does.
func (n packetNet) foreign(h *simfabric.Host, port int, cfg verbs.DatagramConfig) verbs.DatagramQP {
	n.t.Helper()
	qp, err := h.Providers()[0].(verbs.DatagramProvider).ListenDatagram(portOf(h, port), cfg)
	require.NoError(n.t, err)
	n.t.Cleanup(func() { qp.Close() })
	return qp
}

func requireTooLong(t *testing.T, err error, size, limit int) {
	t.Helper()
	var tooLong *conn.SizeError
	require.ErrorAs(t, err, &tooLong)
	require.Equal(t, [2]int{size, limit}, [2]int{tooLong.Size, tooLong.Limit})
	require.ErrorIs(t, err, syscall.EMSGSIZE)
	require.ErrorContains(t, err, "limit of "+strconv.Itoa(limit))
}
