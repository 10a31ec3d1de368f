package listen

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// endpoints listens until the test ends.
func (r *rig) endpoints(t *testing.T) *EndpointListener {
	t.Helper()
	l, err := Endpoints(r.Config)
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

var smallQP = verbs.QPConfig{SendDepth: 1, RecvDepth: 1}

// request asks once for a connection, as a C program would. It returns when the request
// has arrived, and the channel gets the result.
func (r *rig) request(t *testing.T, data []byte) <-chan error {
	t.Helper()
	qp, err := providerOf(r.client).NewQP(t.Context(), r.path(t, 0), smallQP)
	require.NoError(t, err)
	t.Cleanup(func() { qp.Close() })
	result := make(chan error, 1)
	go func() {
		_, err := qp.Connect(t.Context(), verbs.Params{PrivateData: data})
		result <- err
	}()
	time.Sleep(10 * time.Millisecond)
	return result
}

func TestEndpointsBeyondTheBacklogWaitBrieflyAndAreToldBusy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.Backlog = 1
		l := r.endpoints(t)
		r.request(t, []byte("a"))
		start := time.Now()
		err := <-r.request(t, []byte("b"))
		assert.ErrorIs(t, verbs.ExplainBusy(err), verbs.ErrBusy)
		assert.InDelta(t, maxOverflowWait, time.Since(start), float64(20*time.Millisecond))
		require.Len(t, r.trace.failures(), 1)
		assert.ErrorIs(t, r.trace.failures()[0], verbs.ErrBusy)

		// Those that get a place in time are never refused, and keep their order.
		r.request(t, []byte("c"))
		r.request(t, []byte("d"))
		for _, want := range []byte("acd") {
			req, err := l.Next(t.Context())
			require.NoError(t, err)
			assert.Equal(t, want, req.Params().PrivateData[0])
			req.Fail(nil)
		}
		assert.Len(t, r.trace.failures(), 1)
	})
}

func TestProbesPassEndpointsThatWaitForNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.Backlog = 1
		r.endpoints(t)
		r.request(t, nil)
		r.request(t, nil)
		start := time.Now()
		c, err := r.probe(t)
		require.NoError(t, err)
		c.Close()
		assert.Less(t, time.Since(start), 50*time.Millisecond)
	})
}

func TestClosingAnswersEveryEndpointThatWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.Backlog = 1
		l := r.endpoints(t)
		queued, overflowing := r.request(t, nil), r.request(t, nil)
		start := time.Now()
		require.NoError(t, l.Close())
		assert.ErrorIs(t, <-queued, verbs.ErrRejected)
		assert.ErrorIs(t, <-overflowing, verbs.ErrRejected)
		assert.Less(t, time.Since(start), 10*time.Millisecond)
		_, err := l.Next(t.Context())
		assert.Equal(t, net.ErrClosed, err)
	})
}

func TestNextEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := newRig(t, 1).endpoints(t).Next(ctx)
		assert.Equal(t, context.DeadlineExceeded, err)
	})
}
