package softib

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/base/sealed"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// Config configures a Provider. The zero Config works.
type Config struct {
	// Exclusive is the trait of that name. Such a provider frees an address the
	// moment that nothing uses it. Any other keeps it until its peers have
	// confirmed their disconnection.
	Exclusive bool
	// Ports, if not nil, is shared with other providers on the same network.
	// An address keeps the settings of the provider that opened it.
	Ports *Ports
	// Rand is the source of queue pair numbers, PSNs and IDs. It must be safe
	// for concurrent use. If it is nil, the runtime's ChaCha8 generator is used,
	// which a peer cannot predict.
	Rand func() uint64
}

// A Provider is a verbs.DatagramProvider over a Network.
type Provider struct {
	sealed.Seal
	network Network
	cfg     Config
}

var _ verbs.DatagramProvider = (*Provider)(nil)

// New returns a provider. It holds nothing until it listens or dials.
func New(network Network, cfg Config) *Provider {
	if cfg.Ports == nil {
		cfg.Ports = new(Ports)
	}
	if cfg.Rand == nil {
		cfg.Rand = rand.Uint64
	}
	return &Provider{network: network, cfg: cfg}
}

// Network implements provider.Provider.
func (pr *Provider) Network() string { return pr.network.Network() }

// Backend implements provider.Provider.
func (pr *Provider) Backend() provider.Backend { return pr.network.Backend() }

// Devices implements provider.Provider.
func (pr *Provider) Devices() ([]provider.Device, error) { return pr.network.Devices() }

// Traits implements verbs.Provider.
func (pr *Provider) Traits() verbs.Traits {
	return verbs.Traits{
		Exclusive:      pr.cfg.Exclusive,
		MaxConnectData: cm.MaxConnectData, MaxAcceptData: cm.MaxAcceptData, MaxRejectData: cm.MaxRejectData,
	}
}

// Route implements verbs.Provider.
func (pr *Provider) Route(ctx context.Context, q verbs.Query) (provider.Path, error) {
	path, err := pr.network.Route(ctx, q)
	if err == nil {
		path.Provider = pr
	}
	return path, err
}

// Paths implements verbs.Provider.
func (pr *Provider) Paths(ctx context.Context, q verbs.Query) ([]provider.Path, error) {
	paths, err := pr.network.Paths(ctx, q)
	for i := range paths {
		paths[i].Provider = pr
	}
	return paths, err
}

// Watch implements verbs.Provider.
func (pr *Provider) Watch(notify func(verbs.Change)) (stop func(), err error) {
	return pr.network.Watch(notify)
}

// Counters returns the totals of all the ports that the provider has or shares.
func (pr *Provider) Counters() Counters { return pr.cfg.Ports.Counters() }

// Counters returns the totals of all the ports that there have been.
func (ps *Ports) Counters() Counters {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	total := ps.retired
	for p := range ps.running {
		p.mu.Lock()
		total.add(p)
		p.mu.Unlock()
	}
	return total
}

// Close pulls the plug on all the ports that the provider has or shares, without
// a word to their peers, and waits for their goroutines. Everything that used
// them fails with net.ErrClosed, as does any later use.
func (pr *Provider) Close() error {
	pr.stop(func(p *port) { p.shutDown(net.ErrClosed) })
	return nil
}

// Kill is Close as a kernel does it for a process that dies: each connection's
// peer is sent word, once. What used the ports fails with cause.
func (pr *Provider) Kill(cause error) {
	pr.stop(func(p *port) {
		for _, q := range p.qps {
			q.fail(cause)
		}
		p.settle()
		p.shutDown(cause)
	})
}

func (pr *Provider) stop(end func(*port)) {
	ps := pr.cfg.Ports
	ps.mu.Lock()
	ps.closed = true
	for p := range ps.running {
		p.lock()
		end(p)
		p.unlock()
	}
	ps.mu.Unlock()
	ps.pumps.Wait()
}

// Ports is a set of open ports. Since an address has one connection manager,
// all providers that may use the same address must share one. The zero value is
// empty. Its lock comes before a port's.
type Ports struct {
	mu      sync.Mutex
	byAddr  map[netip.Addr]*port
	running map[*port]bool
	retired Counters
	closed  bool
	pumps   sync.WaitGroup

	widths widths
}

// hold returns the port of an address, which the caller must release.
func (pr *Provider) hold(addr netip.Addr) (*port, error) {
	if !addr.IsValid() || addr.IsUnspecified() {
		return nil, fmt.Errorf("%w: %s binds single addresses, not %v", verbs.ErrNoDevice, verbs.Name(pr), addr)
	}
	ps := pr.cfg.Ports
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.closed {
		_, why := pr.network.Devices() // which may know
		return nil, cmp.Or(why, net.ErrClosed)
	}
	if p := ps.byAddr[addr]; p != nil {
		p.mu.Lock()
		alive := p.err == nil
		p.users++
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
		ps.byAddr, ps.running = make(map[netip.Addr]*port), make(map[*port]bool)
	}
	ps.byAddr[addr], ps.running[p] = p, true
	ps.pumps.Go(func() {
		p.pump()
		ps.retire(p)
	})
	return p, nil
}

func (ps *Ports) retire(p *port) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.byAddr[p.addr] == p {
		delete(ps.byAddr, p.addr)
	}
	delete(ps.running, p)
	p.mu.Lock()
	defer p.mu.Unlock()
	ps.retired.add(p)
}

// Counters are roce.Stats.
type Counters struct {
	Sent, Received                             int64
	Malformed, Truncated, Corrupt, Unsolicited int64
	Overflowed                                 int64
	Retransmitted, Timeouts                    int64
	Duplicates, OutOfSequence                  int64
	NotReady                                   int64
	Keepalives                                 int64
	Resolutions                                int64
}

func (c *Counters) add(p *port) {
	own, mgmt, data := &p.counters, p.cm.Stats(), &p.stats
	c.Sent += own.Sent
	c.Received += own.Received
	c.Malformed += own.Malformed + mgmt.Malformed
	c.Truncated += own.Truncated
	c.Corrupt += own.Corrupt
	c.Unsolicited += own.Unsolicited + mgmt.Unsolicited
	c.Overflowed += own.Overflowed + mgmt.Overflowed
	c.Retransmitted += data.Retransmitted + mgmt.Retransmitted
	c.Timeouts += data.Timeouts
	c.Duplicates += data.Duplicates + mgmt.Duplicates
	c.OutOfSequence += data.OutOfSequence
	c.NotReady += data.NotReady
	c.Keepalives += own.Keepalives
	c.Resolutions += mgmt.Resolutions
}
