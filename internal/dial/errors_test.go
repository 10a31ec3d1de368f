package dial_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// failures returns one attempt to peer for each error.
func failures(errs ...error) dial.AttemptsError {
	var attempts dial.AttemptsError
	for _, err := range errs {
		attempts = append(attempts, dial.Attempt{Provider: newFake(nil), Addr: peer, Err: err})
	}
	return attempts
}

func TestAttemptString(t *testing.T) {
	attempts := failures(nil, errors.New("broken"))
	assert.Equal(t, "roce/simulated 10.1.0.2:7471", attempts[0].String())
	assert.Equal(t, "roce/simulated 10.1.0.2:7471: broken", attempts[1].String())
}

func TestAttemptsErrorUnwrapsToTheMostInformative(t *testing.T) {
	leastFirst := []error{
		verbs.ErrNoDevice,
		verbs.ErrUnreachable,
		errNoListener,
		verbs.ErrNoQueuePairs,
		errRejected,
		&dial.ContextError{Err: context.Canceled},
	}
	for i, want := range leastFirst {
		errs := slices.Clone(leastFirst[:i+1])
		assert.Equal(t, []error{want}, failures(errs...).Unwrap())
		slices.Reverse(errs)
		assert.Equal(t, []error{want}, failures(errs...).Unwrap())
	}
	equal := []error{verbs.ErrNoQueuePairs, verbs.ErrProtocol}
	assert.Equal(t, equal, failures(equal...).Unwrap())
}

func TestAttemptsErrorText(t *testing.T) {
	noLibrary := fmt.Errorf("%w: no library", verbs.ErrNoDevice)
	assert.EqualError(t, failures(verbs.ErrNoDevice, noLibrary),
		"roce/simulated: no RDMA device; roce/simulated: no RDMA device: no library")

	attempts := failures(noLibrary, verbs.ErrUnreachable, verbs.ErrNoQueuePairs)
	assert.EqualError(t, attempts, "roce/simulated: out of queue pairs; roce/simulated: peer unreachable")

	attempts[1].Addr = netip.MustParseAddrPort("10.2.0.2:7471")
	assert.EqualError(t, attempts,
		"roce/simulated 10.1.0.2:7471: out of queue pairs; roce/simulated 10.2.0.2:7471: peer unreachable")
}

func TestOnlyTheCallersDeadlineIsATimeout(t *testing.T) {
	expired := verbs.AtStage(verbs.StageConnect, &dial.ContextError{Err: context.DeadlineExceeded})
	assert.True(t, failures(errNoListener, expired).Timeout())
	assert.False(t, failures(&dial.ContextError{Err: context.Canceled}).Timeout())
	assert.False(t, failures(verbs.ErrUnreachable, context.DeadlineExceeded).Timeout())
}
