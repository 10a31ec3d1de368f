package eventqueue

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

func TestOverflow(t *testing.T) {
	for overflow, want := range map[Overflow][]int{DropNewest: {0, 1, 2}, DropOldest: {0, 3, 4}} {
		synctest.Test(t, func(t *testing.T) {
			var got []int
			release := make(chan struct{})
			q := New(func(e int) {
				<-release
				got = append(got, e)
			}, 2, overflow)
			// The callback takes the first event, and the next two fill the queue.
			for e := range 5 {
				require.Equal(t, e > 2, q.Push(e))
				synctest.Wait()
			}
			close(release)
			synctest.Wait()
			require.Equal(t, want, got)
		})
	}
}

func TestCallbackMayPushAndDeliveryRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var got []int
		var q *Queue[int]
		q = New(func(e int) {
			got = append(got, e)
			if e == 1 {
				q.Push(2)
			}
		}, 4, DropNewest)
		q.Push(1)
		synctest.Wait()
		q.Push(3)
		synctest.Wait()
		require.Equal(t, []int{1, 2, 3}, got)
	})
}
