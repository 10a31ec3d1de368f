package listen

import (
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func enqueue(t *testing.T, q *acceptQueue[int], values ...int) {
	t.Helper()
	for _, v := range values {
		require.True(t, q.reserve())
		require.True(t, q.push(v))
	}
}

func requirePop(t *testing.T, q *acceptQueue[int], want int) {
	t.Helper()
	got, err := q.pop(t.Context())
	require.NoError(t, err)
	require.Equal(t, want, got)
}

func TestTheBacklogCountsHandshakesAndWaitingConnections(t *testing.T) {
	q := newAcceptQueue[int](3)
	enqueue(t, q, 1, 2)
	require.True(t, q.reserve())
	require.False(t, q.reserve())

	q.release()
	enqueue(t, q, 3)
	require.False(t, q.reserve())

	requirePop(t, q, 1)
	enqueue(t, q, 4)
	require.False(t, q.reserve())
	for _, want := range []int{2, 3, 4} {
		requirePop(t, q, want)
	}
}

func TestEachConnectionWakesOneWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newAcceptQueue[int](8)
		results := make(chan error, 4)
		for range cap(results) {
			go func() {
				_, err := q.pop(t.Context())
				results <- err
			}()
		}
		synctest.Wait()
		enqueue(t, q, 1, 2)
		synctest.Wait()
		require.Len(t, results, 2)

		_, err := q.close()
		require.NoError(t, err)
		for _, want := range []error{nil, nil, net.ErrClosed, net.ErrClosed} {
			assert.Equal(t, want, <-results)
		}
	})
}

func TestQueueDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newAcceptQueue[int](1)
		start := time.Now()
		require.NoError(t, q.setDeadline(start.Add(time.Hour)))
		time.AfterFunc(time.Second, func() { assert.NoError(t, q.setDeadline(start.Add(time.Minute))) })
		_, err := q.pop(t.Context())
		assert.Equal(t, os.ErrDeadlineExceeded, err)
		assert.Equal(t, time.Minute, time.Since(start))

		// As with TCP, a deadline that has passed hides a waiting connection.
		enqueue(t, q, 1)
		_, err = q.pop(t.Context())
		assert.Equal(t, os.ErrDeadlineExceeded, err)
		require.NoError(t, q.setDeadline(time.Time{}))
		requirePop(t, q, 1)
	})
}

func TestClosingTheQueueReturnsItsConnections(t *testing.T) {
	q := newAcceptQueue[int](3)
	enqueue(t, q, 1, 2)
	require.True(t, q.reserve())
	waiting, err := q.close()
	require.NoError(t, err)
	assert.Equal(t, []int{1, 2}, waiting)

	assert.False(t, q.push(3))
	_, err = q.pop(t.Context())
	assert.Equal(t, net.ErrClosed, err)
	assert.Equal(t, net.ErrClosed, q.setDeadline(time.Now()))
	_, err = q.close()
	assert.Equal(t, net.ErrClosed, err)
}
