package multipath_test

import (
	"context"
	"io"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// stallTarget holds in virtual time, where nothing but the protocol takes any.
const stallTarget = 35 * time.Millisecond

func TestSilentCutIsSurvivedAndReported(t *testing.T) {
	for name, cut := range map[string]func(*rig){
		"both ways":   func(r *rig) { r.rail(0).Cut() },
		"only out":    func(r *rig) { r.rail(0).From(r.a.Port(0)).Cut() },
		"only return": func(r *rig) { r.rail(0).To(r.a.Port(0)).Cut() },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				client, server := r.echoing(t)
				require.True(t, client.Info().Redundant)
				require.Empty(t, r.dialerLog.changes())

				cut(r)
				require.Less(t, chat(t, client, 100*time.Millisecond), stallTarget)
				for c, log := range map[*conn.Conn]*journal{client: &r.dialerLog, server: &r.listenLog} {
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
				require.Less(t, chat(t, client, 2*time.Second), 5*time.Millisecond)
				require.Equal(t, []string{"0 recovering", "0 active", "1 standby"}, r.dialerLog.changes())
			})
		})
	}
}

func TestStandbyIsCheckedWhileIdle(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.echoing(t)
		r.rail(1).Cut()
		time.Sleep(700 * time.Millisecond)
		requireStates(t, client, conn.PathActive, conn.PathSuspect)
		requireStates(t, server, conn.PathActive, conn.PathSuspect)
		require.Less(t, exchange(t, client), 5*time.Millisecond)
	})
}

func TestLinkDownActsAtOnce(t *testing.T) {
	for name, down := range map[string]func(*rig){
		"dialer's link":     func(r *rig) { r.rail(0).Down() },
		"listener's link":   func(r *rig) { r.b.Port(0).Link().Down() },
		"dialer's device":   func(r *rig) { r.a.Port(0).Device().Remove() },
		"listener's device": func(r *rig) { r.b.Port(0).Device().Remove() },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				client, _ := r.echoing(t)
				down(r)
				require.Less(t, exchange(t, client), 8*time.Millisecond)
			})
		})
	}
}

func TestFalseAlarmIsHarmless(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.echoing(t)
		r.rail(0).Impair(simfabric.Faults{Delay: 30 * time.Millisecond})
		exchange(t, client)
		r.rail(0).Impair(simfabric.Faults{})
		chat(t, client, time.Second)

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
			client, _ := r.echoing(t)
			chat(t, client, 5*time.Second)
			require.Empty(t, r.dialerLog.changes())
			r.rail(0).Cut()
			const crossings = 4 // in one round trip
			require.Less(t, exchange(t, client), 5*crossings*delay)
		})
	}
}

func TestFlappingPathRestsLonger(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, _ := r.echoing(t)
		await := func(state conn.PathState) time.Duration {
			start := time.Now()
			for states(client)[0] != state {
				require.Less(t, time.Since(start), time.Minute)
				time.Sleep(10 * time.Millisecond)
			}
			return time.Since(start)
		}
		for _, rest := range []time.Duration{500 * time.Millisecond, time.Second, 2 * time.Second, 4 * time.Second} {
			r.rail(0).Cut()
			await(conn.PathSuspect)
			time.Sleep(400 * time.Millisecond)
			r.rail(0).Mend()
			await(conn.PathRecovering)
			require.InDelta(t, rest, await(conn.PathActive), float64(20*time.Millisecond))
		}

		// A resting path still stands in.
		r.rail(0).Cut()
		time.Sleep(time.Second)
		r.rail(0).Mend()
		await(conn.PathRecovering)
		r.rail(1).Cut()
		require.Less(t, exchange(t, client), stallTarget)
	})
}

func TestLostPathIsDialedAgainWithBackoff(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.echoing(t)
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
		client, _ := r.echoing(t)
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

func TestConnectionFailsOnlyAfterTheTimeout(t *testing.T) {
	const timeout = qos.DefaultFailureTimeout
	for name, cut := range map[string]func(*rig, int){
		"both ways":   func(r *rig, i int) { r.rail(i).Cut() },
		"only return": func(r *rig, i int) { r.rail(i).To(r.a.Port(i)).Cut() },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				client, server := r.echoing(t)
				exchange(t, client)
				cut(r, 0)
				cut(r, 1)
				time.AfterFunc(timeout*8/10, r.rail(1).Mend)
				require.Greater(t, exchange(t, client), timeout*8/10)

				cut(r, 1)
				start := time.Now()
				_, err := client.Write([]byte("anyone?"))
				require.NoError(t, err)
				_, err = client.Read(make([]byte, 1))
				require.ErrorIs(t, err, conn.ErrPeerLost)
				require.ErrorContains(t, err, "no path has worked for 10s; path 0: ")
				require.Equal(t, timeout, time.Since(start))
				require.ErrorContains(t, client.Close(), "may not have arrived")

				time.Sleep(10 * time.Millisecond)
				_, err = server.Write([]byte{0})
				require.ErrorIs(t, err, conn.ErrPeerLost)
				time.Sleep(time.Minute)
				require.Zero(t, r.queuePairs())
			})
		})
	}
}

func TestRestartedPeerIsNoticedEarly(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		r.Address = "0.0.0.0:7471"
		client, _ := r.echoing(t)
		r.b.Restart()
		r.Listen.Providers = r.b.Providers()
		r.Listener(t)
		start := time.Now()
		_, err := client.Read(make([]byte, 1))
		require.ErrorIs(t, err, conn.ErrPeerLost)
		require.Less(t, time.Since(start), 2*time.Second)
	})
}

func TestPausedReaderIsNoFailure(t *testing.T) {
	for name, plan := range modes {
		t.Run(name, func(t *testing.T) {
			simulate(t, plan, func(t *testing.T, r *rig) {
				client, server := r.Pair(t)
				data := conntest.Bytes(1, 1<<20)
				go func() {
					_, err := client.Write(data)
					assert.NoError(t, err)
					assert.NoError(t, client.Close())
				}()
				time.Sleep(time.Minute)
				require.Empty(t, r.dialerLog.changes())
				require.EqualValues(t, 256<<10, server.Stats().BytesReceived)
				require.EqualValues(t, 256<<10, client.Stats().BytesSent)

				// The room that reading makes is first offered on a dead path.
				r.rail(0).Cut()
				start := time.Now()
				conntest.RequireStream(t, server, data)
				require.Less(t, time.Since(start), 2*stallTarget)
			})
		})
	}
}

func TestIdleConnectionGivesBackItsWindows(t *testing.T) {
	simulate(t, striped, func(t *testing.T, r *rig) {
		client, server := r.Pair(t)
		before := verbs.RegisteredBytes.Load()
		go func() { _, _ = client.Write(make([]byte, 4<<20)) }() // the reader notices a failure
		_, err := io.CopyN(io.Discard, server, 4<<20)
		require.NoError(t, err)
		require.Greater(t, verbs.RegisteredBytes.Load(), before)
		time.Sleep(5 * time.Second)
		require.LessOrEqual(t, verbs.RegisteredBytes.Load(), before)
		require.Empty(t, r.dialerLog.changes())
	})
}

func TestEndsSurviveACut(t *testing.T) {
	data := conntest.Bytes(2, 200_000)
	for name, end := range map[string]func(*conn.Conn) error{"Close": (*conn.Conn).Close, "CloseWrite": (*conn.Conn).CloseWrite} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				client, server := r.Pair(t)
				_, err := client.Write(data[:len(data)-100])
				require.NoError(t, err)
				r.rail(0).Cut()
				_, err = client.Write(data[len(data)-100:])
				require.NoError(t, err)
				require.NoError(t, end(client))
				if name == "Close" {
					r.rail(1).Cut() // it has said that all is there
				}
				conntest.RequireStream(t, server, data)
			})
		})
	}
}

func TestAbortIsNotAnEnd(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.Pair(t)
		_, err := client.Write([]byte("arrives"))
		require.NoError(t, err)
		time.Sleep(time.Second)
		r.rail(0).Cut()
		_, err = client.Write([]byte("is lost"))
		require.NoError(t, err)
		require.NoError(t, client.CloseWrite())
		client.Abort()

		start := time.Now()
		got, err := io.ReadAll(server)
		require.ErrorIs(t, err, conn.ErrPeerLost)
		require.Equal(t, "arrives", string(got))
		require.Less(t, time.Since(start), 10*time.Millisecond)
	})
}

func TestPingFollowsAFailover(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, _ := r.echoing(t)
		r.rail(0).Cut()
		rtt, err := client.Ping(t.Context())
		require.NoError(t, err)
		require.Less(t, rtt, stallTarget)

		r.rail(1).Cut()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = client.Ping(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
}
