package softib

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// timers are a user's options in the form that the engines take.
type timers struct {
	rc.Timers
	inForce   qos.Timers
	keepalive time.Duration
	// handshake bounds one handshake, and detection the time to notice a dead
	// peer, unless it is zero.
	handshake, detection time.Duration
	unapplied            []string
}

// newTimers derives the timers that o leaves open. Those that it sets hold as
// they are, except that none may outlast a FailureTimeout that is set too.
func newTimers(o verbs.Options) (timers, error) {
	if err := o.Timers.Validate(); err != nil {
		return timers{}, err
	}
	if o.FailureTimeout < 0 {
		return timers{}, fmt.Errorf("FailureTimeout %v is negative", o.FailureTimeout)
	}
	set, bound, bounded := o.Timers, o.Timeout(), o.FailureTimeout != 0
	all := set.Derive(bound)
	t := timers{handshake: bound, Timers: rc.Timers{
		AckTimeout: all.QP.AckTimeout, FixedTimeout: set.QP.AckTimeout != 0 || set.QP.Retries != 0,
		RNRCode: qos.RNRCode(all.QP.RNRDelay), RNRRetries: max(all.QP.RNRRetries, 0),
	}}
	overruled := func(name string, asked, got time.Duration) {
		t.unapplied = append(t.unapplied, fmt.Sprintf("%s: %v was cut to %v to fit FailureTimeout", name, asked, got))
	}

	if set.CM.ResponseTimeout != 0 || set.CM.Retries != 0 {
		switch asked := all.CM.GiveUp(); {
		case !bounded:
			t.handshake = max(bound, asked)
		case asked > bound && set.CM.ResponseTimeout != 0 && set.CM.Retries != 0:
			overruled("Timers.CM.Retries", asked, bound)
		}
	}
	if bounded && all.Keepalive > bound/2 {
		overruled("Timers.Keepalive", all.Keepalive, bound/2)
		all.Keepalive = bound / 2
	}

	// The margin is for answers in flight, and for timers that ring late.
	patience := set.Patience(bound)
	t.ProgressTimeout = patience - patience/16
	if asked := all.QP.GiveUp(); t.FixedTimeout {
		if bounded && asked > patience {
			overruled("Timers.QP.AckTimeout × (Timers.QP.Retries + 1)", asked, patience)
		} else {
			t.ProgressTimeout, patience = asked, asked
		}
	}
	if t.inForce, t.keepalive = all, all.Keepalive; t.keepalive > 0 {
		t.detection = t.keepalive + patience
	}
	return t, nil
}
