package endpoint

import (
	"strconv"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func requireReceives(t *testing.T, e *Endpoint, want string) {
	t.Helper()
	buf := make([]byte, 64)
	c := do(t, e, Work{Op: OpReceive, Buf: buf[:1], More: [][]byte{buf[1:]}})
	require.NoError(t, c.Err)
	require.Equal(t, want, string(buf[:c.Len]))
}

func TestInboxPostsABufferAgainBeforeItReportsTheMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		e := start(t, qp)
		for i := range 3 * qp.caps.RecvDepth {
			message := "message " + strconv.Itoa(i)
			qp.deliver(message)
			requireReceives(t, e, message)
			require.Equal(t, qp.caps.RecvDepth, qp.postedReceives())
		}
	})
}

func TestInboxKeepsAMessageThatDoesNotFit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		e := start(t, qp)
		qp.deliver("long")
		require.ErrorIs(t, do(t, e, Work{Op: OpReceive, Buf: make([]byte, 3)}).Err, syscall.EMSGSIZE)
		requireReceives(t, e, "long")
	})
}

func TestInboxOutlivesAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		e := start(t, qp)
		qp.deliver("last")
		qp.fail(verbs.ErrDisconnected)
		time.Sleep(time.Second) // the background goroutine sees both
		require.ErrorIs(t, e.Err(), verbs.ErrDisconnected)
		require.ErrorIs(t, do(t, e, Work{Op: OpSend}).Err, verbs.ErrDisconnected)
		requireReceives(t, e, "last")
		require.ErrorIs(t, do(t, e, Work{Op: OpReceive}).Err, verbs.ErrDisconnected)
	})
}
