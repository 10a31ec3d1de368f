package conn_test

import (
	"flag"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

var soakCycles = flag.Int("cycles", 400, "connection cycles in each soak")

func TestSoak(t *testing.T) {
	networks := []string{"iwarp"}
	if runtime.GOOS == "linux" {
		// With both kinds of software listening, every dial of "rdma" is a race.
		networks = append(networks, "roce", "rdma")
	}
	for _, network := range networks {
		t.Run(network, conntest.Soak{Cycles: *soakCycles, Setup: func() conntest.Setup {
			return conntest.Setup{
				Network: network, Address: conntest.Loopback().String() + ":0",
				Listen: conn.ListenConfig{SoftwareRoCE: true},
				Dialer: conn.Dialer{Providers: conntest.WithoutSharedMemory(), FallbackDelay: time.Microsecond},
			}
		}}.Run)
	}

	t.Run("simulated faults", func(t *testing.T) {
		withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
			const timeout = 200 * time.Millisecond
			h.Dialer.FailureTimeout, h.Listen.FailureTimeout = timeout, timeout
			h.b.Port(0).Link().Impair(simfabric.Faults{Loss: 0.02, Duplicate: 0.02, Reorder: 0.02, Delay: 50 * time.Microsecond})
			port := h.a.Port(0)
			faults := []struct{ begin, end func() }{
				{port.Link().Cut, port.Link().Mend},
				{port.Link().Down, port.Link().Up},
				{port.Device().Remove, port.Device().Restore},
				{func() { port.Device().LimitQueuePairs(1) }, func() { port.Device().LimitQueuePairs(-1) }},
			}
			conntest.Soak{Cycles: *soakCycles, Setup: func() conntest.Setup { return h.Setup }, Fault: func(r *rand.Rand) {
				if i := r.IntN(200); i < len(faults) {
					faults[i].begin()
					time.Sleep(time.Duration(r.Int64N(int64(2 * timeout))))
					faults[i].end()
				}
			}}.Run(t)
		})
	})
}
