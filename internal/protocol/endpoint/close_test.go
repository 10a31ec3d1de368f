package endpoint

import (
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// newIWARP returns a queue pair whose sends finish before they have arrived.
func newIWARP() *fakeQP {
	qp := newFakeQP()
	qp.caps.Quirks.EarlyCompletion = true
	return qp
}

func TestCloseWaitsForTheAck(t *testing.T) {
	for name, test := range map[string]struct {
		// afterASecond is what the peer does about the flush.
		afterASecond func(*fakeQP)
		wantErr      error
		wantTime     time.Duration
	}{
		"acknowledged": {func(qp *fakeQP) { qp.complete(2) }, nil, time.Second},
		"disconnected": {func(qp *fakeQP) { qp.fail(verbs.ErrDisconnected) }, nil, time.Second},
		"failed":       {func(qp *fakeQP) { qp.fail(verbs.ErrAccess) }, verbs.ErrAccess, time.Second},
		"silent":       {func(*fakeQP) {}, verbs.ErrPeerLost, failureTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				qp := newIWARP().autoComplete(verbs.OpSend)
				e := start(t, qp)
				require.NoError(t, do(t, e, Work{Op: OpSend}).Err)
				began := time.Now()
				time.AfterFunc(time.Second, func() { test.afterASecond(qp) })
				require.ErrorIs(t, e.Close(), test.wantErr)
				require.Equal(t, test.wantTime, time.Since(began))
				require.Equal(t, []verbs.Op{verbs.OpSend, verbs.OpFlush}, qp.postedOps())
			})
		})
	}
}

func TestCloseNeedsNoFlushAfterARead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newIWARP().autoComplete(verbs.OpSend, verbs.OpRead)
		e := start(t, qp)
		require.NoError(t, do(t, e, Work{Op: OpSend}).Err)
		require.NoError(t, do(t, e, Work{Op: OpRead}).Err)
		require.NoError(t, e.Close())
		require.NotContains(t, qp.postedOps(), verbs.OpFlush)
	})
}

func TestCloseOfAnIdleEndpointDoesNotWait(t *testing.T) {
	iwarp := verbs.Quirks{EarlyCompletion: true}
	for name, test := range map[string]struct {
		quirks   verbs.Quirks
		delivery verbs.Delivery
		wantErr  error
		wantTime time.Duration
	}{
		"an adapter":         {verbs.Quirks{LateAck: true}, verbs.Delivery{}, nil, 0},
		"TCP has an ack":     {iwarp, verbs.Delivery{RoundTrip: 1}, nil, 0},
		"TCP has none":       {iwarp, verbs.Delivery{RoundTrip: 1, Pending: true}, verbs.ErrPeerLost, failureTimeout},
		"TCP is not in view": {iwarp, verbs.Delivery{}, verbs.ErrPeerLost, failureTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				qp := newFakeQP().autoComplete(verbs.OpSend)
				qp.caps.Quirks, qp.delivery = test.quirks, test.delivery
				e := start(t, qp)
				qp.deliver("data")
				require.NoError(t, do(t, e, Work{Op: OpSend}).Err)
				time.Sleep(time.Minute)
				began := time.Now()
				require.ErrorIs(t, e.Close(), test.wantErr)
				require.Equal(t, test.wantTime, time.Since(began))
			})
		})
	}
}

func TestCloseThatInterruptsACallGoesOnInTheBackground(t *testing.T) {
	for _, direct := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			qp := newIWARP().autoComplete(verbs.OpSend)
			e := newEndpoint(t, qp, Config{DirectReceives: direct})
			e.Start(Connection{FailureTimeout: failureTimeout})
			require.NoError(t, do(t, e, Work{Op: OpSend, Buf: make([]byte, 200)}).Err)
			require.NoError(t, e.Post([]Work{{Op: OpReceive, Buf: make([]byte, 8)}}))
			go func() { _, _ = e.Wait(t.Context(), make([]Completion, 1)) }()
			time.Sleep(300 * time.Millisecond)

			began := time.Now()
			err := e.Close()
			require.Less(t, time.Since(began), 10*time.Millisecond)
			if direct {
				// The queue pair has the caller's memory, so it has to be closed.
				require.ErrorContains(t, err, "may not have arrived")
				require.Error(t, qp.failure())
				return
			}
			require.ErrorIs(t, err, closing.ErrUnproven)
			require.NoError(t, qp.failure())
			qp.complete(2)
			require.NoError(t, closing.Wait(t.Context()))
			require.Less(t, time.Since(began), time.Second)
			require.Error(t, qp.failure())
		})
	}
}

func TestCloseGivesALateAckTimeToLeave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		qp.caps.Quirks.LateAck = true
		e := start(t, qp)
		qp.deliver("data")
		requireReceives(t, e, "data")
		began := time.Now()
		require.NoError(t, e.Close())
		require.Equal(t, progress.CloseGrace, time.Since(began))
	})
}

func TestCloseKeepsTheFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		e := start(t, qp)
		qp.fail(verbs.ErrPeerLost)
		require.ErrorIs(t, do(t, e, Work{Op: OpReceive}).Err, verbs.ErrPeerLost)

		require.NoError(t, e.Close())
		require.ErrorIs(t, e.Close(), net.ErrClosed)
		require.NoError(t, e.Abort())
		require.ErrorIs(t, e.Err(), net.ErrClosed)
		require.ErrorIs(t, e.Err(), verbs.ErrPeerLost)
	})
}

// Slow posts put the endpoint's mutex in its fair mode, so that Poll gets the
// lock whenever Close releases it.
func TestPollReportsAbandonedWorkBeforeTheClose(t *testing.T) {
	for range 10 {
		qp := newFakeQP()
		qp.caps.SendDepth = 128
		qp.caps.Quirks.SlowRevoke = true
		qp.onSend = func(verbs.SendWR) error {
			time.Sleep(2 * time.Millisecond)
			return nil
		}
		e := start(t, qp)
		require.NoError(t, e.Post([]Work{{Op: OpWrite}}))
		var others sync.WaitGroup
		others.Go(func() {
			var err error
			for err == nil {
				err = e.Post([]Work{{Op: OpFlush}})
			}
		})
		others.Go(func() {
			time.Sleep(10 * time.Millisecond)
			assert.NoError(t, e.Close())
		})
		done := make([]Completion, 1)
		n, err := e.Poll(done)
		for n == 0 && err == nil {
			n, err = e.Poll(done)
		}
		others.Wait()
		require.NoError(t, err)
		require.ErrorIs(t, done[0].Err, net.ErrClosed)
	}
}
