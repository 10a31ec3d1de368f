package softib

import (
	"context"
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file finds out why a peer has been silent.
//
// As in TCP, a packet that the host or a router refuses counts as lost, since routes and
// addresses come back. But if the wait then runs out, the refusal is the cause to report.

// A diagnosedError is a silence whose cause is known. It matches both, and says only the cause.
type diagnosedError struct{ silence, cause error }

func (e *diagnosedError) Error() string   { return e.cause.Error() }
func (e *diagnosedError) Unwrap() []error { return []error{e.silence, e.cause} }

// causeOfSilence returns why a route has been silent for the given time, or nil if the link
// does not know. It may be called with or without p.mu.
func (p *port) causeOfSilence(route Route, waited time.Duration) error {
	if link, ok := p.link.(DiagnosingPort); ok {
		return link.Diagnose(route, waited)
	}
	return nil
}

// withCause returns silence, with its cause if that is not nil.
func withCause(silence, cause error) error {
	if cause == nil {
		return silence
	}
	return &diagnosedError{silence, cause}
}

// A diagnosis is a result of causeOfSilence for a path.
type diagnosis struct {
	cause      error
	validUntil time.Duration
}

// diagnosisLifetime is how long a diagnosis is reused. One costs several system calls, and
// thousands of connections may fail together.
const diagnosisLifetime = 100 * time.Millisecond

// Diagnose implements rc.Host. The caller holds port.mu.
func (q *qp) Diagnose(silence error, waited time.Duration) error {
	p := q.port
	d := &q.path.diagnosis
	if p.now >= d.validUntil {
		*d = diagnosis{p.causeOfSilence(q.route, waited), p.now + diagnosisLifetime}
	}
	return withCause(silence, d.cause)
}

// diagnoseHandshake adds the cause to the error of a handshake or a look-up, if that says
// that the peer did not answer. Its caller may have given up first, by ending ctx.
func (p *port) diagnoseHandshake(ctx context.Context, route Route, err error, waited time.Duration) error {
	callerGaveUp := errors.Is(err, context.Canceled) && errors.Is(context.Cause(ctx), verbs.ErrUnreachable)
	unanswered := errors.Is(err, verbs.ErrUnreachable) && !verbs.Retryable(err)
	if !callerGaveUp && !unanswered {
		return err
	}
	if cause := p.causeOfSilence(route, waited); cause != nil {
		return &diagnosedError{verbs.ErrUnreachable, cause} // If it matched ctx's error, the caller would replace it.
	}
	return err
}

// closedSlack allows for a peer's last packets being read after its host's refusal.
const closedSlack = 50 * time.Millisecond

// PortClosed implements verbs.PortWatcher.
func (q *qp) PortClosed() bool {
	p := q.port
	p.mu.Lock()
	defer p.mu.Unlock()
	link, ok := p.link.(DiagnosingPort)
	if !ok || q.path == nil {
		return false
	}
	silence := time.Since(p.epoch) - q.path.LastAnswer()
	return link.PortClosed(q.route, silence+closedSlack)
}
