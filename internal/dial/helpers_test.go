package dial_test

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/listen"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func TestMain(m *testing.M) { conntest.Main(m) }

var (
	// peer is the address that fake providers dial. They send nothing.
	peer = netip.MustParseAddrPort("10.1.0.2:7471")

	errNoListener = &verbs.RejectError{Reason: verbs.RejectNoListener}
	errRejected   = &verbs.RejectError{Reason: verbs.RejectApplication}
	errLostQuery  = verbs.Transient(fmt.Errorf("%w: the query was lost", verbs.ErrUnreachable))
)

// A behaviour is what a fake provider does on its nth try, counted from 1.
type behaviour func(ctx context.Context, n int) error

func connects(context.Context, int) error { return nil }

func hangs(ctx context.Context, _ int) error {
	<-ctx.Done()
	return verbs.AtStage(verbs.StageRoute, ctx.Err())
}

func fails(err error) behaviour {
	return func(context.Context, int) error { return err }
}

// after waits for d, even if the context ends, and then does next.
func after(d time.Duration, next behaviour) behaviour {
	return func(ctx context.Context, n int) error {
		time.Sleep(d)
		return next(ctx, n)
	}
}

// A fakeProvider has a route to every address, and records its tries.
type fakeProvider struct {
	verbs.Provider // nil, since the other methods are not called
	network        string
	backend        provider.Backend
	routeErr       error

	mu        sync.Mutex
	behaviour behaviour
	tries     []try
}

// A try is one call of an OpenFunc.
type try struct {
	at      time.Time
	path    provider.Path
	options verbs.Options
}

func newFake(b behaviour) *fakeProvider {
	return &fakeProvider{network: "roce", backend: provider.Simulated, behaviour: b}
}

func (p *fakeProvider) Network() string           { return p.network }
func (p *fakeProvider) Backend() provider.Backend { return p.backend }

func (p *fakeProvider) Traits() verbs.Traits { return verbs.Traits{} }

func (p *fakeProvider) Route(_ context.Context, q verbs.Query) (provider.Path, error) {
	return provider.Path{Provider: p, Local: q.Local, Remote: q.Remote}, p.routeErr
}

func (p *fakeProvider) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	p.mu.Lock()
	p.tries = append(p.tries, try{time.Now(), path, cfg.Options})
	n := len(p.tries)
	b := p.behaviour
	p.mu.Unlock()
	return nil, b(ctx, n)
}

func (p *fakeProvider) set(b behaviour) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.behaviour = b
}

func (p *fakeProvider) tried() []try {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.tries)
}

// path returns a path to peer from the named device.
func (p *fakeProvider) path(device string) provider.Path {
	return provider.Path{Provider: p, Device: device, Remote: peer}
}

// openFake is an OpenFunc whose connection is the provider that made it.
func openFake(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*fakeProvider, error) {
	if _, err := p.NewQP(ctx, path, verbs.QPConfig{Options: o}); err != nil {
		return nil, err
	}
	return p.(*fakeProvider), nil
}

// A recorder is a dial.Tracer and a listen.Tracer that keeps what it is told.
type recorder struct {
	mu     sync.Mutex
	stages []verbs.Stage
	delays []time.Duration
	failed []dial.Attempt
}

func (r *recorder) Stages(provider.Provider, netip.AddrPort) verbs.Trace {
	return func(stage verbs.Stage) func(error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.stages = append(r.stages, stage)
		return func(error) {}
	}
}

func (r *recorder) Retry(_ dial.Attempt, delay time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.delays = append(r.delays, delay)
}

func (r *recorder) AttemptFailed(a dial.Attempt) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failed = append(r.failed, a)
}

func (r *recorder) Bound(dial.Attempt)                {}
func (r *recorder) PathEvents() func(multipath.Event) { return nil }

// A fakeDial is a dial to peer, with one fake provider for each behaviour.
type fakeDial struct {
	dial.Config
	fakes []*fakeProvider
	trace recorder
}

func newFakeDial(behaviours ...behaviour) *fakeDial {
	d := new(fakeDial)
	d.Config = dial.Config{Filter: dial.Filter{Network: dial.AnyNetwork}, Address: peer.String(), Tracer: &d.trace}
	for _, b := range behaviours {
		p := newFake(b)
		d.fakes = append(d.fakes, p)
		d.Providers = append(d.Providers, p)
	}
	return d
}

// A result is what a fakeDial returned, and how long that took.
type result struct {
	dial.Outcome
	winner int // the index of the provider that connected, or -1
	err    error
	took   time.Duration
}

func (d *fakeDial) race(ctx context.Context) result {
	start := time.Now()
	winner, outcome, err := dial.Race(ctx, d.Config, openFake, func(*fakeProvider) {})
	return result{outcome, slices.Index(d.fakes, winner), err, time.Since(start)}
}

func (d *fakeDial) inTurn(ctx context.Context) result {
	start := time.Now()
	winner, outcome, err := dial.InTurn(ctx, d.Config, openFake)
	return result{outcome, slices.Index(d.fakes, winner), err, time.Since(start)}
}

// startTimes returns how long after start each provider was first tried. It leaves
// out those that were not.
func (d *fakeDial) startTimes(start time.Time) []time.Duration {
	var times []time.Duration
	for _, p := range d.fakes {
		if tries := p.tried(); len(tries) > 0 {
			times = append(times, tries[0].at.Sub(start))
		}
	}
	return times
}

// answerWith makes cfg.Paths give the plans in order, and then repeat the last. It
// returns the list of requests.
func answerWith(cfg *dial.Config, plans ...dial.PathPlan) *[]dial.PathRequest {
	var mu sync.Mutex
	var requests []dial.PathRequest
	cfg.Paths = func(_ context.Context, req dial.PathRequest) (dial.PathPlan, error) {
		mu.Lock()
		defer mu.Unlock()
		requests = append(requests, req)
		return plans[min(len(requests), len(plans))-1], nil
	}
	return &requests
}

func planOf(paths ...provider.Path) dial.PathPlan { return dial.PathPlan{Paths: paths} }

// A fabricDial is a dial from one simulated host to another, over links that take a
// millisecond each.
type fabricDial struct {
	simtest.Rig
	dial.Config
	trace recorder
}

func newFabricDial(t *testing.T, rails int) *fabricDial {
	d := &fabricDial{Rig: simtest.Pair(t, simfabric.Config{Faults: simfabric.Faults{Delay: time.Millisecond}}, rails)}
	d.Config = dial.Config{
		Filter:    dial.Filter{Network: dial.AnyNetwork},
		Address:   simtest.Addr(d.B, 0, peer.Port()).String(),
		Providers: d.A.Providers(),
		Tracer:    &d.trace,
	}
	return d
}

// path returns the path over one rail.
func (d *fabricDial) path(t *testing.T, rail int) provider.Path {
	t.Helper()
	path, err := simtest.Provider(d.A).Route(t.Context(), verbs.Query{Remote: simtest.Addr(d.B, rail, peer.Port())})
	require.NoError(t, err)
	return path
}

func (d *fabricDial) listenConfig() listen.Config {
	return listen.Config{
		Providers: []verbs.Provider{simtest.Provider(d.B)},
		Addr:      netip.AddrPortFrom(netip.IPv6Unspecified(), peer.Port()),
		Backlog:   verbs.DefaultBacklog,
		Tracer:    new(recorder),
	}
}

// listen listens on all of the second host's addresses until the test ends.
func (d *fabricDial) listen(t *testing.T) *listen.StreamListener[openStream] {
	t.Helper()
	l, err := listen.Streams(d.listenConfig(), func(c dial.Conn, _ dial.Outcome) openStream { return use(t, c) })
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// An openStream is either kind of dial.Conn.
type openStream interface {
	Read([]byte) (int, error)
	Write([]byte) (int, error)
	Close() error
	Abort()
}

// use returns the stream in c, which is aborted when the test ends.
func use(t *testing.T, c dial.Conn) openStream {
	var s openStream = c.Single
	if c.Multi != nil {
		s = c.Multi
	}
	t.Cleanup(s.Abort)
	return s
}
