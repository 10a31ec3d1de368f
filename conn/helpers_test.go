package conn_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// A scripted provider wraps a real one, and lets the test delay or fail each attempt.
type scripted struct {
	verbs.Provider
	backend provider.Backend
	// before runs at the start of the nth attempt, counted from 1. Its error fails the attempt.
	before   func(ctx context.Context, n int) error
	attempts atomic.Int64
}

func (s *scripted) Backend() provider.Backend { return s.backend }

func (s *scripted) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	n := int(s.attempts.Add(1))
	if s.before != nil {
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
		all = append(all, s)
		h.Dialer.Providers = append(h.Dialer.Providers, s)
	}
	return all
}

// requireFatal checks that err is a net.OpError of the given operation and kind,
// and is neither a timeout nor temporary.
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

func TestMain(m *testing.M) { conntest.Main(m) }

// over returns a Setup that uses p alone.
func over(p provider.Provider, address string) conntest.Setup {
	only := []provider.Provider{p}
	return conntest.Setup{
		Network: p.Network(), Address: address,
		Listen: conn.ListenConfig{Providers: only}, Dialer: conn.Dialer{Providers: only},
	}
}

func softwareIWARP() conntest.Setup { return over(iwarp.Software(iwarp.Config{}), "127.0.0.1:0") }

// networksToThisHost returns the networks on which a stream reaches a listener on "rdma" over
// loopback, each with the network that it gets.
func networksToThisHost() map[string]string {
	if runtime.GOOS != "linux" {
		return map[string]string{"iwarp": "iwarp", "rdma": "iwarp"}
	}
	return map[string]string{"iwarp": "iwarp", "rdma": "shm", "shm": "shm"}
}

// handshake is enough time to connect between twoHosts, which takes two round trips.
const handshake = 20 * time.Millisecond

var (
	errNobodyThere = &verbs.RejectError{Reason: verbs.RejectNoListener}
	errLostQuery   = verbs.Transient(fmt.Errorf("%w: the query was lost", verbs.ErrUnreachable))
)
