package softib

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Ports is a set of open ports. An address can have only one connection manager, so
// all providers that may use the same address must share one Ports. The zero value is
// an empty set.
type Ports struct {
	mu      sync.Mutex // comes before port.mu
	byAddr  map[netip.Addr]*port
	running map[*port]bool // the ports whose background reader has not finished
	retired Counters       // the totals of the ports that have finished
	closed  bool
	readers sync.WaitGroup // the background readers

	mtus mtuCache
}

// acquirePort returns the port of an address, and opens it if need be. The caller gets
// a reference to the port, which it must release.
func (pr *Provider) acquirePort(addr netip.Addr) (*port, error) {
	if !addr.IsValid() || addr.IsUnspecified() {
		return nil, fmt.Errorf("%w: %s binds single addresses, not %v", verbs.ErrNoDevice, verbs.Name(pr), addr)
	}
	ps := pr.cfg.Ports
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.closed {
		// The network may know a more precise reason, such as a removed device.
		_, reason := pr.network.Devices()
		return nil, cmp.Or(reason, net.ErrClosed)
	}
	if p := ps.byAddr[addr]; p != nil {
		p.mu.Lock()
		alive := p.err == nil
		p.refs++
		p.mu.Unlock()
		if alive {
			return p, nil
		}
	}
	link, err := pr.network.Open(addr)
	if err != nil {
		return nil, err
	}
	p := newPort(link, addr, pr.cfg)
	if ps.byAddr == nil {
		ps.byAddr = make(map[netip.Addr]*port)
		ps.running = make(map[*port]bool)
	}
	ps.byAddr[addr] = p
	ps.running[p] = true
	ps.readers.Go(func() {
		p.readInBackground()
		ps.retire(p)
	})
	return p, nil
}

// retire removes a port that has shut down, and keeps its counters.
func (ps *Ports) retire(p *port) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.byAddr[p.addr] == p {
		delete(ps.byAddr, p.addr)
	}
	delete(ps.running, p)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.addCountersLocked(&ps.retired)
}

// closeAll calls shutDown on each port with its lock held, and waits for the
// background readers. No port can be opened afterwards.
func (ps *Ports) closeAll(shutDown func(*port)) {
	ps.mu.Lock()
	ps.closed = true
	for p := range ps.running {
		p.lock()
		shutDown(p)
		p.unlock()
	}
	ps.mu.Unlock()
	ps.readers.Wait()
}

// Counters count packets. They convert to roce.Stats, which describes the fields.
type Counters struct {
	Sent, Received                             int64
	Malformed, Truncated, Corrupt, Unsolicited int64
	Overflowed                                 int64
	Retransmitted, Timeouts                    int64
	Duplicates, OutOfSequence                  int64
	NotReady                                   int64
	Keepalives                                 int64
	Resolutions                                int64
	CongestionNotifications                    int64
}

// Counters returns the totals of all ports, including those that have closed.
func (ps *Ports) Counters() Counters {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	total := ps.retired
	for p := range ps.running {
		p.mu.Lock()
		p.addCountersLocked(&total)
		p.mu.Unlock()
	}
	return total
}

// addCountersLocked adds to c the counters of the port, its connection manager and
// its queue pairs.
func (p *port) addCountersLocked(c *Counters) {
	own, cmStats, rcStats := &p.counters, p.cm.Stats(), &p.rcStats
	c.Sent += own.Sent
	c.Received += own.Received
	c.Malformed += own.Malformed + cmStats.Malformed
	c.Truncated += own.Truncated
	c.Corrupt += own.Corrupt
	c.Unsolicited += own.Unsolicited + cmStats.Unsolicited
	c.Overflowed += own.Overflowed + cmStats.Overflowed
	c.Retransmitted += rcStats.Retransmitted + cmStats.Retransmitted
	c.Timeouts += rcStats.Timeouts
	c.Duplicates += rcStats.Duplicates + cmStats.Duplicates
	c.OutOfSequence += rcStats.OutOfSequence
	c.NotReady += rcStats.NotReady
	c.Keepalives += own.Keepalives
	c.CongestionNotifications += own.CongestionNotifications
	c.Resolutions += cmStats.Resolutions
}
