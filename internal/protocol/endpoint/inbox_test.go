package endpoint

import (
	"strconv"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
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

// A lazyQP is a fakeQP whose receives get their buffers when a message arrives.
type lazyQP struct {
	*fakeQP
	source verbs.BufferSource
	posted []uint64 // the IDs of the receives, guarded by mu
}

func (q *lazyQP) SetBufferSource(s verbs.BufferSource) { q.source = s }

func (q *lazyQP) PostRecv(requests []verbs.RecvWR) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range requests {
		q.posted = append(q.posted, r.ID)
	}
	return nil
}

// deliver completes the oldest receive with message, and returns the size of its buffer.
func (q *lazyQP) deliver(message string, size int) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	buf := q.source.ReceiveBuffer(q.posted[0], size)
	q.posted = q.posted[1:]
	q.completions <- verbs.Completion{Op: verbs.OpRecv, Len: uint32(copy(buf, message))}
	return len(buf)
}

func TestInboxBorrowsBuffersOnlyForUnreadMessages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := &lazyQP{fakeQP: newFakeQP()}
		e := start(t, qp)
		require.Zero(t, qp.domain.regions.Load())
		held := e.inbox.borrowed.buffers
		none := make([]*bufpool.Buffer, qp.caps.RecvDepth)
		require.Equal(t, none, held)
		for range 3 {
			require.Equal(t, 5, qp.deliver("short", 5))
			require.Equal(t, 64, qp.deliver("in parts", verbs.UnknownSize))
			require.ErrorIs(t, do(t, e, Work{Op: OpReceive}).Err, syscall.EMSGSIZE)
			requireReceives(t, e, "short")
			requireReceives(t, e, "in parts")
			require.Equal(t, none, held)
		}
		qp.deliver("unread", 6)
		require.NoError(t, e.Abort())
		require.Equal(t, none, held)
	})
}
