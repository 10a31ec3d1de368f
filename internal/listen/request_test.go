package listen

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A hookedProvider calls beforeQP when one of its requests makes a queue pair. An error
// from that fails the call.
type hookedProvider struct {
	verbs.Provider
	beforeQP func() error
}

type hookedListener struct {
	verbs.Listener
	beforeQP func() error
}

type hookedRequest struct {
	verbs.Request
	beforeQP func() error
}

func (r *rig) beforeEachQP(hook func() error) {
	r.Providers = []verbs.Provider{&hookedProvider{r.Providers[0], hook}}
}

func (p *hookedProvider) Listen(addr netip.AddrPort, cfg verbs.ListenConfig) (verbs.Listener, error) {
	l, err := p.Provider.Listen(addr, cfg)
	return hookedListener{l, p.beforeQP}, err
}

func (l hookedListener) Next(ctx context.Context) (verbs.Request, error) {
	req, err := l.Listener.Next(ctx)
	return hookedRequest{req, l.beforeQP}, err
}

func (r hookedRequest) NewQP(cfg verbs.QPConfig) (verbs.QP, error) {
	if err := r.beforeQP(); err != nil {
		return nil, err
	}
	return r.Request.NewQP(cfg)
}

// lackDescriptors makes the listener's queue pairs fail for d, as a device's would.
func (r *rig) lackDescriptors(d time.Duration) {
	end := time.Now().Add(d)
	r.beforeEachQP(func() error {
		if time.Now().Before(end) {
			return fmt.Errorf("new completion channel: %w", syscall.EMFILE)
		}
		return nil
	})
}

func TestStreamsWaitForADescriptorAndAcceptReportsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.lackDescriptors(3 * time.Second)
		l := r.streams(t)
		var dials sync.WaitGroup
		for range 3 * maxCreating {
			dials.Go(func() {
				_, err := r.tryDial(t, stream.Config{})
				assert.NoError(t, err)
			})
		}
		_, err := l.Accept()
		assert.Equal(t, os.NewSyscallError("accept", syscall.EMFILE), err)

		// A shortage that has passed is not reported.
		dials.Wait()
		for range 3 * maxCreating {
			accept(t, l)
		}
		requireNoneWaiting(t, l, time.Second)
		assert.Empty(t, r.trace.failures())
	})
}

func TestALongShortageOfDescriptorsMakesTheListenerBusy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.lackDescriptors(time.Hour)
		r.streams(t)
		_, err := r.tryDial(t, stream.Config{})
		assert.ErrorIs(t, err, verbs.ErrBusy)
		assert.NotErrorIs(t, err, syscall.EMFILE, "the shortage is not the dialer's")
		require.Len(t, r.trace.failures(), 1)
		assert.ErrorIs(t, r.trace.failures()[0], syscall.EMFILE)
	})
}

func TestEndpointsWaitForADescriptor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.lackDescriptors(7 * time.Second)
		l := r.endpoints(t)
		result := r.request(t, nil)
		req, err := l.Next(t.Context())
		require.NoError(t, err)
		_, err = req.AwaitQP(t.Context(), smallQP)
		require.ErrorIs(t, err, syscall.EMFILE)
		req.Fail(err)
		assert.ErrorIs(t, verbs.ExplainBusy(<-result), verbs.ErrBusy)

		result = r.request(t, nil)
		req, err = l.Next(t.Context())
		require.NoError(t, err)
		qp, err := req.AwaitQP(t.Context(), smallQP)
		require.NoError(t, err)
		defer qp.Close()
		require.NoError(t, req.Accept(t.Context(), verbs.Params{}))
		assert.NoError(t, <-result)
	})
}

// slowProcessor makes the listener's queue pairs share a processor, and need cost of it each.
func (r *rig) slowProcessor(cost time.Duration) {
	const steps = 5
	var sharing atomic.Int64
	r.beforeEachQP(func() error {
		sharing.Add(1)
		defer sharing.Add(-1)
		for range steps {
			time.Sleep(cost / steps * time.Duration(sharing.Load()))
		}
		return nil
	})
}

// The dials take no turns, as if each came from a process of its own.
func TestAnOverloadedListenerServesSomeAndTellsTheRestBusy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.slowProcessor(100 * time.Millisecond)
		r.streams(t)
		var dials sync.WaitGroup
		var connected atomic.Int32
		for range 200 {
			dials.Go(func() {
				if _, err := r.tryDial(t, stream.Config{}); err != nil {
					assert.ErrorIs(t, err, verbs.ErrBusy)
				} else {
					connected.Add(1)
				}
			})
		}
		time.Sleep(time.Second)
		start := time.Now()
		c, err := r.probe(t)
		require.NoError(t, err)
		c.Close()
		assert.Less(t, time.Since(start), 2*time.Second, "the probe waited behind the streams")
		dials.Wait()
		assert.InDelta(t, 50, connected.Load(), 10, "those that it can serve in half of the failure timeout")
	})
}

func TestAStormOfDialsAllConnectToASlowListener(t *testing.T) {
	for rails, n := range map[int]int{1: 512, 2: 200} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, rails)
			r.slowProcessor(100 * time.Millisecond)
			l := r.streams(t)
			cfg := r.dialConfig()
			if rails == 2 {
				plan := dial.PathPlan{Paths: []provider.Path{r.path(t, 0), r.path(t, 1)}, Together: true, Survive: qos.Port}
				cfg.Paths = func(context.Context, dial.PathRequest) (dial.PathPlan, error) { return plan, nil }
			}
			var dials sync.WaitGroup
			for range testsize.Count(n) {
				dials.Go(func() {
					c, _, err := dial.Stream(t.Context(), cfg)
					if assert.NoError(t, err, "over %d paths", rails) {
						server, err := l.Accept() // some dial's other end
						assert.NoError(t, err)
						time.Sleep(time.Second)
						server.Abort()
						accepted{Conn: c}.Abort()
					}
				})
			}
			dials.Wait()
		})
	}
}

func TestOneDeadlineBoundsAWholeHandshake(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.lackDescriptors(4 * time.Second)
		r.streams(t)
		r.dial(t, stream.Config{Racing: true}) // it never commits
		time.Sleep(5 * time.Second)
		require.Empty(t, r.trace.failures())
		time.Sleep(1100 * time.Millisecond)
		require.Len(t, r.trace.failures(), 1)
		assert.ErrorContains(t, r.trace.failures()[0], "did not finish the handshake within 10s")
	})
}
