package multipath_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func TestSilentCutIsSurvivedAndReported(t *testing.T) {
	for name, cut := range map[string]func(*rig){
		"both ways":   func(r *rig) { r.rail(0).Cut() },
		"only out":    func(r *rig) { r.rail(0).From(r.a.Port(0)).Cut() },
		"only return": func(r *rig) { r.rail(0).To(r.a.Port(0)).Cut() },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				client, server := r.echoPair(t)
				require.True(t, client.Info().Redundant)
				require.Empty(t, r.dialerLog.changes())

				cut(r)
				require.Less(t, exchangeFor(t, client, 100*time.Millisecond), stallTarget)
				for c, log := range map[*conn.Conn]*eventLog{client: &r.dialerLog, server: &r.listenerLog} {
					require.Equal(t, []string{"0 suspect alone", "1 active alone"}, log.changes())
					info := c.Info()
					require.False(t, info.Redundant)
					require.Error(t, info.Paths[0].Err)
					require.Equal(t, 1, info.Paths[0].Suspicions)
					require.Equal(t, info.Paths[1].Path.String(), info.Path.String())
					require.Positive(t, info.Paths[1].BytesReceived)
					require.InDelta(t, 200*time.Microsecond, info.Paths[1].Latency, float64(50*time.Microsecond))
				}
				require.Positive(t, client.Info().Paths[1].BytesResent+server.Info().Paths[1].BytesResent)

				time.Sleep(300 * time.Millisecond)
				r.rail(0).Mend()
				require.Less(t, exchangeFor(t, client, 2*time.Second), 5*time.Millisecond)
				require.Equal(t, []string{"0 recovering", "0 active", "1 standby"}, r.dialerLog.changes())
			})
		})
	}
}

func TestFalseAlarmIsHarmless(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.echoPair(t)
		r.rail(0).Impair(simfabric.Faults{Delay: 30 * time.Millisecond})
		exchange(t, client)
		r.rail(0).Impair(simfabric.Faults{})
		exchangeFor(t, client, time.Second)

		requireStates(t, client, conn.PathActive, conn.PathStandby)
		paths := server.Info().Paths
		require.Greater(t, paths[0].BytesReceived+paths[1].BytesReceived, server.Stats().BytesReceived, "nothing came twice")
		require.Equal(t, client.Stats().BytesSent, server.Stats().BytesReceived)
		require.Zero(t, paths[0].Rejoins)
	})
}

func TestPatienceFollowsTheRoundTrip(t *testing.T) {
	for _, delay := range []time.Duration{10 * time.Millisecond, 50 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, simfabric.Config{Faults: simfabric.Faults{Delay: delay, Jitter: delay / 10}}, 2, standby)
			client, _ := r.echoPair(t)
			exchangeFor(t, client, 5*time.Second)
			require.Empty(t, r.dialerLog.changes())
			r.rail(0).Cut()
			const crossings = 4 // in one round trip
			require.Less(t, exchange(t, client), 5*crossings*delay)
		})
	}
}

func TestFlappingPathRestsLonger(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, _ := r.echoPair(t)
		await := func(state conn.PathState) time.Duration {
			start := time.Now()
			for states(client)[0] != state {
				require.Less(t, time.Since(start), time.Minute)
				time.Sleep(10 * time.Millisecond)
			}
			return time.Since(start)
		}
		for _, holdDown := range []time.Duration{500 * time.Millisecond, time.Second, 2 * time.Second, 4 * time.Second} {
			r.rail(0).Cut()
			await(conn.PathSuspect)
			time.Sleep(400 * time.Millisecond)
			r.rail(0).Mend()
			await(conn.PathRecovering)
			require.InDelta(t, holdDown, await(conn.PathActive), float64(20*time.Millisecond))
		}

		// A recovering path is still used if no other works.
		r.rail(0).Cut()
		time.Sleep(time.Second)
		r.rail(0).Mend()
		await(conn.PathRecovering)
		r.rail(1).Cut()
		require.Less(t, exchange(t, client), stallTarget)
	})
}

func TestOutageIsOneSuspicionAndNoFalseAlarm(t *testing.T) {
	for name, fail := range map[string]func(*simfabric.Link){"cut": (*simfabric.Link).Cut, "down": (*simfabric.Link).Down} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				client, server := r.echoPair(t)
				fail(r.rail(0))
				time.Sleep(3 * time.Second)
				r.rail(0).Mend()
				r.rail(0).Up()
				time.Sleep(10 * time.Second)
				for _, c := range []*conn.Conn{client, server} {
					requireStates(t, c, conn.PathActive, conn.PathStandby)
					require.Equal(t, 1, total(c).Suspicions)
					require.Zero(t, total(c).FalseAlarms)
				}
			})
		})
	}
}

func TestLinkThatWasDownIsNoFalseAlarm(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, _ := r.echoPair(t)
		r.rail(0).Down()
		time.Sleep(5 * time.Millisecond)
		r.rail(0).Up()
		time.Sleep(2 * time.Second)
		require.Equal(t, conn.PathInfo{Suspicions: 1}, total(client))
	})
}
