package progress

import (
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A queue is a queue pair whose completions the test sends, and their handler.
type queue struct {
	verbs.QP
	t           *testing.T
	realTime    bool
	arrivals    chan uint64
	interrupted chan struct{}
	polling     sync.Mutex

	driver  Driver
	handled []uint64
	errs    []error
}

var errEnded = errors.New("ended")

func withQueue(t *testing.T, test func(*testing.T, *queue)) {
	synctest.Test(t, func(t *testing.T) { test(t, newQueue(t, false)) })
}

func newQueue(t *testing.T, realTime bool) *queue {
	q := &queue{t: t, realTime: realTime, arrivals: make(chan uint64, 8), interrupted: make(chan struct{}, 1)}
	q.driver.Init(q, q)
	q.locked(q.driver.Start)
	t.Cleanup(func() { q.locked(q.driver.Stop) })
	return q
}

func (q *queue) locked(f func()) {
	q.driver.Lock()
	defer q.driver.Unlock()
	f()
}

func (q *queue) Wait(cs []verbs.Completion) (int, error) {
	if assert.True(q.t, q.polling.TryLock(), "two goroutines poll at once") {
		defer q.polling.Unlock()
	}
	select {
	case id, ok := <-q.arrivals:
		if !ok {
			return 0, errEnded
		}
		cs[0].ID = id
		return 1, nil
	case <-q.interrupted:
		return 0, nil
	}
}

func (q *queue) Caps() verbs.Caps { return verbs.Caps{Features: verbs.Features{RealTime: q.realTime}} }

func (q *queue) Interrupt() {
	select {
	case q.interrupted <- struct{}{}:
	default:
	}
}

func (q *queue) Complete(cs []verbs.Completion) { q.handled = append(q.handled, cs[0].ID) }
func (q *queue) Fail(err error)                 { q.errs = append(q.errs, err) }

// await returns a channel that closes when a goroutine has waited for done.
func (q *queue) await(done func() bool) <-chan struct{} {
	woke := make(chan struct{})
	go q.locked(func() {
		defer close(woke)
		for !done() {
			q.driver.Wait()
		}
	})
	synctest.Wait()
	return woke
}

func TestBackgroundPollsWhenNobodyWaits(t *testing.T) {
	withQueue(t, func(t *testing.T, q *queue) {
		for id := range uint64(3) {
			// A waiter takes over from the background, and leaves.
			woke := q.await(func() bool { return len(q.handled) > int(2*id) })
			q.locked(func() { require.False(t, q.driver.background) })
			q.arrivals <- 2 * id
			<-woke

			q.arrivals <- 2*id + 1
			time.Sleep(2*checkInterval + 1)
			q.locked(func() { require.Len(t, q.handled, int(2*id+2)) })
		}
	})
}

// The pulse stops when no driver needs it, and has to start again.
func TestBackgroundPollsInRealTime(t *testing.T) {
	queues := []*queue{newQueue(t, true), newQueue(t, true)}
	for round := range 10 {
		for _, q := range queues {
			q.arrivals <- 0
			q.locked(func() {
				for len(q.handled) <= 2*round {
					q.driver.Wait()
				}
				q.driver.StopBackgroundPolling()
			})
			q.arrivals <- 0
			require.Eventually(t, func() (done bool) {
				q.locked(func() { done = len(q.handled) == 2*round+2 })
				return done
			}, time.Minute, checkInterval)
		}
		time.Sleep(time.Duration(round) * checkInterval)
	}
}

func TestWaiterWakesForWhatAnotherPolled(t *testing.T) {
	withQueue(t, func(t *testing.T, q *queue) {
		start := time.Now()
		poller := q.await(func() bool { return len(q.handled) >= 2 })
		first := q.await(func() bool { return len(q.handled) >= 1 })
		last := q.await(func() bool { return len(q.handled) >= 3 })
		for id, woke := range []<-chan struct{}{first, poller, last} {
			q.arrivals <- uint64(id)
			<-woke
		}
		require.Zero(t, time.Since(start), "a completion waited for the background")
	})
}

func TestFailureComesOnceAndLast(t *testing.T) {
	withQueue(t, func(t *testing.T, q *queue) {
		failed := func() bool { return len(q.errs) > 0 }
		first, second := q.await(failed), q.await(failed)
		q.arrivals <- 7
		close(q.arrivals)
		<-first
		<-second
		time.Sleep(time.Second)
		q.locked(func() {
			require.Equal(t, []uint64{7}, q.handled)
			require.Equal(t, []error{errEnded}, q.errs)
		})
	})
}

func TestDeadline(t *testing.T) {
	withQueue(t, func(t *testing.T, q *queue) {
		var d Deadline
		start := time.Now()
		set := func(after time.Duration) { q.locked(func() { d.Set(&q.driver, start.Add(after)) }) }

		woke := q.await(d.Expired)
		set(time.Second)
		set(time.Hour)
		set(time.Minute)
		<-woke
		require.Equal(t, time.Minute, time.Since(start))

		set(2 * time.Minute)
		q.locked(func() { d.Set(&q.driver, time.Time{}) })
		woke = q.await(d.Expired)
		time.Sleep(2 * time.Hour)
		q.locked(func() { require.False(t, d.Expired()) })
		set(0)
		<-woke
	})
}

// A sleepyQueue has a completion for which its Wait has yet to be woken.
type sleepyQueue struct {
	*queue
	ready []uint64
}

func (q *sleepyQueue) Poll(cs []verbs.Completion) (int, error) {
	if len(q.ready) == 0 {
		return 0, nil
	}
	cs[0].ID, q.ready = q.ready[0], q.ready[1:]
	return 1, nil
}

func TestCatchUpDoesNotRelyOnTheBackground(t *testing.T) {
	withQueue(t, func(t *testing.T, q *queue) {
		sleepy := &sleepyQueue{queue: q, ready: []uint64{1, 2}}
		q.locked(func() { q.driver.qp = sleepy })
		time.Sleep(time.Second)
		start := time.Now()
		q.locked(q.driver.Poll)
		require.Empty(t, q.handled, "Poll leaves them to the background")
		q.locked(q.driver.CatchUp)
		require.Equal(t, []uint64{1, 2}, q.handled)
		require.Zero(t, time.Since(start))

		q.arrivals <- 3
		time.Sleep(time.Second)
		q.locked(func() { assert.Equal(t, []uint64{1, 2, 3}, q.handled, "the background has resumed") })
	})
}
