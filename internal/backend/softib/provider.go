package softib

import (
	"context"
	"math/rand/v2"
	"net"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/sealed"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// Config configures a Provider. The zero Config works.
type Config struct {
	// Exclusive sets verbs.Traits.Exclusive. An exclusive provider frees an address
	// as soon as nothing uses it. Any other keeps it until its peers have confirmed
	// their disconnection.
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
	softmem.Opener
	network Network
	cfg     Config
}

var _ verbs.DatagramProvider = (*Provider)(nil)

// New returns a provider. It opens no port until it listens or dials.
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
	steering := verbs.SteerNone
	if pr.Backend() == provider.Software {
		steering = verbs.SteerHinted
	}
	return verbs.Traits{
		Steering:       steering,
		Exclusive:      pr.cfg.Exclusive,
		HostRefuses:    true,
		MaxConnectData: cm.MaxConnectData,
		MaxAcceptData:  cm.MaxAcceptData,
		MaxRejectData:  cm.MaxRejectData,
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

// Close shuts down all the ports that the provider has or shares, without telling
// their peers, and waits for their goroutines. Everything that used them fails with
// net.ErrClosed, as does any later use.
func (pr *Provider) Close() error {
	pr.cfg.Ports.closeAll(func(p *port) { p.shutDownLocked(net.ErrClosed) })
	return nil
}

// Kill is like Close, but acts as a kernel does for a process that dies: it tells the
// peer of each connection, with no retransmission. Everything that used the ports
// fails with cause.
func (pr *Provider) Kill(cause error) {
	pr.cfg.Ports.closeAll(func(p *port) {
		for _, q := range p.qps {
			q.failLocked(cause)
		}
		p.processDirtyLocked()
		p.shutDownLocked(cause)
	})
}
