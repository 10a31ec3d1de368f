package listen

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

const testPort = 7471

var (
	ip       = netip.MustParseAddr
	wildcard = netip.AddrPortFrom(netip.IPv6Unspecified(), testPort)
)

// A fakeProvider has the addresses that the test gives it, on one device.
type fakeProvider struct {
	verbs.Provider // nil, since the other methods are not called
	network        string
	backend        provider.Backend
	traits         verbs.Traits
	watchErr       error
	devicesErr     error

	mu       sync.Mutex
	device   provider.Device
	listings int                // the calls of Devices
	notify   func(verbs.Change) // nil unless the provider is being watched
}

func newFake(network string, backend provider.Backend, addrs ...string) *fakeProvider {
	p := &fakeProvider{network: network, backend: backend}
	p.setAddrs(addrs...)
	return p
}

func adapter(network string, addrs ...string) *fakeProvider {
	return newFake(network, provider.Adapter, addrs...)
}

// software returns a provider that can bind a wildcard.
func software(network string, addrs ...string) *fakeProvider {
	p := newFake(network, provider.Software, addrs...)
	p.traits.Wildcard = true
	return p
}

func (p *fakeProvider) Network() string           { return p.network }
func (p *fakeProvider) Backend() provider.Backend { return p.backend }
func (p *fakeProvider) Traits() verbs.Traits      { return p.traits }

func (p *fakeProvider) Devices() ([]provider.Device, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listings++
	if p.devicesErr != nil {
		return nil, p.devicesErr
	}
	return []provider.Device{p.device}, nil
}

func (p *fakeProvider) Watch(notify func(verbs.Change)) (stop func(), err error) {
	if p.watchErr != nil {
		return nil, p.watchErr
	}
	p.setNotify(notify)
	return func() { p.setNotify(nil) }, nil
}

func (p *fakeProvider) setNotify(notify func(verbs.Change)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.notify = notify
}

// setAddrs replaces the device's addresses, and does not announce that.
func (p *fakeProvider) setAddrs(addrs ...string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.device.Addrs = nil
	for _, addr := range addrs {
		p.device.Addrs = append(p.device.Addrs, ip(addr))
	}
}

// failListing makes Devices fail with err, unless that is nil.
func (p *fakeProvider) failListing(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.devicesErr = err
}

func (p *fakeProvider) announce(kind verbs.ChangeKind) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.notify(verbs.Change{Kind: kind})
}

func (p *fakeProvider) timesListed() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.listings
}

// A recorder is a Tracer and a dial.Tracer that keeps what it is told.
type recorder struct {
	// onBound, if not nil, is also called for each call of Bound.
	onBound func(dial.Attempt)

	mu     sync.Mutex
	bound  []string
	failed []error
}

func (r *recorder) Bound(a dial.Attempt) {
	if r.onBound != nil {
		r.onBound(a)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.bound = append(r.bound, a.String())
}

func (r *recorder) AttemptFailed(a dial.Attempt) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failed = append(r.failed, a.Err)
}

func (*recorder) Stages(provider.Provider, netip.AddrPort) verbs.Trace { return nil }
func (*recorder) Retry(dial.Attempt, time.Duration)                    {}
func (*recorder) PathEvents() func(multipath.Event)                    { return nil }

// takeBound returns the calls of Bound since it was last called.
func (r *recorder) takeBound() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	bound := r.bound
	r.bound = nil
	return bound
}

func (r *recorder) failures() []error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.failed)
}

// served describes the bindings that have a socket.
func served(bindings []dial.Attempt) []string {
	var open []string
	for _, b := range bindings {
		if b.Err == nil {
			open = append(open, b.String())
		}
	}
	return open
}

// A rig is a simulated fabric on which a client dials a server, over links that take
// a millisecond each. Its Config listens on all of the server's addresses.
type rig struct {
	*simfabric.Fabric
	client, server *simfabric.Host
	Config
	trace recorder
}

func newRig(t *testing.T, rails int) *rig {
	r := new(rig)
	cfg := simfabric.Config{Faults: simfabric.Faults{Delay: time.Millisecond}}
	r.Fabric, r.client, r.server = simfabric.Pair(cfg, rails)
	t.Cleanup(r.Close)
	r.Config = Config{
		Providers: []verbs.Provider{providerOf(r.server)},
		Addr:      wildcard,
		Backlog:   verbs.DefaultBacklog,
		Tracer:    &r.trace,
	}
	return r
}

func providerOf(h *simfabric.Host) verbs.Provider { return h.Providers()[0].(verbs.Provider) }

// path returns the client's path to the server over one rail.
func (r *rig) path(t *testing.T, rail int) provider.Path {
	t.Helper()
	remote := netip.AddrPortFrom(r.server.Port(rail).Addr(), testPort)
	path, err := providerOf(r.client).Route(t.Context(), verbs.Query{Remote: remote})
	require.NoError(t, err)
	return path
}

// dialConfig returns the settings with which the client dials over the first rail.
func (r *rig) dialConfig() dial.Config {
	return dial.Config{
		Filter:    dial.Filter{Network: dial.AnyNetwork},
		Address:   fmt.Sprintf("%v:%d", r.server.Port(0).Addr(), testPort),
		Providers: r.client.Providers(),
		Tracer:    new(recorder),
	}
}
