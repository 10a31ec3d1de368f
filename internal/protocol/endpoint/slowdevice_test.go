package endpoint

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// unregistered is work whose memory a device has to register.
func unregistered() Work { return Work{Op: OpWrite, Buf: make([]byte, 10_000)} }

func onSlowDevice(t *testing.T, test func(*testing.T, *Endpoint, *fakeQP)) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP().autoComplete(verbs.OpWrite, verbs.OpFlush)
		qp.caps.Unregistered = false
		t.Cleanup(func() { require.Zero(t, qp.domain.regions.Load(), "regions left registered") })
		test(t, start(t, qp), qp)
	})
}

// begin starts call, and returns once it is blocked.
func begin(t *testing.T, call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	synctest.Wait()
	require.Empty(t, result, "the call did not wait")
	return result
}

func requireResponsive(t *testing.T, e *Endpoint) {
	began := time.Now()
	require.ErrorIs(t, do(t, e, Work{Op: OpReceive}).Err, context.DeadlineExceeded)
	require.Zero(t, e.Stats().Receives)
	require.Equal(t, time.Second, time.Since(began))
}

func TestWorksWhileARegistrationIsBlocked(t *testing.T) {
	calls := map[string]func(*Endpoint) error{
		"Do":     func(e *Endpoint) error { return e.Do(context.Background(), new(unregistered()), nil).Err },
		"Bounce": func(e *Endpoint) error { return e.Post([]Work{{Op: OpSend, Buf: make([]byte, 100)}}) },
		"Post":   func(e *Endpoint) error { return e.Post([]Work{{Op: OpSend}, unregistered()}) },
		"Alloc": func(e *Endpoint) error {
			_, err := e.Memory().Alloc(1)
			return err
		},
		"Expose": func(e *Endpoint) error {
			_, err := e.Memory().Expose(make([]byte, 1), verbs.RemoteWrite)
			return err
		},
	}
	for name, call := range calls {
		for ending, end := range map[string]func(*Endpoint) error{"Close": (*Endpoint).Close, "Abort": (*Endpoint).Abort} {
			t.Run(name+"/"+ending, func(t *testing.T) {
				onSlowDevice(t, func(t *testing.T, e *Endpoint, qp *fakeQP) {
					open := qp.domain.registering.shut()
					defer open()
					result := begin(t, func() error { return call(e) })
					requireResponsive(t, e)
					require.NoError(t, e.Post([]Work{{Op: OpFlush}}))
					require.NoError(t, collect(t, e, 1)[0].Err)
					require.NoError(t, end(e))
					open()
					require.ErrorIs(t, <-result, net.ErrClosed)
					require.Equal(t, []verbs.Op{verbs.OpFlush}, qp.postedOps())
				})
			})
		}
	}
}

func TestAContextThatEndsDuringARegistrationSparesTheEndpoint(t *testing.T) {
	onSlowDevice(t, func(t *testing.T, e *Endpoint, qp *fakeQP) {
		time.AfterFunc(2*time.Second, qp.domain.registering.shut())
		require.ErrorIs(t, do(t, e, unregistered()).Err, context.DeadlineExceeded)
		require.Empty(t, qp.postedOps())
		require.NoError(t, e.Err())
	})
}

func TestWorksWhileADeregistrationIsBlocked(t *testing.T) {
	onSlowDevice(t, func(t *testing.T, e *Endpoint, qp *fakeQP) {
		open := qp.domain.deregistering.shut()
		defer open()
		done := begin(t, func() error { return e.Do(t.Context(), new(unregistered()), nil).Err })
		require.NoError(t, e.Post([]Work{unregistered()}))
		reported := begin(t, func() error {
			_, err := e.Wait(t.Context(), make([]Completion, 1))
			return err
		})
		requireResponsive(t, e)
		open()
		require.NoError(t, <-done)
		require.NoError(t, <-reported)
	})
}

func TestWorkOwnsItsMemoryUntilASlowQueuePairHasClosed(t *testing.T) {
	onSlowDevice(t, func(t *testing.T, e *Endpoint, qp *fakeQP) {
		require.NoError(t, e.Post([]Work{{Op: OpSend, Buf: make([]byte, 100)}}))
		open := qp.closing.shut()
		defer open()
		first := begin(t, e.Abort)
		second := begin(t, e.Abort)
		require.Zero(t, e.Stats().Sends)
		n, err := e.Poll(make([]Completion, 1))
		require.NoError(t, err, "the end was reported ahead of a completion")
		require.Zero(t, n)
		open()
		require.ErrorIs(t, collect(t, e, 1)[0].Err, net.ErrClosed)
		require.NoError(t, <-first)
		require.NoError(t, <-second)
	})
}
