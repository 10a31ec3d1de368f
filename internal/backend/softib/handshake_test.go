package softib_test

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The identifiers of a process's connections vary in every bit, and not by a fixed step.
func TestIdentifiersAreUnpredictable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count = 64
		n := newNetwork(t)
		s, _, _ := n.setup()
		ids := map[string][]uint32{}
		for range count {
			client, _ := conformance.Connect(t, s)
			req := requests(n.sent())[0]
			key := client.Register(make([]byte, 1), verbs.RemoteRead).RemoteKey
			for name, id := range map[string]uint32{"QPN": req.QPN, "PSN": req.PSN, "ID": req.LocalID, "key": key} {
				ids[name] = append(ids[name], id)
			}
		}
		for name, all := range ids {
			varied, steps := uint32(0), map[uint32]bool{}
			for i := 1; i < count; i++ {
				varied |= all[i] ^ all[0]
				steps[all[i]-all[i-1]] = true
			}
			require.EqualValues(t, ib.Mask24, varied&ib.Mask24, name)
			require.Greater(t, len(steps), count-4, name)
		}
	})
}

// Linux adds the delay that a REP declares to its ACK timeout.
func TestREPDeclaresTheACKDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork(t)
		s, _, _ := n.setup()
		conformance.Connect(t, s)
		_, msg, err := mad.Decode(n.sent()[1].Payload)
		require.NoError(t, err)
		declared := qos.Timeout(msg.(*mad.REP).AckDelay)
		require.Greater(t, declared, 2*rc.MaxAckDelay)
		require.Less(t, declared, 8*rc.MaxAckDelay)
	})
}
