package softib

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
	"github.com/rdmaconn/rdmaconn/qos"
)

// timers are a user's options in the form that packages rc and cm take.
type timers struct {
	rc        rc.Timers
	effective qos.Timers    // the user's timers, with the unset ones derived
	keepalive time.Duration // the interval, or not positive if keepalives are off
	handshake time.Duration // bounds one handshake
	detection time.Duration // bounds the time to notice a dead peer, unless it is zero
	unapplied []string      // describes each setting that had to be shortened
}

// newTimers derives the timers that o does not set. Those that it sets are used as they
// are, except that none may outlast a FailureTimeout that is also set.
func newTimers(o verbs.Options) (timers, error) {
	if err := o.Timers.Validate(); err != nil {
		return timers{}, err
	}
	if o.FailureTimeout < 0 {
		return timers{}, fmt.Errorf("FailureTimeout %v is negative", o.FailureTimeout)
	}
	explicit := o.Timers
	timeout := o.Timeout()
	timeoutIsSet := o.FailureTimeout != 0
	derived := explicit.Derive(timeout)
	t := timers{
		handshake: timeout,
		rc: rc.Timers{
			AckTimeout:   derived.QP.AckTimeout,
			FixedTimeout: explicit.QP.AckTimeout != 0 || explicit.QP.Retries != 0,
			RNRCode:      qos.RNRCode(derived.QP.RNRDelay),
			RNRRetries:   max(derived.QP.RNRRetries, 0),
		},
	}
	noteShortened := func(name string, asked, got time.Duration) {
		t.unapplied = append(t.unapplied, fmt.Sprintf("%s: %v was cut to %v to fit FailureTimeout", name, asked, got))
	}

	if explicit.CM.ResponseTimeout != 0 || explicit.CM.Retries != 0 {
		asked := derived.CM.GiveUp()
		switch {
		case !timeoutIsSet:
			t.handshake = max(timeout, asked)
		case asked > timeout && explicit.CM.ResponseTimeout != 0 && explicit.CM.Retries != 0:
			noteShortened("Timers.CM.Retries", asked, timeout)
		}
	}
	if timeoutIsSet && derived.Keepalive > timeout/2 {
		noteShortened("Timers.Keepalive", explicit.Keepalive, timeout/2)
		derived.Keepalive = timeout / 2
	}

	// The margin of 1/16 allows for ACKs in flight, and for timers that fire late.
	maxSilence := explicit.Patience(timeout)
	t.rc.ProgressTimeout = maxSilence - maxSilence/16
	if !t.rc.FixedTimeout {
		t.rc.StallTimeout = liveness.StallLimit(timeout)
	} else {
		asked := derived.QP.GiveUp()
		if timeoutIsSet && asked > maxSilence {
			noteShortened("Timers.QP.AckTimeout × (Timers.QP.Retries + 1)", asked, maxSilence)
		} else {
			t.rc.ProgressTimeout = asked
			maxSilence = asked
		}
	}
	t.effective = derived
	t.keepalive = derived.Keepalive
	if t.keepalive > 0 {
		t.detection = t.keepalive + maxSilence
	}
	return t, nil
}
