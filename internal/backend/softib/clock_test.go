package softib_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestStoppedProcessDoesNotBlameItsPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork(t)
		s, client, _ := n.setup()
		end, _ := conformance.Connect(t, s)
		time.Sleep(time.Second)
		// The stop is longer than the client's progress timeout, and shorter than the time
		// that the server takes to notice a dead peer.
		n.stop(clientAddr, qos.DefaultFailureTimeout*8/10)
		end.Do(verbs.SendWR{Op: verbs.OpFlush})
		require.Zero(t, client.Counters().Timeouts)
	})
}
