package multipath_test

import (
	"context"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestLostPathIsDialedAgainWithBackoff(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.echoPair(t)
		device := r.b.Port(1).Device()
		device.LimitQueuePairs(0)
		r.rail(1).Cut()
		time.Sleep(15 * time.Second)
		r.rail(1).Mend()
		requireStates(t, client, conn.PathActive, conn.PathDown)

		r.dialerLog.failed()
		time.Sleep(time.Minute)
		require.InDelta(t, 18, len(r.dialerLog.failed()), 8, "dials in a minute")
		require.ErrorIs(t, client.Info().Paths[1].Err, syscall.ECONNREFUSED)

		device.LimitQueuePairs(-1)
		time.Sleep(10 * time.Second)
		for _, c := range []*conn.Conn{client, server} {
			requireStates(t, c, conn.PathActive, conn.PathStandby)
			require.Equal(t, 1, c.Info().Paths[1].Rejoins)
		}
		r.rail(0).Cut()
		require.Less(t, exchange(t, client), stallTarget)
	})
}

func TestLostPathIsReplacedByAnotherRoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, simfabric.Config{}, 3, standby)
		var redials atomic.Int64
		source := r.require(qos.Requirements{Survive: qos.Device})
		r.Dialer.Paths = planner(func(ctx context.Context, req conn.PathRequest) (conn.PathPlan, error) {
			if req.Redial {
				redials.Add(1)
			}
			return source.Plan(ctx, req)
		})
		client, _ := r.echoPair(t)
		railOf := func(path int) int {
			local := client.Info().Paths[path].Path.Local
			return slices.IndexFunc(r.a.Ports(), func(p *simfabric.Port) bool { return p.Addr() == local })
		}
		first, second := railOf(0), railOf(1)
		require.Zero(t, redials.Load())

		r.rail(second).Cut()
		time.Sleep(20 * time.Second)
		require.True(t, client.Info().Redundant)
		require.Equal(t, 3-first-second, railOf(1))
		r.rail(first).Cut()
		require.Less(t, exchange(t, client), stallTarget)
	})
}

func TestRestartedPeerIsNoticedEarly(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		r.Address = "0.0.0.0:7471"
		client, _ := r.echoPair(t)
		r.b.Restart()
		r.Listen.Providers = r.b.Providers()
		r.Listener(t)
		start := time.Now()
		_, err := client.Read(make([]byte, 1))
		require.ErrorIs(t, err, conn.ErrPeerLost)
		require.Less(t, time.Since(start), 2*time.Second)
	})
}

// Only some of the dials have had their turn by the time that the path works again.
func TestNeedlessDialsGiveUpTheirTurns(t *testing.T) {
	const conns = 40
	simulate(t, standby, func(t *testing.T, r *rig) {
		var clients []*conn.Conn
		l := r.Listener(t)
		for range conns {
			clients = append(clients, r.Dial(t, l))
			conntest.Accept(t, l)
		}
		r.Filter(func(p simfabric.Packet) (v simfabric.Verdict) {
			if p.Type == simfabric.REQ {
				v.Delay = 2 * time.Second
			}
			return v
		})
		time.Sleep(100 * time.Millisecond)
		r.rail(0).Cut()
		time.Sleep(1600 * time.Millisecond)
		r.rail(0).Mend()
		time.Sleep(6 * time.Second)
		for _, c := range clients {
			requireStates(t, c, conn.PathActive, conn.PathStandby)
		}
		require.Positive(t, total(clients...).Rejoins)
		require.Less(t, total(clients...).Rejoins, conns/2)
	})
}

func TestLongestFailureTimeoutStillBringsAPathBack(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		r.Dialer.FailureTimeout, r.Listen.FailureTimeout = 24*time.Hour, 24*time.Hour
		client, _ := r.echoPair(t)
		r.rail(0).Cut()
		require.Less(t, exchange(t, client), stallTarget)
		time.Sleep(5 * time.Minute)
		r.rail(0).Mend()
		time.Sleep(30 * time.Second)
		requireStates(t, client, conn.PathActive, conn.PathStandby)
	})
}
