package endpoint

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestPacing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := newEndpoint(t, newFakeQP().autoComplete(verbs.OpWrite, verbs.OpRead), Config{})
		e.Start(Connection{BytesPerSecond: 1000})
		takes := func(op Op, size int) time.Duration {
			began := time.Now()
			require.NoError(t, do(t, e, Work{Op: op, Buf: make([]byte, size)}).Err)
			return time.Since(began)
		}
		require.Equal(t, 500*time.Millisecond, takes(OpWrite, 500))
		require.Zero(t, takes(OpRead, 25), "Reads have their own allowance, which has been idle")
		require.Equal(t, 100*time.Millisecond, takes(OpRead, 100))

		require.ErrorIs(t, do(t, e, Work{Op: OpWrite, Buf: make([]byte, 5000)}).Err, context.DeadlineExceeded)
		require.Zero(t, takes(OpWrite, 25), "withdrawn work is refunded")
	})
}
