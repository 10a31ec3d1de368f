package softib_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestConnectionsThatFailTogetherShareADiagnosis(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cause := errors.New("the cable is cut")
		var diagnoses atomic.Int64
		n := newNetwork(t)
		n.diagnose = func() error {
			diagnoses.Add(1)
			return cause
		}
		s, _, _ := n.setup()
		clients := make([]*conformance.End, 200)
		for i := range clients {
			clients[i], _ = conformance.Connect(t, s)
		}
		n.lose(func(record) bool { return true })
		for _, client := range clients {
			err := client.Failure()
			require.ErrorIs(t, err, verbs.ErrPeerLost)
			require.EqualError(t, err, cause.Error())
		}
		require.Less(t, diagnoses.Load(), int64(10))
	})
}
