package rdmacore

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestSendQueueKeepsOrder(t *testing.T) {
	var s sendQueue
	s.init(4)
	*s.slot(0) = sendSlot{id: 10, op: verbs.OpWrite}
	*s.slot(1) = sendSlot{id: 11, op: verbs.OpRead, ownerSignaled: true, awaitsPeer: true}
	*s.slot(2) = sendSlot{id: 12, op: verbs.OpSend, ownerSignaled: true}
	s.posted.Store(3)
	require.Empty(t, s.complete(2, nil), "the Send has overtaken the Read")
	require.Equal(t, []verbs.Completion{{ID: 11, Op: verbs.OpRead}, {ID: 12, Op: verbs.OpSend}}, s.complete(1, nil))
	require.Empty(t, s.complete(2, nil), "a repeated completion")
}
