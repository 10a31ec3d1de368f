package simulated

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func TestDialSucceedsWithTheFirstThreeResolutionsLost(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r := simtest.Pair(t, cfg, 1)
		s := r.SetupWithTimeout(time.Second)
		failures := simtest.RecordRetries(&s.Dialer)
		r.A.LoseResolutions(3)
		simtest.Transfer(t, s, 100)
		require.Equal(t, 4, r.Stats().AddressLookups)
		require.Len(t, *failures, 3)
		for _, err := range *failures {
			require.ErrorIs(t, err, conn.ErrUnreachable)
		}

		r.A.LoseResolutions(1000)
		start := time.Now()
		_, err := s.Dialer.Dial(s.Network, simtest.Addr(r.B, 0, 1).String())
		require.ErrorIs(t, err, conn.ErrUnreachable)
		require.ErrorContains(t, err, "10.1.0.2 did not answer")
		require.Equal(t, time.Second, time.Since(start))
	})
}

func TestCancellingADialReturnsAtOnce(t *testing.T) {
	for name, fault := range map[string]func(simtest.Rig){
		"resolving":  func(r simtest.Rig) { r.A.LoseResolutions(1) },
		"link cut":   func(r simtest.Rig) { r.Uplink().Cut() }, // on InfiniBand, waiting for the administrator
		"connecting": func(r simtest.Rig) { r.B.Port(0).Link().Cut() },
	} {
		t.Run(name, func(t *testing.T) {
			simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
				r := simtest.Pair(t, cfg, 1)
				fault(r)
				ctx, cancel := context.WithCancel(t.Context())
				time.AfterFunc(50*time.Millisecond, cancel)
				s, start := r.Setup(), time.Now()
				_, err := s.Dialer.DialContext(ctx, s.Network, simtest.Addr(r.B, 0, 1).String())
				require.ErrorIs(t, err, context.Canceled)
				require.Equal(t, 50*time.Millisecond, time.Since(start))
				simtest.RequireNothingLeft(t, r)
			})
		})
	}
}

func TestAThousandDialsShareOneLookupAndOnePathQuery(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.LMC, cfg.Faults.Delay = 2, 5*time.Microsecond
		r := simtest.Tree(t, cfg, 2)
		s := r.Setup()
		l, conns := s.Listener(t), make([]net.Conn, testsize.FewerIfSlow(1000))
		if cfg.Kind == simfabric.InfiniBand { // All are to be waiting when the answer comes.
			r.Uplink().Cut()
			time.AfterFunc(100*time.Millisecond, r.Uplink().Mend)
		}
		var g errgroup.Group
		for i := range conns {
			g.Go(func() (err error) {
				conns[i], err = s.Dialer.Dial(s.Network, l.Addr().String())
				return err
			})
		}
		require.NoError(t, g.Wait())
		want := simfabric.Stats{AddressLookups: 1, ConnectRequests: len(conns)}
		if cfg.Kind == simfabric.InfiniBand {
			want.PathQueries = 1
		}
		require.Equal(t, want, r.Stats())
		for _, c := range conns {
			require.NoError(t, c.Close())
		}
	})
}
