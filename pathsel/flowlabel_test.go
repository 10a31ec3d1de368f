package pathsel_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestAFlowLabelVariantDoesNotClaimItsOriginalsRoute(t *testing.T) {
	inWorld(t, twoSwitches(simfabric.Ethernet, 1, 100*g, 2, 25*g), conn.ListenConfig{}, func(t *testing.T, w *world) {
		w.FlowLabels = 2
		variants := slices.DeleteFunc(w.list(), func(p provider.Path) bool { return p.FlowLabel < 256 })
		require.NotEmpty(t, variants)
		for _, p := range variants {
			assert.True(t, p.MiddleUnseen)
			assert.False(t, slices.ContainsFunc(p.Components, func(c qos.Component) bool { return c.Kind == qos.Cable }))
		}
	})
}
