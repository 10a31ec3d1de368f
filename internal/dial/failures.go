package dial

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// failureLifetime is short, and dials that skip a candidate do not extend it, so that a
// better provider that has recovered is soon preferred again.
const failureLifetime = time.Minute

// recentFailures holds the candidates that did not work while a later one did, with their
// errors. Trying them last spares later dials the same wait.
var recentFailures cache.Cache[candidateKey, error]

// outrunAttempts holds the candidateKey of each attempt that has outlived its dial.
var outrunAttempts sync.Map

type candidateKey struct {
	provider verbs.Provider
	source   netip.Addr
	remote   netip.AddrPort
}

func (d *dialer) key(c *candidate) candidateKey { return candidateKey{c.provider, d.Source, c.remote} }

// remembers reports whether the dial adds to recentFailures.
func (d *dialer) remembers() bool { return d.Paths == nil && !d.ForgetWinner }

// A recentFailureError is the reason why a candidate was put last, and so not tried.
type recentFailureError struct{ earlier error }

func (e recentFailureError) Error() string {
	return fmt.Sprintf("%v, since it failed in the last minute: %v", errNotTried, e.earlier)
}

func (recentFailureError) Unwrap() error { return errNotTried }

// recentFailure returns a recentFailureError if c has one, and otherwise nil.
func (d *dialer) recentFailure(c *candidate) error {
	err, ok := recentFailures.Get(d.key(c), failureLifetime)
	if !ok || c.path != nil {
		return nil
	}
	return recentFailureError{err}
}

// orderCandidates moves the recent failures to the end, and numbers the candidates.
func (d *dialer) orderCandidates() {
	var demoted []candidate
	ordered := d.candidates[:0]
	for i, c := range d.candidates {
		c.preference = i
		c.err = d.recentFailure(&c)
		c.demoted = c.err != nil
		if c.demoted {
			demoted = append(demoted, c)
		} else {
			c.err = errNotTried
			ordered = append(ordered, c)
		}
	}
	d.candidates = slices.Concat(ordered, demoted)
	for i := range d.candidates {
		d.candidates[i].index = i
	}
	d.candidates[len(d.candidates)-1].last = true
}

// attemptFailed records and reports that a ended with err.
func (d *dialer) attemptFailed(a *attempt, err error) {
	c := &d.candidates[a.index]
	c.err = err
	c.doesNotWork = a.failureIsEvidence(err)
	if _, skipped := errors.AsType[recentFailureError](err); skipped {
		c.demoted = true
	}
	if s := a.status(); isRefusal(err) && !s.sent.IsZero() {
		c.refusal = refusal{at: time.Now(), roundTrip: time.Since(s.sent)}
	}
	d.Tracer.AttemptFailed(c.attempt())
}

// failureIsEvidence reports whether later dials should put a last for having ended with
// err. A shortage, a busy listener and the caller's settings say nothing about them.
func (a *attempt) failureIsEvidence(err error) bool {
	s := a.status()
	switch {
	case verbs.DescriptorShortage(err) != nil, verbs.IsControlError(err):
		return false
	case s.contact == listenerBusy || s.phase == queued || s.phase == preparing:
		return false
	case a.isSoftware():
		return errors.Is(err, verbs.ErrUnreachable) || isRefusal(err)
	}
	// An adapter's refusal takes only a round trip, so it is worth asking every time.
	return errors.Is(err, verbs.ErrUnreachable) && s.contact == noContact
}

// setWinner records that winner connected, and remembers the candidates before it that
// did not work.
func (d *dialer) setWinner(winner *candidate, timeout *connectTimeout) {
	d.winner = winner
	d.deadline = timeout.deadline()
	if !d.remembers() {
		return
	}
	if winner.demoted {
		recentFailures.Delete(d.key(winner))
	}
	for i := range d.candidates[:winner.index] {
		if c := &d.candidates[i]; c.doesNotWork {
			d.rememberFailure(c, c.err)
		}
	}
}

func (d *dialer) rememberFailure(c *candidate, err error) {
	if d.recentFailure(c) == nil {
		recentFailures.Put(d.key(c), err)
	}
}

// beginOutrun lets a carry on to the end of its timeout after its dial has returned, and
// reports true. One attempt of a candidate is enough, so it cancels any further one.
func (d *dialer) beginOutrun(a *attempt) bool {
	cancel := a.cancel
	if a.status().phase != queued {
		if _, another := outrunAttempts.LoadOrStore(d.key(&a.candidate), nil); !another {
			timedOut := connectTimeoutError(a.timeout.length)
			timer := time.AfterFunc(time.Until(a.timeout.deadline()), func() { cancel(timedOut) })
			context.AfterFunc(a.ctx, func() { timer.Stop() })
			return true
		}
	}
	cancel(nil)
	return false
}

// endOutrun corrects what is remembered of an attempt that outlived its dial.
func (d *dialer) endOutrun(a *attempt, err error) {
	key := d.key(&a.candidate)
	defer outrunAttempts.Delete(key)
	switch {
	case err == nil || errors.Is(err, verbs.ErrBusy):
		recentFailures.Delete(key)
	case a.failureIsEvidence(err):
		d.rememberFailure(&a.candidate, err)
	}
}
