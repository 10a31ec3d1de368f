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

func TestAMissingAddressIsTheWholeCause(t *testing.T) {
	err := failures(verbs.ErrHostHasNone, verbs.ErrNoDevice, verbs.NoAddress("this host has no address %v", "10.9.0.77"))
	assert.EqualError(t, err, "this host has no address 10.9.0.77 [roce/simulated]")
	assert.ErrorIs(t, err[2].Err, verbs.ErrNoDevice)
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
	none := fmt.Errorf("%w: this host has none", verbs.ErrHostHasNone)
	refused := verbs.AtStage(verbs.StageConnect, errNoListener)
	silent := verbs.AtStage(verbs.StageAddress, fmt.Errorf("%w: no answer to ARP", verbs.ErrUnreachable))
	for want, errs := range map[string][]error{
		"no RDMA device: this host has none [ib/simulated, roce/simulated, iwarp/simulated]": {none, none, none},
		"no RDMA device: no library [roce/simulated]":                                        {none, noLibrary, none},
		"peer unreachable: no answer to ARP [roce/simulated: resolve address]":               {noLibrary, silent},
		"connection refused: nothing is listening [ib/simulated, roce/simulated: connect]": {
			refused, fmt.Errorf("%w: UDP port 4791 is closed", refused),
		},
		"peer unreachable (no answer to ARP) [ib/simulated, roce/simulated]": {
			verbs.AtStage(verbs.StageConnect, fmt.Errorf("%w (no answer to ARP)", verbs.ErrUnreachable)), silent,
		},
		"out of queue pairs [iwarp/simulated]; nothing is listening [roce/simulated: connect]; " +
			"peer unreachable [ib/simulated: resolve address]": {silent, refused, verbs.ErrNoQueuePairs},
	} {
		attempts := failures(errs...)
		for i := range attempts {
			attempts[i].Provider.(*fakeProvider).network = []string{"ib", "roce", "iwarp"}[i]
		}
		assert.EqualError(t, attempts, want)
	}
}

// A host name may have 16 addresses, and each is tried with five providers.
func TestAttemptsErrorStaysShort(t *testing.T) {
	var same, distinct dial.AttemptsError
	for i := range 80 {
		addr := netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 1, 0, byte(i)}), 1)
		same = append(same, dial.Attempt{Provider: newFake(nil), Addr: addr, Err: verbs.ErrUnreachable})
		distinct = append(distinct, dial.Attempt{Provider: newFake(nil), Addr: addr, Err: fmt.Errorf("fault %d", i)})
	}
	assert.Regexp(t, `^peer unreachable \[roce/simulated 10.1.0.0:1, .{1,90}and 76 more\]$`, same)
	assert.EqualError(t, distinct, "fault 0 [roce/simulated 10.1.0.0:1]; fault 1 [roce/simulated 10.1.0.1:1]; "+
		"fault 2 [roce/simulated 10.1.0.2:1]; and 77 more")
}

func TestOnlyTheCallersDeadlineIsATimeout(t *testing.T) {
	expired := verbs.AtStage(verbs.StageConnect, &dial.ContextError{Err: context.DeadlineExceeded})
	assert.True(t, failures(errNoListener, expired).Timeout())
	assert.False(t, failures(&dial.ContextError{Err: context.Canceled}).Timeout())
	assert.False(t, failures(verbs.ErrUnreachable, context.DeadlineExceeded).Timeout())
}
