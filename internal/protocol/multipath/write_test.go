package multipath_test

import (
	"flag"
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/conn"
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

func TestRateMatchesASingleStream(t *testing.T) {
	type cell struct {
		roundTrip time.Duration
		size      int
	}
	cells := []cell{{300 * time.Millisecond, 1 << 20}, {20 * time.Millisecond, 64}}
	if *allRates {
		cells = nil
		for _, us := range []time.Duration{100, 2000, 20_000, 40_000, 100_000, 300_000} {
			for _, size := range []int{64, 1 << 10, 4 << 10, 64 << 10, 1 << 20} {
				cells = append(cells, cell{us * time.Microsecond, size})
			}
		}
	}
	const bytes = 12 << 20
	for _, c := range cells {
		t.Run(fmt.Sprint(c.roundTrip, "/", c.size), func(t *testing.T) {
			measure := func(rails int, plan conn.PathPlan) (first, second time.Duration) {
				synctest.Test(t, func(t *testing.T) {
					r := newRig(t, simfabric.Config{}, rails, plan)
					r.impair(simfabric.Faults{Delay: c.roundTrip / 2, Rate: 10 * qos.Gbps})
					client, server := r.Pair(t)
					time.Sleep(time.Second)
					first = transfer(t, client, server, bytes, c.size)
					second = transfer(t, client, server, bytes, c.size)
					assert.Zero(t, total(client, server).Suspicions)
				})
				return first, second
			}
			first, second := measure(1, conn.PathPlan{})
			line := fmt.Sprintf("single %.1f %.1f MB/s", bytes/1e6/first.Seconds(), bytes/1e6/second.Seconds())
			for _, mode := range []string{"standby", "striped"} {
				a, b := measure(2, modes[mode])
				line += fmt.Sprintf("  %s %.2f %.2f", mode, float64(first)/float64(a), float64(second)/float64(b))
			}
			t.Log(line)
		})
	}
}
