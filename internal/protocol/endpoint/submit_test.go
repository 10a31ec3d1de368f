package endpoint

import (
	"context"
	"net"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestOutstandingWorkIsBounded(t *testing.T) {
	e := start(t, newFakeQP().autoComplete(verbs.OpFlush))
	works := repeat(Work{Op: OpFlush}, 1<<12)
	for range 1 << 8 {
		require.NoError(t, e.Post(works))
	}
	require.ErrorContains(t, e.Post(works[:1]), "1048576 works are outstanding")
	collect(t, e, 1)
	require.NoError(t, e.Post(works[:1]))
}

func TestPostTakesAllOrNothing(t *testing.T) {
	qp := newFakeQP()
	e := start(t, qp)
	require.ErrorContains(t, e.Post([]Work{{Op: OpSend}, {Op: 99}}), "work 2 of 2: invalid argument: Op(99) is no kind of work")
	require.Empty(t, qp.postedSends())
	require.Zero(t, e.tasks.inUse)
}

func TestCancellingWaitingWorkLetsLaterWorkStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		qp.readDepth = 1
		e := start(t, qp)
		require.NoError(t, e.Post([]Work{{Op: OpRead}}))
		result := make(chan error)
		go func() { result <- do(t, e, Work{Op: OpRead}).Err }()
		synctest.Wait()
		require.NoError(t, e.Post([]Work{{Op: OpSend}}))

		err := <-result
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, "read: context ended")
		require.Equal(t, []verbs.Op{verbs.OpRead, verbs.OpSend}, qp.postedOps())
		require.NoError(t, e.Err())
	})
}

func TestCancellingPostedWorkClosesTheQueuePair(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		e := start(t, qp)
		require.ErrorIs(t, do(t, e, Work{Op: OpFlush}).Err, context.DeadlineExceeded)
		require.NoError(t, qp.failure(), "a flush has no memory to protect")

		require.ErrorIs(t, do(t, e, Work{Op: OpWrite}).Err, context.DeadlineExceeded)
		require.ErrorIs(t, qp.failure(), net.ErrClosed)
		require.ErrorIs(t, e.Err(), errPostedCanceled)
		require.Zero(t, e.tasks.inUse)
	})
}
