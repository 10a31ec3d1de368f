package dial_test

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A wire is a provider together with a model of the network and the peer behind it.
// Its settings may change only while no attempt runs.
type wire struct {
	verbs.Provider // nil, since the other methods are not called
	network        string
	backend        provider.Backend

	roundTrip time.Duration
	// setup is how long the next NewQP takes, as on a device that is not yet open.
	setup atomic.Int64
	// filtered means that nothing gets through. lose, if not nil, says whether one
	// exchange is lost.
	filtered atomic.Bool
	lose     func() bool
	// listener runs when a request has arrived, and returns the answer.
	listener behaviour

	requests, checks, discarded atomic.Int64
}

func (w *wire) Network() string           { return w.network }
func (w *wire) Backend() provider.Backend { return w.backend }

func (w *wire) Traits() verbs.Traits {
	isRoCE := w.network == "roce"
	return verbs.Traits{HostRefuses: isRoCE, Exclusive: isRoCE && w.backend == provider.Software}
}

func (w *wire) Route(_ context.Context, q verbs.Query) (provider.Path, error) {
	return provider.Path{Provider: w, Remote: q.Remote}, nil
}

func (w *wire) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	if err := sleep(ctx, time.Duration(w.setup.Swap(0))); err != nil {
		return nil, err
	}
	qp := &wireQP{wire: w, options: cfg.Options, isCheck: path.Remote.Port() == 0}
	return qp, cfg.Trace.Run(verbs.StageQP, func() error { return nil })
}

type wireQP struct {
	verbs.ActiveQP // nil, since the other methods are not called
	wire           *wire
	options        verbs.Options
	isCheck        bool
}

func (q *wireQP) Close() error { return nil }

// cmRetransmission is how long Linux waits before it repeats a request.
const cmRetransmission = 4300 * ms

func (q *wireQP) Connect(ctx context.Context, _ verbs.Params) (verbs.Params, error) {
	w := q.wire
	return verbs.Params{}, q.options.Trace.Run(verbs.StageConnect, func() error {
		count := &w.requests
		if q.isCheck {
			count = &w.checks
		}
		n := count.Add(1)
		for w.filtered.Load() || (w.lose != nil && w.lose()) {
			if err := sleep(ctx, cmRetransmission); err != nil {
				return err
			}
		}
		if err := sleep(ctx, w.roundTrip); err != nil {
			return err
		}
		if q.isCheck {
			return errHostRefused
		}
		if w.network == "iwarp" {
			q.options.PortOpen(netip.AddrPort{})
			if err := sleep(ctx, w.roundTrip); err != nil {
				return err
			}
		}
		return w.listener(ctx, int(n))
	})
}

var errHostRefused = &verbs.RejectError{Reason: verbs.RejectNoListener, Data: make([]byte, 148)}

// sleep ends as an adapter does, with the cause of the context.
func sleep(ctx context.Context, d time.Duration) error {
	if d <= 0 {
		// The race detector can crash if several goroutines fire virtual timers at once.
		return context.Cause(ctx)
	}
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// takes is a listener that accepts each request after d.
func takes(d time.Duration) behaviour {
	return func(ctx context.Context, _ int) error { return sleep(ctx, d) }
}

// stoppedFor is a listener that accepts nothing for d from now.
func stoppedFor(d time.Duration) behaviour {
	until := time.Now().Add(d)
	return func(ctx context.Context, _ int) error { return sleep(ctx, time.Until(until)) }
}

// losing returns a seeded source of loss, for exchanges of two packets.
func losing(percent int) func() bool {
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(1, 2))
	return func() bool {
		mu.Lock()
		defer mu.Unlock()
		there, back := random.IntN(100), random.IntN(100)
		return there < percent || back < percent
	}
}

// A host has the providers of a machine with one adapter, in the system's order.
type host struct {
	dial.Config
	adapter, softIWARP, softRoCE *wire
}

// An opener is either way of trying the candidates.
type opener func(context.Context, dial.Config, dial.OpenFunc[*wire]) (*wire, dial.Outcome, error)

func racing(ctx context.Context, cfg dial.Config, open dial.OpenFunc[*wire]) (*wire, dial.Outcome, error) {
	return dial.Race(ctx, cfg, open, func(w *wire) { w.discarded.Add(1) })
}

var inTurn opener = dial.InTurn[*wire]

// withHost runs test in virtual time. The adapter is of the given network, or absent if
// that is empty. Every listener accepts at once.
func withHost(t *testing.T, network string, roundTrip time.Duration, test func(*testing.T, *host)) {
	synctest.Test(t, func(t *testing.T) {
		newWire := func(network string, backend provider.Backend) *wire {
			return &wire{network: network, backend: backend, roundTrip: roundTrip, listener: connects}
		}
		h := &host{
			adapter:   newWire(network, provider.Adapter),
			softIWARP: newWire("iwarp", provider.Software),
			softRoCE:  newWire("roce", provider.Software),
		}
		h.Config = dial.Config{
			Filter:    dial.Filter{Network: dial.AnyNetwork},
			Address:   peer.String(),
			Providers: []provider.Provider{h.adapter, h.softIWARP, h.softRoCE},
			Tracer:    new(recorder),
		}
		if network == "" {
			h.Providers = h.Providers[1:]
		}
		defer time.Sleep(time.Minute) // an adapter's attempt may outlive its dial
		test(t, h)
	})
}

// eachOpener runs test for streams and for endpoints.
func eachOpener(t *testing.T, test func(*testing.T, opener)) {
	t.Run("streams", func(t *testing.T) { test(t, racing) })
	t.Run("endpoints", func(t *testing.T) { test(t, inTurn) })
}

type hostResult struct {
	dial.Outcome
	winner *wire
	err    error
	took   time.Duration
}

func (h *host) dial(ctx context.Context, how opener) hostResult {
	open := func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*wire, error) {
		qp, err := p.NewQP(ctx, path, verbs.QPConfig{Options: o})
		if err == nil {
			_, err = qp.Connect(ctx, verbs.Params{})
		}
		return p.(*wire), err
	}
	start := time.Now()
	winner, outcome, err := how(ctx, h.Config, open)
	return hostResult{outcome, winner, err, time.Since(start)}
}

// dialMany makes n dials at once.
func (h *host) dialMany(ctx context.Context, how opener, n int) []hostResult {
	results := make([]hostResult, n)
	var wg sync.WaitGroup
	for i := range results {
		wg.Go(func() { results[i] = h.dial(ctx, how) })
	}
	wg.Wait()
	return results
}
