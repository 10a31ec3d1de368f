package simulated

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// These tests check the promises of FailureTimeout. Time is virtual, so they allow no slack.

var cuts = map[string]func(simtest.Rig){
	"both ways": func(r simtest.Rig) { r.Uplink().Cut() },
	"outbound":  func(r simtest.Rig) { r.Uplink().From(r.A.Port(0)).Cut() },
	"inbound":   func(r simtest.Rig) { r.Uplink().To(r.A.Port(0)).Cut() },
}

// atEveryPhase runs test on busy connections, for each load and cut, at moments
// that are spread over the cycles of keepalives and retries.
func atEveryPhase(t *testing.T, test func(t *testing.T, r simtest.Rig, w *simtest.Group, cut func(simtest.Rig), timeout time.Duration)) {
	mixes := map[string][]simtest.Load{"mixed": {simtest.Loads["idle"], simtest.Loads["upload"], simtest.Loads["idle"], simtest.Loads["requests"], simtest.Loads["idle"]}}
	for name, load := range simtest.Loads {
		mixes[name] = []simtest.Load{load}
	}
	timeouts := []time.Duration{100 * time.Millisecond, time.Second, qos.DefaultFailureTimeout}
	phases, n := scale(6), 0
	for _, load := range slices.Sorted(maps.Keys(mixes)) {
		for _, way := range slices.Sorted(maps.Keys(cuts)) {
			n++
			for phase := range phases {
				kind, timeout := simtest.Kinds[(n+phase)%2], timeouts[(n+phase)%3]
				simtest.Run(t, fmt.Sprint(load, "/", way, "/", kind, ",", timeout, ",", phase), func(t *testing.T) {
					r, s := simtest.SlowPair(t, kind, timeout)
					w := simtest.StartLoads(t, s, mixes[load]...)
					if load == "stalled writes" {
						time.Sleep(3 * timeout)
					}
					time.Sleep(timeout/2 + timeout/4*time.Duration(phase)/time.Duration(phases))
					test(t, r, w, cuts[way], timeout)
				})
			}
		}
	}
}

func TestASilentCutFailsBothEndsInTime(t *testing.T) {
	atEveryPhase(t, func(t *testing.T, r simtest.Rig, w *simtest.Group, cut func(simtest.Rig), _ time.Duration) {
		cut(r)
		w.RequireLost(t)
	})
}

func TestACutOfAQuarterIsSurvived(t *testing.T) {
	atEveryPhase(t, func(t *testing.T, r simtest.Rig, w *simtest.Group, cut func(simtest.Rig), timeout time.Duration) {
		cut(r)
		time.Sleep(timeout / 4)
		r.Uplink().Mend()
		time.Sleep(3 * timeout / 2)
		w.RequireAlive(t)
	})
}

func TestDialAndCloseOutlastACutOfAQuarter(t *testing.T) {
	for way, cut := range cuts {
		t.Run(way, func(t *testing.T) {
			simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
				r, s := simtest.SlowPair(t, cfg.Kind, time.Second)
				outage := func() {
					cut(r)
					time.AfterFunc(time.Second/4, r.Uplink().Mend)
				}
				simtest.Transfer(t, s, 0) // which has the administrator's answer cached
				outage()
				client, server := s.Pair(t)
				outage()
				data := conntest.Bytes(1, 8<<10)
				_, err := client.Write(data)
				require.NoError(t, err)
				require.NoError(t, client.Close())
				conntest.RequireStream(t, server, data)
			})
		})
	}
}

// A queue pair that took its timers from the administrator would try for 17 s.
func TestALongPacketLifetimeDoesNotLoosenTheBound(t *testing.T) {
	const timeout = time.Second
	suggested := qos.Timeout(19)
	for name, timers := range map[string]qos.Timers{
		"derived timers":       {},
		"the suggested timers": {QP: qos.QPTimers{AckTimeout: suggested, Retries: 7}},
	} {
		for load, activities := range simtest.Loads {
			simtest.Run(t, name+"/"+load, func(t *testing.T) {
				r := simtest.Pair(t, simfabric.Config{Kind: simfabric.InfiniBand, Rate: 4 * qos.Mbps, Faults: simfabric.Faults{Delay: time.Millisecond, Queue: time.Minute}}, 1)
				s := r.SetupWithTimeout(timeout)
				s.Dialer.Timers, s.Listen.Timers = timers, timers
				w := simtest.StartLoads(t, s, activities)
				info := w.Ends[0].Info()
				require.Equal(t, suggested, info.SuggestedAckTimeout)
				require.Greater(t, qos.Timeout(info.Path.InfiniBand.PacketLifetime), timeout)
				require.Equal(t, timers.QP.Retries != 0, len(info.Unapplied) == 1, "%q", info.Unapplied)
				time.Sleep(timeout / 3)
				r.Uplink().Cut()
				w.RequireLost(t)
			})
		}
	}
}

func TestManyIdleConnectionsAllFailInTime(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.Faults.Delay = 100 * time.Microsecond
		r, idle := simtest.Pair(t, cfg, 1), make([]simtest.Load, testsize.FewerIfSlow(300))
		for i := range idle {
			idle[i] = simtest.Loads["idle"]
		}
		w := simtest.StartLoads(t, r.SetupWithTimeout(time.Second), idle...)
		time.Sleep(2 * time.Second)
		r.Uplink().Cut()
		w.RequireLost(t)
	})
}

func TestDialAndCloseGiveUpInTime(t *testing.T) {
	for way, cut := range cuts {
		t.Run(way, func(t *testing.T) {
			simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
				const timeout = time.Second
				r, s := simtest.SlowPair(t, cfg.Kind, timeout)
				l := s.Listener(t)
				client := s.Dial(t, l)
				synctest.Wait()
				cut(r)

				start := time.Now()
				_, err := client.Write([]byte("never acknowledged"))
				require.NoError(t, err)
				require.ErrorIs(t, client.Close(), conn.ErrPeerLost)
				require.LessOrEqual(t, time.Since(start), timeout)

				start = time.Now()
				_, err = s.Dialer.Dial(s.Network, l.Addr().String())
				require.ErrorIs(t, err, conn.ErrUnreachable)
				require.LessOrEqual(t, time.Since(start), timeout)
			})
		})
	}
}

// All the connections to a peer share one keepalive. It therefore cannot detect
// a single connection that the peer dropped during an outage which the others survived.
func TestAConnectionThatDiesAloneFailsInTime(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r := simtest.Pair(t, cfg, 1)
		s := r.Setup()
		l := s.Listener(t)
		others := func() {
			for range 20 {
				s.Dial(t, l)
				conntest.Accept(t, l)
			}
		}
		others()
		shortTimeout := s
		shortTimeout.Dialer.FailureTimeout = 100 * time.Millisecond
		shortTimeout.Dial(t, l)
		w := new(simtest.Group)
		w.Start(conntest.Accept(t, l), simtest.ReadForever)
		others()

		r.Uplink().Cut()
		time.AfterFunc(time.Second, r.Uplink().Mend)
		w.RequireLost(t)
	})
}

// On a slow path, retries that were timed by the round trip alone would be few.
func TestAnOutageOfMostOfTheRetryTimeIsSurvived(t *testing.T) {
	for outage := 450 * time.Millisecond; outage <= 550*time.Millisecond; outage += 20 * time.Millisecond {
		simtest.Run(t, outage.String(), func(t *testing.T) {
			r := simtest.Pair(t, simfabric.Config{Faults: simfabric.Faults{Delay: 25 * time.Millisecond}}, 1)
			s := r.SetupWithTimeout(time.Second)
			s.Listen.FailureTimeout = time.Minute
			client, server := s.Pair(t)
			_, err := client.Ping(t.Context())
			require.NoError(t, err)
			r.Uplink().Cut()
			time.AfterFunc(outage, r.Uplink().Mend)
			simtest.Exchange(t, client, server, 10)
		})
	}
}
