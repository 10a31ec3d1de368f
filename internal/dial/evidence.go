package dial

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file has the rules that say how long a running attempt is waited for.

// defaultFallbackDelay is RFC 8305's connection attempt delay.
const defaultFallbackDelay = 250 * time.Millisecond

// fallbackDelay returns how long an attempt runs before an equally good one starts
// beside it. The default leaves even the last candidate half of the failure timeout.
func (d *dialer) fallbackDelay() time.Duration {
	if d.FallbackDelay > 0 {
		return d.FallbackDelay
	}
	return min(defaultFallbackDelay, d.Options.Timeout()/2/time.Duration(len(d.candidates)))
}

// isSoftware is false for an adapter, and for a simulated one.
func (c *candidate) isSoftware() bool { return c.provider.Backend() == provider.Software }

// outranks reports whether using other in place of c would be falling back: from an
// adapter to software, or from there to software that takes an address for itself.
func (c *candidate) outranks(other *candidate) bool {
	if c.index > other.index || !other.isSoftware() {
		return false
	}
	return !c.isSoftware() || (other.provider.Traits().Exclusive && !c.provider.Traits().Exclusive)
}

// sharesListener reports whether c and other are two implementations of one network
// that lead to one port, and so to one listener.
func (c *candidate) sharesListener(other *candidate) bool {
	return c.remote == other.remote && c.provider.Network() == other.provider.Network()
}

// needsEvidence reports whether next must wait for evidence against c, and not just for
// the fallback delay. It need not if the caller set the delay, or wants both paths.
func (d *dialer) needsEvidence(c, next *candidate) bool {
	return d.FallbackDelay == 0 && !d.plan.Together && c.outranks(next)
}

// fallbackTime returns when next, which a outranks, may start beside a. callerDeadline
// is that of the caller's context, or never.
func (d *dialer) fallbackTime(a *attempt, next *candidate, callerDeadline time.Time) time.Time {
	s := a.status()
	callersTime := callerDeadline.Sub(s.admitted)
	after := func(share time.Duration) time.Time { return s.admitted.Add(max(share, defaultFallbackDelay)) }
	switch {
	case s.isFailing():
		return s.failing
	case s.contact == listenerBusy:
		return never
	case s.phase == queued:
		return a.queueStallTime()
	case a.isSoftware() && !s.sent.IsZero():
		// An open TCP port may be another program's, beside a listener on RoCE.
		return s.sent.Add(d.fallbackDelay())
	case s.contact != noContact && a.sharesListener(next):
		return never
	case s.contact != noContact:
		// The listener is slow, or the request was lost. Software is the last resort.
		return instant.Earlier(a.timeout.lastChance(), after(callersTime-callersTime/8))
	}
	// Nothing is known, so the two share the time that there is.
	return instant.Earlier(a.timeout.halfway(s.admitted), after(callersTime/2))
}

// queueStallTime returns when an attempt that waits for its turn stops holding back the
// next candidate, because the host answers none of the handshakes ahead of it.
func (a *attempt) queueStallTime() time.Time {
	if a.hostAnsweredWithin(a.timeout.length) {
		return never
	}
	return a.timeout.halfway(a.status().admitted)
}

// A refusal is a host's answer to an attempt that failed. It shows that the host is up,
// and how far away it is. The zero refusal means that there was none.
type refusal struct {
	at        time.Time
	roundTrip time.Duration
}

// refusalFor returns a refusal that c's host gave to another candidate. The offer of an
// upgrade shows as much.
func (d *dialer) refusalFor(c *candidate) refusal {
	if d.claim != nil {
		return d.claim.answered
	}
	for i := range d.candidates {
		other := &d.candidates[i]
		if other.remote.Addr() == c.remote.Addr() && !other.refusal.at.IsZero() {
			return other.refusal
		}
	}
	return refusal{}
}

// hopelessTime returns when a is given up because its host, which refused another
// attempt, ignores this one.
func (d *dialer) hopelessTime(a *attempt, r refusal) time.Time {
	s := a.status()
	isSilent := s.contact == noContact && (s.phase == resolving || s.phase == requested)
	if d.claim != nil && isSilent && !s.isFailing() {
		// The first connection waits only as long as software does before it falls back.
		return a.timeout.halfway(s.admitted)
	}
	if r.at.IsZero() || !s.isFailing() {
		return never
	}
	return instant.Later(r.at.Add(2*r.roundTrip), instant.Later(s.failing, s.sent.Add(d.FallbackDelay)))
}

// giveUp ends a for want of an answer.
func (a *attempt) giveUp() { a.cancel(connectTimeoutError(time.Since(a.status().admitted))) }
