package multipath_test

import (
	"encoding/binary"
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A use runs one kind of traffic for d, and returns the longest that it was kept waiting.
type use func(t *testing.T, from, to *conn.Conn, d time.Duration) time.Duration

// requests returns the use that exchanges messages, with a gap between them.
func requests(gap time.Duration) use {
	return func(t *testing.T, from, to *conn.Conn, d time.Duration) (longest time.Duration) {
		go func() { _, _ = io.Copy(to, to) }() // exchange notices a failure
		for start := time.Now(); time.Since(start) < d; {
			time.Sleep(gap)
			longest = max(longest, exchange(t, from))
		}
		return longest
	}
}

// oneWay returns the use that writes blocks, with a gap between them. A wait counts from
// when the block was written, or from when the one before it was read if that is later.
func oneWay(size int, gap time.Duration) use {
	return func(t *testing.T, from, to *conn.Conn, d time.Duration) (longest time.Duration) {
		start := time.Now()
		t.Cleanup(func() {
			from.Abort()
			time.Sleep(gap) // for the writer to notice
		})
		go func() {
			for block := make([]byte, size); ; time.Sleep(gap) {
				binary.BigEndian.PutUint64(block, uint64(time.Since(start)))
				if _, err := from.Write(block); err != nil {
					return
				}
			}
		}()
		block := make([]byte, size)
		for readAt := time.Duration(0); readAt < d; readAt = time.Since(start) {
			_, err := io.ReadFull(to, block)
			require.NoError(t, err)
			writtenAt := time.Duration(binary.BigEndian.Uint64(block))
			longest = max(longest, time.Since(start)-max(readAt, writtenAt))
		}
		return longest
	}
}

func TestFailoverTakesAboutTenMilliseconds(t *testing.T) {
	const ms = time.Millisecond
	for name, tc := range map[string]struct {
		use   use
		cutAt time.Duration
	}{
		"requests":       {requests(0), 5 * ms},
		"after idleness": {requests(2200 * ms), 2190 * ms},
		"trickle":        {oneWay(64, ms), 20 * ms},
		"slow trickle":   {oneWay(64, 15*ms), 40 * ms},
		"bulk":           {oneWay(16<<10, 0), 10 * ms},
	} {
		for direction, cut := range map[string]func(*rig){
			"both ways":   func(r *rig) { r.rail(0).Cut() },
			"only out":    func(r *rig) { r.rail(0).From(r.a.Port(0)).Cut() },
			"only return": func(r *rig) { r.rail(0).To(r.a.Port(0)).Cut() },
		} {
			t.Run(name+"/"+direction, func(t *testing.T) {
				// The cuts fall in each part of a tick's period.
				var stalls []time.Duration
				for phase := range time.Duration(4) {
					simulate(t, standby, func(t *testing.T, r *rig) {
						r.impair(simfabric.Faults{Delay: 50 * time.Microsecond, Rate: 500 * qos.Mbps, Queue: time.Second})
						client, server := r.Pair(t)
						time.Sleep(20 * ms)
						time.AfterFunc(tc.cutAt+phase*ms, func() { cut(r) })
						stalls = append(stalls, tc.use(t, client, server, tc.cutAt+35*ms))
						time.Sleep(10 * ms)
						requireStates(t, client, conn.PathSuspect, conn.PathActive)
					})
				}
				var sum time.Duration
				for _, stall := range stalls {
					require.Less(t, stall, 15*ms)
					sum += stall
				}
				require.Less(t, sum/4, 10*ms, "the average of %v", stalls)
			})
		}
	}
}

func TestConnectionsThatShareAPathFailOverAsQuickly(t *testing.T) {
	// The exchanges are spread over their period, and the cut falls between two packets. If
	// those coincided, the order of goroutines would decide what is lost.
	const spacing, cutAt = 213 * time.Microsecond, 20*time.Millisecond + 500*time.Nanosecond
	simulate(t, standby, func(t *testing.T, r *rig) {
		l := r.Listener(t)
		var clients []*conn.Conn
		for range 10 {
			clients = append(clients, r.Dial(t, l))
			server := conntest.Accept(t, l)
			go func() { _, _ = io.Copy(server, server) }() // exchange notices a failure
		}
		time.Sleep(time.Second)
		time.AfterFunc(cutAt, r.rail(0).Cut)
		stalls := make(chan time.Duration)
		for _, c := range clients {
			go func() {
				var longest time.Duration
				defer func() { stalls <- longest }()
				longest = exchangeFor(t, c, 50*time.Millisecond)
			}()
			time.Sleep(spacing)
		}
		var longest time.Duration
		for range clients {
			longest = max(longest, <-stalls)
		}
		require.Less(t, longest, 10*time.Millisecond)
	})
}

// The data that is sent again waits behind what the other path already has.
func TestStripedFailoverBeatsTheAckTimeout(t *testing.T) {
	for rail := range 2 {
		simulate(t, striped, func(t *testing.T, r *rig) {
			r.impair(simfabric.Faults{Delay: 50 * time.Microsecond, Rate: 500 * qos.Mbps, Queue: time.Second})
			client, server := r.Pair(t)
			time.AfterFunc(20*time.Millisecond, r.rail(rail).Cut)
			require.Less(t, oneWay(16<<10, 0)(t, client, server, 60*time.Millisecond), 20*time.Millisecond)
		})
	}
}

// holdPackets keeps back all packets for d, and those on the first rail for lag longer.
func (r *rig) holdPackets(d, lag time.Duration) {
	end := time.Now().Add(d)
	r.Filter(func(p simfabric.Packet) simfabric.Verdict {
		delay := time.Until(end)
		if p.From == r.a.Port(0) || p.From == r.b.Port(0) {
			delay += lag
		}
		return simfabric.Verdict{Delay: max(delay, 0)}
	})
}

// A peer that pauses is silent on every path, and may resume on the standby first.
func TestPausedPeerIsNotASilentPath(t *testing.T) {
	for _, pause := range []time.Duration{3, 6, 12, 19, 50, 200} {
		pause *= time.Millisecond
		for mode, plan := range modes {
			t.Run(fmt.Sprint(pause, "/", mode), func(t *testing.T) {
				simulate(t, plan, func(t *testing.T, r *rig) {
					client, server := r.echoPair(t)
					r.holdPackets(pause, min(pause/8, 5*time.Millisecond))
					require.Greater(t, exchange(t, client), pause)
					require.Zero(t, total(client, server).Suspicions)
				})
			})
		}
	}
}

func TestShortPauseDoesNotSlowTheNextFailover(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, _ := r.echoPair(t)
		r.holdPackets(30*time.Millisecond, 0)
		exchange(t, client)
		r.rail(0).Cut()
		require.Less(t, exchange(t, client), 10*time.Millisecond)
	})
}

func TestRecurringLagRaisesOneFalseAlarmAMinute(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.echoPair(t)
		before := conn.ReadProcessStats()
		for range 20 {
			r.holdPackets(0, 10*time.Millisecond)
			exchange(t, client)
			time.Sleep(3 * time.Second)
		}
		for _, c := range []*conn.Conn{client, server} {
			requireStates(t, c, conn.PathActive, conn.PathStandby)
			sum := total(c)
			require.Equal(t, 1, sum.Suspicions)
			require.Equal(t, 1, c.Info().Paths[0].FalseAlarms)
			require.Zero(t, sum.Rejoins)
			require.Less(t, sum.BytesResent, int64(100), "more than one message was sent again")
		}

		// An outage is no false alarm, and a closed connection's counts are kept.
		r.rail(0).Cut()
		exchangeFor(t, client, 400*time.Millisecond)
		r.rail(0).Mend()
		time.Sleep(2 * time.Second)
		require.NoError(t, client.Close())
		after := conn.ReadProcessStats()
		require.Equal(t, before.Suspicions+4, after.Suspicions)
		require.Equal(t, before.FalseAlarms+2, after.FalseAlarms)
	})
}

// A standby that is far away cannot answer in time to be compared with.
func TestDistantStandbyDoesNotDelayFailover(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		r.rail(1).Impair(simfabric.Faults{Delay: 50 * time.Millisecond})
		client, _ := r.echoPair(t)
		r.rail(0).Cut()
		require.Less(t, exchange(t, client), 100*time.Millisecond+stallTarget)
	})
}

// Acks that are only delayed, or that wait behind unread data, make no path suspect.
func TestBusyReaderRaisesNoAlarm(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.Pair(t)
		for work := time.Duration(0); work < 12*time.Millisecond; work += 300 * time.Microsecond {
			write(t, client, []byte("a"))
			requireRead(t, server, "a")
			write(t, client, []byte("b"))
			time.Sleep(work)
			requireRead(t, server, "b")
		}
		require.Zero(t, total(client, server).Suspicions)
	})
}

// An adapter cannot say that a probe has arrived, so only its answer prevents an alarm.
func TestProbeBehindUnreadDataIsAnsweredAtOnce(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, _ := r.Pair(t)
		time.Sleep(20 * time.Millisecond)
		write(t, client, []byte("unread"))
		time.Sleep(time.Millisecond)
		took, err := client.Ping(t.Context())
		require.NoError(t, err)
		require.Less(t, took, time.Millisecond)
	})
}

func TestTrickleDoesNotProbeTheStandby(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.Pair(t)
		time.Sleep(20 * time.Millisecond)
		before := r.rail(1).Stats()
		oneWay(64, 15*time.Millisecond)(t, client, server, 300*time.Millisecond)
		require.Equal(t, before, r.rail(1).Stats())
	})
}

// The standby answers long before the first frame has arrived, but packets get through.
func TestSuddenlySlowPathIsNotSuspectedEarly(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.Pair(t)
		time.Sleep(20 * time.Millisecond)
		r.rail(0).Impair(simfabric.Faults{Rate: 20 * qos.Mbps, Queue: time.Second})
		transfer(t, client, server, 64<<10, 64<<10)
		require.Zero(t, total(client, server).Suspicions)
	})
}

func TestLoadedPathIsSeldomCrossChecked(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, _ := r.echoPair(t)
		r.rail(0).Impair(simfabric.Faults{Delay: 50 * time.Microsecond, Jitter: 8 * time.Millisecond})
		exchangeFor(t, client, 2*time.Second) // the sudden change may raise a false alarm
		before := r.rail(1).Stats().Packets
		const exchanges = 100
		for range exchanges {
			exchange(t, client)
		}
		require.Less(t, int(r.rail(1).Stats().Packets-before), exchanges)
	})
}
