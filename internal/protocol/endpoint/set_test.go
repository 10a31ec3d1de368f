package endpoint

import (
	"context"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// requireIdle checks, in virtual time, that s has nothing to report.
func requireIdle(t *testing.T, s *Set[int]) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Microsecond)
	defer cancel()
	_, err := s.Wait(ctx, make([]Event[int], 1))
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestSetPollsWithoutDelayAndLeavesIdleMembersAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Set[int]
		qps := []*fakeQP{newFakeQP(), newFakeQP(), newFakeQP()}
		for i, qp := range qps {
			require.NoError(t, s.Add(start(t, qp), i))
		}
		requireIdle(t, &s)
		require.Zero(t, s.queue.len())

		began, events := time.Now(), make([]Event[int], 3)
		for range 2 {
			qps[1].deliver("message")
			n, err := s.Wait(t.Context(), events)
			require.NoError(t, err)
			require.Equal(t, []Event[int]{{Endpoint: 1, Messages: 1}}, events[:n])
			require.Equal(t, 1, s.queue.len())
		}
		require.Zero(t, time.Since(began))
	})
}

func TestSetWakesAWaiterForEachEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Set[int]
		qp := newFakeQP()
		e := start(t, qp)
		qp.deliver("message")
		qp.fail(verbs.ErrDisconnected)
		others := []*Endpoint{start(t, newFakeQP()), start(t, newFakeQP())}
		for _, other := range others {
			require.NoError(t, other.Abort())
		}
		time.Sleep(time.Second)

		// Each goroutine takes one event, and does not come back.
		got := make(chan Event[int], 4)
		for range cap(got) {
			go func() {
				events := make([]Event[int], 1)
				_, _ = s.Wait(t.Context(), events)
				got <- events[0]
			}()
		}
		synctest.Wait()
		for i, member := range append(others, e) {
			require.NoError(t, s.Add(member, i))
		}
		synctest.Wait()
		require.Len(t, got, cap(got))
		require.Empty(t, s.handles)
	})
}

func TestSetKeepsNothingOfARemovedMember(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Set[int]
		e := start(t, newFakeQP())
		for range 10 {
			require.NoError(t, s.Add(e, 0))
			requireIdle(t, &s)
			m := e.member
			require.True(t, m.hasPoller)
			s.Remove(e)
			synctest.Wait()
			require.False(t, m.hasPoller)
		}
		require.NoError(t, s.Add(e, 0))
		s.Remove(e)
		require.Zero(t, s.queue.len())
		require.Empty(t, s.handles)
	})
}

func TestSetAllocatesNothing(t *testing.T) {
	var s Set[int]
	qp := newFakeQP()
	e := start(t, qp)
	require.NoError(t, s.Add(e, 0))
	deliver := make(chan struct{})
	defer close(deliver)
	go func() {
		for range deliver {
			runtime.Gosched()
			qp.completions <- verbs.Completion{Op: verbs.OpRecv}
		}
	}()
	ctx, events, receive := t.Context(), make([]Event[int], 1), &Work{Op: OpReceive}
	qp.receives = make([][]byte, 0, 1024) // the fake appends each receive that is posted again
	require.Zero(t, testing.AllocsPerRun(1000, func() {
		deliver <- struct{}{}
		n, err := s.Wait(ctx, events)
		if n != 1 || e.Do(ctx, receive, nil).Err != nil {
			t.Fatal(err, e.Err())
		}
	}))
}
