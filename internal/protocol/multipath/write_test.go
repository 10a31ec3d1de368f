package multipath_test

import (
	"flag"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

var allRates = flag.Bool("rates", false, "compare rates at every round trip and size of write")

// transfer sends n bytes in writes of the given size, and returns how long that took.
func transfer(t *testing.T, from, to *conn.Conn, n, size int) time.Duration {
	start := time.Now()
	go func() {
		block := make([]byte, size)
		for left := n; left > 0; left -= size {
			if _, err := from.Write(block[:min(size, left)]); !assert.NoError(t, err) {
				return
			}
		}
	}()
	buf := make([]byte, 64<<10)
	for left := n; left > 0; {
		got, err := io.ReadAtLeast(to, buf[:min(left, len(buf))], 1)
		if !assert.NoError(t, err) {
			break
		}
		left -= got
	}
	return time.Since(start)
}

// A cell is one round trip and size of write.
type cell struct {
	roundTrip time.Duration
	size      int
}

// measure returns the times of two transfers on a new connection. The windows grow
// during the first.
func (c cell) measure(t *testing.T, rails int, plan conn.PathPlan) (times [2]time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, simfabric.Config{}, rails, plan)
		r.impair(simfabric.Faults{Delay: c.roundTrip / 2, Rate: 10 * qos.Gbps})
		client, server := r.Pair(t)
		time.Sleep(time.Second)
		for i := range times {
			times[i] = transfer(t, client, server, 3*stream.DefaultMaxWindow, c.size)
		}
		assert.Zero(t, total(client, server).Suspicions)
	})
	return times
}

// The least ratio allows for one round trip more, in transfers that take a few.
func TestRateMatchesASingleStream(t *testing.T) {
	const least = 0.74
	cells := []cell{{300 * time.Millisecond, 1 << 20}, {20 * time.Millisecond, 64}}
	if *allRates {
		cells = nil
		for _, us := range []time.Duration{100, 2000, 20_000, 40_000, 100_000, 300_000} {
			for _, size := range []int{64, 1 << 10, 4 << 10, 64 << 10, 1 << 20} {
				cells = append(cells, cell{us * time.Microsecond, size})
			}
		}
	}
	for _, c := range cells {
		t.Run(fmt.Sprint(c.roundTrip, "/", c.size), func(t *testing.T) {
			single := c.measure(t, 1, conn.PathPlan{})
			for name, plan := range modes {
				times := c.measure(t, 2, plan)
				first, second := float64(single[0])/float64(times[0]), float64(single[1])/float64(times[1])
				t.Logf("%s: %.2f times a single stream's rate, and then %.2f", name, first, second)
				assert.Greater(t, min(first, second), least, name)
			}
		})
	}
}

// Joined writes must not wait for more, or for the peer.
func TestEndOfABurstOfSmallWritesIsNotLate(t *testing.T) {
	const oneWay = 100 * time.Millisecond
	simulate(t, standby, func(t *testing.T, r *rig) {
		r.impair(simfabric.Faults{Delay: oneWay})
		client, server := r.Pair(t)
		time.Sleep(time.Second)
		transfer(t, client, server, 8<<20, 1<<20) // for the transport's congestion window
		time.Sleep(3 * oneWay)
		require.Less(t, transfer(t, client, server, 100*20, 20), 2*oneWay)
	})
}

func TestSmallWritesAreBufferedWhileNoPathWorks(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.Pair(t)
		r.cutAll()
		time.Sleep(2 * time.Second)
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(time.Second)))
		data := conntest.Bytes(7, 256<<10)
		for piece := range slices.Chunk(data, 1<<10) {
			write(t, client, piece)
		}
		_, err := client.Write([]byte("past the window"))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		r.rail(1).Mend()
		requireRead(t, server, string(data))
	})
}
