package endpoint

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestRevokeFlushesOnlyIfRevokingIsSlow(t *testing.T) {
	for slow, want := range map[bool][]verbs.Op{false: nil, true: {verbs.OpFlush}} {
		qp := newFakeQP().autoComplete(verbs.OpFlush)
		qp.caps.Quirks.SlowRevoke = slow
		exposure, err := start(t, qp).Memory().Expose(make([]byte, 64), verbs.RemoteRead)
		require.NoError(t, err)
		require.NoError(t, exposure.Close())
		require.Equal(t, want, qp.postedOps())
	}
}

func TestRevokeWaitsForAnEndpointThatIsClosing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newIWARP().autoComplete(verbs.OpSend)
		qp.caps.Quirks.SlowRevoke = true
		e := start(t, qp)
		shared, err := e.Memory().Share()
		require.NoError(t, err)
		defer shared.Close()
		exposure, err := shared.Expose(make([]byte, 64), verbs.RemoteRead)
		require.NoError(t, err)
		require.NoError(t, do(t, e, Work{Op: OpSend}).Err)

		began := time.Now()
		var closing sync.WaitGroup
		defer closing.Wait()
		closing.Go(func() { assert.ErrorIs(t, e.Close(), verbs.ErrPeerLost) })
		synctest.Wait()
		require.NoError(t, exposure.Close())
		require.Equal(t, failureTimeout, time.Since(began), "the queue pair answers Reads until then")
	})
}

func TestAContextEndsTheWaitOfRevoke(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		qp.caps.Quirks.SlowRevoke = true
		e := start(t, qp)
		exposure, err := e.Memory().Expose(make([]byte, 64), verbs.RemoteRead)
		require.NoError(t, err)

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, exposure.Revoke(ctx), context.DeadlineExceeded)
		require.NoError(t, e.Err())
		_, err = qp.domain.Lease(exposure.Key, exposure.Addr, 1, verbs.RemoteRead)
		require.ErrorIs(t, err, softmem.ErrKey)
		require.True(t, e.Memory().Domain().HasExposures(), "Close still has to wait for it")

		qp.autoComplete(verbs.OpFlush)
		require.NoError(t, exposure.Revoke(t.Context()))
		require.False(t, e.Memory().Domain().HasExposures())
	})
}

func TestSharingRefusesInvalidationBeforeASecondEndpointJoins(t *testing.T) {
	qp := newFakeQP()
	shared, err := start(t, qp).Memory().Share()
	require.NoError(t, err)
	defer shared.Close()
	exposure, err := shared.Expose(make([]byte, 64), verbs.RemoteRead)
	require.NoError(t, err)
	require.ErrorIs(t, qp.domain.Invalidate(exposure.Key), softmem.ErrShared)
}
