package transfer

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

type idleQP struct{ verbs.QP }

func (idleQP) Interrupt() {}

func TestANearRailIsPreferredUntilThereIsWorkForBoth(t *testing.T) {
	p := newPeer(nil, Target{})
	for node := range 2 {
		s := &slot{index: node, control: multipath.PathStatus{State: multipath.Standby}}
		s.rail = &rail{slot: s, qp: &railQP{QP: idleQP{}}, path: provider.Path{NUMANode: qos.NewNUMANode(node)}}
		s.rail.meter.init(s.rail.path, time.Microsecond)
		p.slots = append(p.slots, s)
	}
	far, near := p.slots[0].rail, p.slots[1].rail
	batch := &transfer{pool: &Pool{numa: qos.NewNUMANode(1), memory: Memory{mapped: true}}, grant: new(grant)}
	for size, farTakesPart := range map[int]bool{4096: false, 64 << 20: true} {
		batch.unsentBytes, p.unsentBytes = size, size
		require.False(t, p.leavesToOthersLocked(near, batch, time.Now()))
		require.Equal(t, farTakesPart, !p.leavesToOthersLocked(far, batch, time.Now()))
	}
}
