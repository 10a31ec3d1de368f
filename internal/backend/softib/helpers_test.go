package softib_test

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	mtu      = 4096
	capacity = 256 << 10
)

func address(n int) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, byte(n)}) }

var serverAddr, clientAddr = address(1), address(2)

// A network is a softib.Network on which a test can inspect, drop and inject single
// packets. It must be used in a synctest bubble.
type network struct {
	unimplemented

	t *testing.T
	// delay is the time from Send to arrival.
	delay time.Duration
	// These are as in softib.PortInfo.
	hiddenMTU           bool
	uncoalescedCapacity int

	mu    sync.Mutex
	ports map[netip.Addr]*port
	log   []record
	// lost, if not nil, says which packets never arrive.
	lost func(record) bool
	// diagnose, if not nil, gives the cause of a silence.
	diagnose func() error
}

type unimplemented = softib.Network // supplies the methods that no test calls

// A record is a packet that was sent.
type record struct {
	from, to netip.Addr
	ib.Packet
}

func newNetwork(t *testing.T) *network { return &network{t: t, ports: map[netip.Addr]*port{}} }

func (n *network) provider() *softib.Provider {
	p := softib.New(n, softib.Config{})
	n.t.Cleanup(func() { _ = p.Close() })
	return p
}

func (n *network) setup() (s conformance.Setup, client, server *softib.Provider) {
	client, server = n.provider(), n.provider()
	return conformance.Setup{Client: client, Server: server, Local: clientAddr, ListenAddr: serverAddr}, client, server
}

func (n *network) lose(lost func(record) bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.lost = lost
}

// sent returns the packets since the last call.
func (n *network) sent() []record {
	synctest.Wait()
	n.mu.Lock()
	defer n.mu.Unlock()
	log := n.log
	n.log = nil
	return log
}

// inject delivers a packet at once, and waits for its effects.
func (n *network) inject(to netip.Addr, a softib.Arrival) {
	n.arrive(to, a)
	synctest.Wait()
}

func (n *network) arrive(to netip.Addr, arrivals ...softib.Arrival) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if p := n.ports[to]; p != nil {
		p.queue = append(p.queue, arrivals...)
		p.Interrupt()
	}
}

func (*network) Network() string           { return "roce" }
func (*network) Backend() provider.Backend { return provider.Software }

func (*network) Route(_ context.Context, q verbs.Query) (provider.Path, error) {
	return provider.Path{Local: q.Local, Remote: q.Remote}, nil
}

func (n *network) Open(addr netip.Addr) (softib.Port, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	p := &port{network: n, addr: addr, interrupted: make(chan struct{}, 1), closed: make(chan struct{})}
	n.ports[addr] = p
	return p, nil
}

type port struct {
	network             *network
	addr                netip.Addr
	queue               []softib.Arrival
	interrupted, closed chan struct{}
	stoppedUntil        time.Time
	overflows           atomic.Uint32
	enlarged            atomic.Bool
	lastSend            chan struct{} // closed when the packets of the last Send have arrived
}

func (p *port) Info() softib.PortInfo {
	return softib.PortInfo{
		MTU: mtu, Capacity: capacity, Batch: 65000, Direct: true,
		HiddenMTU: p.network.hiddenMTU, UncoalescedCapacity: p.network.uncoalescedCapacity,
	}
}

func (p *port) Overflows() uint32 { return p.overflows.Load() }
func (*port) ReportECN()          {}
func (p *port) Enlarge()          { p.enlarged.Store(true) }

func (p *port) Diagnose(softib.Route, time.Duration) error {
	if p.network.diagnose == nil {
		return nil
	}
	return p.network.diagnose()
}

func (*port) PortClosed(softib.Route, time.Duration) bool { return false }

func (*port) Acquire() error { return nil }
func (*port) Release()       {}

func (*port) Resolve(_ context.Context, path provider.Path, _ qos.Class) (softib.Route, error) {
	return softib.Route{Addr: path.Remote.Addr()}, nil
}

func (*port) Describe(softib.Route) provider.Path {
	return provider.Path{MTU: qos.Figure[int]{Value: mtu, Source: qos.Reported}}
}

func (p *port) Send(to softib.Route, packets [][]byte) error {
	n := p.network
	var arrivals []softib.Arrival
	n.mu.Lock()
	for _, b := range packets {
		b := slices.Clone(b)
		r := record{from: p.addr, to: to.Addr}
		if err := r.Parse(b); err != nil {
			n.t.Errorf("%v sent % x: %v", p.addr, b, err)
		}
		n.log = append(n.log, r)
		if n.lost == nil || !n.lost(r) {
			arrivals = append(arrivals, softib.Arrival{From: softib.Route{Addr: p.addr}, Packet: b})
		}
	}
	n.mu.Unlock()
	if n.delay == 0 {
		n.arrive(to.Addr, arrivals...)
		return nil
	}
	// Timers that are due together fire in any order, so each waits for the one before.
	before, done := p.lastSend, make(chan struct{})
	p.lastSend = done
	time.AfterFunc(n.delay, func() {
		if before != nil {
			<-before
		}
		n.arrive(to.Addr, arrivals...)
		close(done)
	})
	return nil
}

func (p *port) Receive(wait bool) ([]softib.Arrival, error) {
	if wait {
		select {
		case <-p.interrupted:
		case <-p.closed:
			return nil, net.ErrClosed
		}
		p.sleepIfStopped(100 * time.Microsecond) // The extra time lets the port's timer fire first.
	}
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	arrivals := p.queue
	p.queue = nil
	return arrivals, nil
}

// stop keeps the goroutines of an address from running for a while.
func (n *network) stop(addr netip.Addr, d time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.ports[addr].stoppedUntil = time.Now().Add(d)
}

func (p *port) sleepIfStopped(more time.Duration) {
	p.network.mu.Lock()
	left := time.Until(p.stoppedUntil)
	p.network.mu.Unlock()
	if left > 0 {
		time.Sleep(left + more)
	}
}

func (p *port) NewTimer(f func()) softib.Timer {
	return time.AfterFunc(time.Hour, func() {
		p.sleepIfStopped(0)
		f()
	})
}

func (p *port) Interrupt() {
	select {
	case p.interrupted <- struct{}{}:
	default:
	}
}

func (p *port) Close() error {
	close(p.closed)
	return nil
}

// flush checks that a connection works, and returns the request packet that it sent.
func (n *network) flush(e *conformance.End) ib.Packet {
	n.sent()
	e.Do(verbs.SendWR{Op: verbs.OpFlush})
	sent := n.sent()
	require.Equal(n.t, ib.WriteOnly, sent[0].Opcode)
	return sent[0].Packet
}

// from returns p as it arrives from addr.
func from(addr netip.Addr, p ib.Packet) softib.Arrival {
	return softib.Arrival{From: softib.Route{Addr: addr}, Packet: p.Append(nil)}
}

// management returns a packet for the connection manager.
func management(payload []byte) ib.Packet {
	return ib.Packet{
		Opcode: ib.UDSend, PKey: ib.DefaultPKey, DestQP: ib.ManagementQPN, QKey: ib.ManagementQKey,
		SourceQP: ib.ManagementQPN, Payload: payload,
	}
}

// requests returns the REQs among some packets.
func requests(sent []record) (all []*mad.REQ) {
	for _, r := range sent {
		if _, msg, err := mad.Decode(r.Payload); err == nil {
			if req, ok := msg.(*mad.REQ); ok {
				all = append(all, req)
			}
		}
	}
	return all
}
