package softiwarp

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// closeWithOutput closes a queue pair whose peer has taken none of its output.
func closeWithOutput(t *testing.T) (isClosed func() bool, s *modelSocket) {
	q, s := openModel(t, verbs.Options{}, negotiated{}, nil)
	s.cut(time.Hour)
	require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpWrite, Segments: segs(large)}}))
	require.NoError(t, q.Close())
	return func() bool {
		q.tx.mu.Lock()
		defer q.tx.mu.Unlock()
		return q.tx.state == sendClosed
	}, s
}

func TestLingeringLastsWhileThePeerTakesData(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		isClosed, s := closeWithOutput(t)
		for range 10 {
			time.Sleep(qos.DefaultFailureTimeout * 3 / 4)
			s.mu.Lock()
			s.inFlight -= 1000
			s.mu.Unlock()
		}
		require.False(t, isClosed())
		require.Positive(t, verbs.Lingering.Len())
		time.Sleep(qos.DefaultFailureTimeout)
		require.True(t, isClosed())
	})
}

func TestLingeringIsBounded(t *testing.T) {
	require.Eventually(t, func() bool { return verbs.Lingering.Len() == 0 }, testTimeout, ms)
	for verbs.Lingering.Add() {
		defer verbs.Lingering.Done()
	}
	require.Equal(t, verbs.MaxLingering, verbs.Lingering.Len())
	synctest.Test(t, func(t *testing.T) {
		isClosed, _ := closeWithOutput(t)
		require.True(t, isClosed())
	})
}
