package multipath_test

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// flood writes to from until the test ends. It returns a function that reads from
// to for a given time, and returns the rate.
func flood(t *testing.T, from, to *conn.Conn) func(time.Duration) qos.Rate {
	go func() {
		for block := make([]byte, 64<<10); ; {
			if _, err := from.Write(block); err != nil {
				return
			}
		}
	}()
	t.Cleanup(from.Abort)
	buf := make([]byte, 16<<10)
	return func(d time.Duration) qos.Rate {
		start, total := time.Now(), 0
		for ; time.Since(start) < d; total += len(buf) {
			_, err := io.ReadFull(to, buf)
			require.NoError(t, err)
		}
		return qos.Rate(float64(total) * 8 / time.Since(start).Seconds())
	}
}

func TestStripingAddsUpRates(t *testing.T) {
	const fast = 80 * qos.Mbps
	for name, tc := range map[string]struct {
		rails [2]simfabric.Faults
		least float64 // as a multiple of fast
	}{
		"equal":          {[2]simfabric.Faults{{Rate: fast}, {Rate: fast}}, 1.85},
		"4 to 1":         {[2]simfabric.Faults{{Rate: fast}, {Rate: fast / 4}}, 1.15},
		"1 to 4":         {[2]simfabric.Faults{{Rate: fast / 4}, {Rate: fast}}, 1.15},
		"1 to 100":       {[2]simfabric.Faults{{Rate: fast / 100}, {Rate: fast}}, 0.9},
		"near and far":   {[2]simfabric.Faults{{Rate: fast}, {Rate: fast, Delay: 10 * time.Millisecond}}, 1.5},
		"near, very far": {[2]simfabric.Faults{{Rate: fast}, {Rate: fast, Delay: 150 * time.Millisecond}}, 0.9},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, striped, func(t *testing.T, r *rig) {
				r.rail(0).Impair(tc.rails[0])
				r.rail(1).Impair(tc.rails[1])
				client, server := r.Pair(t)
				time.Sleep(time.Second)
				measure := flood(t, client, server)
				measure(700 * time.Millisecond)
				got := float64(measure(1100*time.Millisecond)) / float64(fast)
				t.Logf("%.2f times the faster", got)
				require.Greater(t, got, tc.least)
			})
		})
	}
}

func TestStripingFollowsAChangeOfRate(t *testing.T) {
	const rate = 100 * qos.Mbps
	simulate(t, striped, func(t *testing.T, r *rig) {
		r.rail(0).Impair(simfabric.Faults{Rate: rate})
		r.rail(1).Impair(simfabric.Faults{Rate: rate / 10})
		client, server := r.Pair(t)
		measure := flood(t, client, server)
		measure(500 * time.Millisecond)
		require.InEpsilon(t, float64(rate/10), float64(client.Info().Paths[1].Rate), 0.15)

		r.rail(1).Impair(simfabric.Faults{Rate: rate})
		measure(500 * time.Millisecond)
		require.Greater(t, measure(300*time.Millisecond), rate*18/10)

		r.rail(0).Cut()
		measure(100 * time.Millisecond)
		require.Greater(t, measure(300*time.Millisecond), rate*9/10)
	})
}

func TestMinBandwidthStripes(t *testing.T) {
	const rate = 100 * qos.Mbps
	simulate(t, striped, func(t *testing.T, r *rig) {
		r.rail(0).SetRate(rate)
		r.rail(1).SetRate(rate)
		r.Dialer.Paths = r.require(qos.Requirements{MinBandwidth: rate * 3 / 2})
		client, server := r.Pair(t)
		requireStates(t, server, conn.PathActive, conn.PathActive)
		measure := flood(t, server, client)
		measure(200 * time.Millisecond)
		require.Greater(t, measure(300*time.Millisecond), rate*3/2)
	})
}
