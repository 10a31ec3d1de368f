package pathsel_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestMeasuredPathsAreMeasuredTogether(t *testing.T) {
	slow := simfabric.Faults{Delay: hop, Rate: 10 * qos.Mbps, Queue: time.Second}
	for _, shared := range []bool{false, true} {
		inWorld(t, twoSwitches(simfabric.Ethernet, 2, g, 1, 100*g), conn.ListenConfig{}, func(t *testing.T, w *world) {
			// Each path measures 10 Mb/s, and nothing that is reported says where that comes from.
			if shared {
				w.Switch("sa").LinkTo(w.Switch("sb")).From(w.Switch("sb")).Impair(slow)
			}
			for _, port := range w.a.Ports() {
				port.Link().Impair(slow)
			}
			w.Probe = pathsel.ProbeBandwidth
			plan, err := w.Require(parse(t, "bw>=15Mbps")).Plan(t.Context(), conn.PathRequest{Network: "rdma", Address: w.address})
			if shared {
				require.ErrorContains(t, err, "when measured together")
				return
			}
			require.NoError(t, err)
			require.Len(t, plan.Paths, 2)
			assert.Empty(t, plan.Paths[0].Notes)
		})
	}
}
