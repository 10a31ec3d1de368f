package rdmacore

import (
	"runtime"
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

// TestSendQueueOrdersItsSlots is for the race detector. Nothing but the queue
// itself orders the goroutine that posts and the one that completes.
func TestSendQueueOrdersItsSlots(t *testing.T) {
	const depth, requests = 2, 100
	var s sendQueue
	s.init(depth)
	go func() {
		for seq := range uint64(requests) {
			for seq-s.retired.Load() == depth {
				runtime.Gosched()
			}
			*s.slot(seq) = sendSlot{id: seq, ownerSignaled: true, awaitsPeer: true, needsTCPAck: true}
			s.posted.Store(seq + 1)
		}
	}()
	for seq := range uint64(requests) {
		for !s.needsTCPAck(seq) || !s.awaitsPeer(seq) {
			runtime.Gosched()
		}
		require.Equal(t, []verbs.Completion{{ID: seq}}, s.complete(seq, nil))
		require.False(t, s.needsTCPAck(seq), "a retired slot belongs to the poster")
	}
}
