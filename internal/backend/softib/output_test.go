package softib_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// The owner of a connection may take a message and not come back for a while.
func TestAnotherConnectionLeavesAnAckForItsReply(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork(t)
		s, _, _ := n.setup()
		otherClient, _ := conformance.Connect(t, s)
		client, server := conformance.Pair(t, s, conformance.Config())
		require.NoError(t, server.PostRecv([]verbs.RecvWR{{}}))
		received := make(chan int)
		go func() {
			count, _ := server.Wait(make([]verbs.Completion, 1))
			received <- count
		}()
		acks := func() (count int) {
			for _, r := range n.sent() {
				if r.from == serverAddr && r.Opcode == ib.Acknowledge {
					count++
				}
			}
			return count
		}
		acks()

		require.NoError(t, client.PostSend([]verbs.SendWR{{Op: verbs.OpSend, Flags: verbs.Signaled}}))
		require.Equal(t, 1, <-received)
		otherClient.Do(verbs.SendWR{Op: verbs.OpFlush})
		require.Equal(t, 1, acks(), "only the other connection's")
		time.Sleep(rc.MaxAckDelay)
		require.Equal(t, 1, acks(), "once it is due")
	})
}
