package multipath_test

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A path that fails to answer in time may be suspected, but is never replaced.
func TestBadPathsAreNotDead(t *testing.T) {
	const far = 150 * time.Millisecond
	for name, tc := range map[string]struct {
		faults     simfabric.Faults
		timeout    time.Duration
		conns      int
		bytes      int
		suspicions int // the most for each connection, at both ends together
	}{
		"distant":                {faults: simfabric.Faults{Delay: far}, conns: 1, bytes: 500_000},
		"distant, short timeout": {faults: simfabric.Faults{Delay: far}, timeout: 2 * time.Second, conns: 1, bytes: 500_000},
		"very distant":           {faults: simfabric.Faults{Delay: 2 * far}, conns: 1, bytes: 500_000},
		"slow":                   {faults: simfabric.Faults{Rate: 400 * qos.Kbps}, conns: 1, bytes: 1 << 20, suspicions: 8},
		"lossy": {
			faults: simfabric.Faults{Delay: 10 * time.Millisecond, Loss: 0.05}, conns: 1, bytes: 1 << 20, suspicions: 30,
		},
		"distant and lossy": {faults: simfabric.Faults{Delay: far, Loss: 0.05}, conns: 1, bytes: 500_000, suspicions: 30},
		"congested": {
			faults: simfabric.Faults{Delay: time.Millisecond, Rate: 10 * qos.Mbps, Queue: 50 * time.Millisecond},
			conns:  10, bytes: 200_000, suspicions: 30,
		},
	} {
		for mode, plan := range modes {
			t.Run(name+"/"+mode, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					r := newRig(t, simfabric.Config{}, 2, plan)
					r.Dialer.FailureTimeout, r.Listen.FailureTimeout = tc.timeout, tc.timeout
					r.impair(tc.faults)
					var ends []*conn.Conn
					for range tc.conns {
						client, server := r.Pair(t)
						ends = append(ends, client, server)
					}
					var transfers sync.WaitGroup
					for i := 0; i < len(ends); i += 2 {
						transfers.Go(func() { transfer(t, ends[i], ends[i+1], tc.bytes, 64<<10) })
					}
					transfers.Wait()
					sum := total(ends...)
					require.Zero(t, sum.Rejoins)
					require.LessOrEqual(t, sum.Suspicions, tc.conns*tc.suspicions)
				})
			})
		}
	}
}
