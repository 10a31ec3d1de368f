package dial_test

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// onlyFailure returns the error of the only attempt in err.
func onlyFailure(t *testing.T, err error) error {
	t.Helper()
	attempts, ok := errors.AsType[dial.AttemptsError](err)
	require.True(t, ok, err)
	require.Len(t, attempts, 1)
	return attempts[0].Err
}

func TestErrorsOfRouting(t *testing.T) {
	d := newFakeDial(connects)
	d.fakes[0].routeErr = verbs.ErrUnreachable
	want := &verbs.StageError{Stage: verbs.StageAddress, Err: verbs.ErrUnreachable}
	assert.Equal(t, want, onlyFailure(t, d.race(t.Context()).err))

	d.fakes[0].routeErr = verbs.ErrNoDevice
	assert.Equal(t, verbs.ErrNoDevice, onlyFailure(t, d.race(t.Context()).err), "a missing device has no stage")
	assert.Empty(t, d.fakes[0].tried())
}

func TestTimeoutAfterARetryReportsTheTransientError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(func(ctx context.Context, n int) error {
			if n <= 2 {
				return fmt.Errorf("try %d: %w", n, errLostQuery)
			}
			return hangs(ctx, n)
		})
		assert.EqualError(t, onlyFailure(t, d.race(t.Context()).err), "try 2: peer unreachable: the query was lost")
	})
}

func TestCancellingKeepsTheStage(t *testing.T) {
	for name, b := range map[string]behaviour{
		"during a try":  hangs,
		"during a wait": fails(verbs.AtStage(verbs.StageRoute, errLostQuery)),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithCancelCause(t.Context())
				time.AfterFunc(ms, func() { cancel(errors.New("the caller's own reason")) })
				r := newFakeDial(b).race(ctx)
				want := &verbs.StageError{Stage: verbs.StageRoute, Err: &dial.ContextError{Err: context.Canceled}}
				assert.Equal(t, want, onlyFailure(t, r.err))
				assert.Equal(t, ms, r.took)
			})
		})
	}
}

func TestAnAnswerAfterTheTimeoutIsReportedAsItIs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(after(time.Minute, fails(errRejected)))
		assert.Equal(t, errRejected, onlyFailure(t, d.race(t.Context()).err))
	})
}

func TestTheDetailOfAWaitOutlivesItsTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(func(ctx context.Context, _ int) error {
			<-ctx.Done()
			return &verbs.WaitError{Err: context.Cause(ctx), Detail: "iwpmd is waiting"}
		})
		err := d.race(t.Context()).err
		assert.ErrorIs(t, err, verbs.ErrUnreachable)
		assert.ErrorContains(t, err, "no answer within 10s (see FailureTimeout): iwpmd is waiting")
	})
}

// A back end may have wrapped the errno in any kind of error.
func TestAShortageOfDescriptorsIsNoEvidence(t *testing.T) {
	for _, kind := range []error{verbs.ErrUnreachable, verbs.ErrNoDevice} {
		withHost(t, "roce", ms, func(t *testing.T, h *host) {
			h.adapter.listener = fails(fmt.Errorf("%w: %w", kind, syscall.EMFILE))
			h.softIWARP.listener = fails(errNoListener)
			h.softRoCE.listener = fails(errNoListener)
			err := h.dial(t.Context(), racing).err
			assert.ErrorIs(t, err, syscall.EMFILE)
			assert.ErrorContains(t, err, "too many open files; raise ulimit -n")

			h.softIWARP.listener = connects
			requireWinner(t, h.softIWARP, h.dial(t.Context(), racing))
			h.adapter.listener = connects
			requireWinner(t, h.adapter, h.dial(t.Context(), racing))
		})
	}
}
