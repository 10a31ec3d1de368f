package multipath_test

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestQueueOnASharedPathIsNoFault(t *testing.T) {
	for mode, plan := range modes {
		t.Run(mode, func(t *testing.T) {
			simulate(t, plan, func(t *testing.T, r *rig) {
				g := r.group(t, r.Listener(t), 3*groupSize)
				time.Sleep(time.Second)
				r.impair(simfabric.Faults{Rate: 10 * qos.Mbps, Queue: 50 * time.Millisecond})
				var transfers sync.WaitGroup
				for i := range g.clients {
					transfers.Go(func() { transfer(t, g.clients[i], g.servers[i], 50_000, 64<<10) })
				}
				transfers.Wait()
				sum := total(g.ends()...)
				require.Less(t, sum.Suspicions, len(g.clients)*2, "each has been suspected at both ends")
				require.Zero(t, sum.Rejoins)
			})
		})
	}
}
