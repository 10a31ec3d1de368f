package conn_test

import (
	"context"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// A scripted provider is a real one behind a step that the test decides.
type scripted struct {
	verbs.Provider
	backend provider.Backend
	// before runs ahead of the nth attempt, from 1, and can fail it.
	before   func(ctx context.Context, n int) error
	attempts atomic.Int64
}

func (s *scripted) Backend() provider.Backend { return s.backend }

func (s *scripted) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	if n := int(s.attempts.Add(1)); s.before != nil {
		if err := s.before(ctx, n); err != nil {
			return nil, err
		}
	}
	return s.Provider.NewQP(ctx, path, cfg)
}

func hangs(ctx context.Context, _ int) error {
	<-ctx.Done()
	return verbs.AtStage(verbs.StageRoute, ctx.Err())
}

func failsWith(err error) func(context.Context, int) error {
	return func(context.Context, int) error { return err }
}

// twoHosts is a simulated fabric on which a dials b.
type twoHosts struct {
	*simfabric.Fabric
	conntest.Setup
	a, b *simfabric.Host
}

// withTwoHosts runs test in virtual time, on links that take a millisecond each.
func withTwoHosts(t *testing.T, rails int, test func(*testing.T, *twoHosts)) {
	synctest.Test(t, func(t *testing.T) {
		f, a, b := simfabric.Pair(simfabric.Config{Faults: simfabric.Faults{Delay: time.Millisecond}}, rails)
		t.Cleanup(f.Close)
		test(t, &twoHosts{Fabric: f, a: a, b: b, Setup: conntest.Setup{
			Network: "rdma", Address: netip.AddrPortFrom(b.Port(0).Addr(), 0).String(),
			Dialer: conn.Dialer{Providers: a.Providers()}, Listen: conn.ListenConfig{Providers: b.Providers()},
		}})
	})
}

// script gives the dialer one provider for each step. A nil step lets it connect.
func (h *twoHosts) script(steps ...func(context.Context, int) error) []*scripted {
	var all []*scripted
	h.Dialer.Providers = nil
	for _, step := range steps {
		s := &scripted{Provider: verbsProvider(h.a.Providers()[0]), backend: provider.Simulated, before: step}
		all, h.Dialer.Providers = append(all, s), append(h.Dialer.Providers, s)
	}
	return all
}

// requireFatal checks the shape of an error that no caller should retry blindly.
func requireFatal(t *testing.T, err error, op string, kind error) {
	t.Helper()
	require.IsType(t, &net.OpError{}, err)
	e := err.(*net.OpError) //nolint:errorlint // it has to be outermost
	require.Equal(t, op, e.Op)
	require.ErrorIs(t, err, kind)
	require.False(t, e.Timeout(), "Timeout of %v", err)
	require.False(t, e.Temporary(), "Temporary of %v", err)
}

// requireNoneWaiting checks, in virtual time, that l has nothing more to accept.
func requireNoneWaiting(t *testing.T, l *conn.Listener) {
	t.Helper()
	require.NoError(t, l.SetDeadline(time.Now().Add(time.Minute)))
	c, err := l.Accept()
	require.Nil(t, c)
	require.True(t, err.(net.Error).Timeout()) //nolint:errorlint // as callers assert it
}

func verbsProvider(p provider.Provider) verbs.Provider { return p.(verbs.Provider) }

// waitingIn counts the goroutines that are parked in a select of function.
func waitingIn(function string) int {
	stacks := make([]byte, 16<<20)
	return strings.Count(string(stacks[:runtime.Stack(stacks, true)]), "[select]:\n"+function+"(")
}
