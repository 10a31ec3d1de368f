package dial

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// The reasons why a candidate that did not fail is not in use.
var (
	errNotTried = errors.New("not tried")
	errLostRace = errors.New("another attempt connected first")
)

// An Attempt is one way of connecting or listening, and its result. It converts
// to conn.Attempt, so the two must have the same fields.
type Attempt struct {
	Provider provider.Provider
	Addr     netip.AddrPort
	Err      error
}

// String describes the attempt in one line.
func (a Attempt) String() string {
	name := verbs.Name(a.Provider) + " " + a.Addr.String()
	if a.Err == nil {
		return name
	}
	return name + ": " + a.Err.Error()
}

// WasMade is false if the attempt was skipped, or its provider had no device for it.
func (a Attempt) WasMade() bool { return rankOf(a.Err) != rankNoDevice }

// WasNeedless reports whether the dial ended before the attempt's turn came.
func (a Attempt) WasNeedless() bool { return a.Err == errNotTried || a.Err == errLocalWithPlain }

// An AttemptsError lists attempts that all failed. It is always returned unwrapped,
// so that package conn can replace it with its public type of the same name.
type AttemptsError []Attempt

// Unwrap returns the errors of the highest rank.
func (e AttemptsError) Unwrap() []error {
	var errs []error
	highest := rankNoDevice
	for _, a := range e {
		r := rankOf(a.Err)
		if r > highest {
			highest = r
			errs = nil
		}
		if r == highest {
			errs = append(errs, a.Err)
		}
	}
	return errs
}

// Timeout reports whether the caller's deadline ended the attempts.
func (e AttemptsError) Timeout() bool {
	for _, a := range e {
		if ended, ok := errors.AsType[*ContextError](a.Err); ok {
			return ended.Timeout()
		}
	}
	return false
}

// A rank says how much an attempt's error tells the caller. For example, a refusal
// shows that the host is up, which makes another provider's timeout irrelevant.
type rank int

// The ranks, from the least informative to the most.
const (
	rankNoDevice rank = iota // nothing was sent
	rankUnreachable
	rankNoListener
	rankUnanswered // something listens, and did not answer
	rankOther
	rankRejected
	rankContext
)

func rankOf(err error) rank {
	_, contextEnded := errors.AsType[*ContextError](err)
	_, unanswered := errors.AsType[unansweredError](err)
	switch {
	case contextEnded:
		return rankContext
	case verbs.IsControlError(err):
		return rankOther
	case verbs.DescriptorShortage(err) != nil: // whatever else it matches, nothing was found out
		return rankOther
	case unanswered:
		return rankUnanswered
	case errors.Is(err, verbs.ErrRejected):
		return rankRejected
	case errors.Is(err, verbs.ErrNoListener):
		return rankNoListener
	case errors.Is(err, verbs.ErrUnreachable):
		return rankUnreachable
	case errors.Is(err, verbs.ErrNoDevice), errors.Is(err, errNotTried):
		return rankNoDevice
	}
	return rankOther
}

// isRefusal reports whether err is an answer from the peer's host.
func isRefusal(err error) bool {
	refused := errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, verbs.ErrProtocol)
	return refused && !verbs.IsControlError(err)
}

// An unansweredError is the timeout of an attempt that is known to have reached the peer.
type unansweredError struct {
	timeout error
	contact contact
}

// withContact adds to a timeout what the attempt found out about the peer.
func withContact(err error, c contact) error {
	// Most callers give up on a plain TCP server before the failure timeout does.
	timedOut := errors.Is(err, verbs.ErrUnreachable) || (c == portOpen && errors.Is(err, context.DeadlineExceeded))
	if c == noContact || !timedOut || verbs.Retryable(err) {
		return err
	}
	return unansweredError{err, c}
}

func (e unansweredError) Error() string {
	if e.contact == portOpen {
		return e.timeout.Error() + ": the TCP port is open, so it has another kind of server, such as HTTP, " +
			"or a listener that is stopped or slow"
	}
	return e.timeout.Error() + ": the host answers, so its listener may be stopped or slow"
}

func (e unansweredError) Unwrap() error { return e.timeout }

// A ContextError means that the caller's context ended. As in package net, it is
// a timeout if the context's deadline passed, and it is never temporary.
type ContextError struct{ Err error }

func (e *ContextError) Error() string { return e.Err.Error() }
func (e *ContextError) Unwrap() error { return e.Err }

// Timeout reports whether the context's deadline passed.
func (e *ContextError) Timeout() bool {
	netErr, ok := errors.AsType[net.Error](e.Err)
	return ok && netErr.Timeout()
}

// A connectTimeoutError means that the peer did not answer within the failure
// timeout. It is the cause of the contexts that bound attempts, which tells their
// expiry from that of the caller's context.
type connectTimeoutError time.Duration

func (e connectTimeoutError) Error() string {
	waited := time.Duration(e).Round(time.Millisecond)
	return fmt.Sprintf("%v: no answer within %v (see FailureTimeout)", verbs.ErrUnreachable, waited)
}

func (connectTimeoutError) Unwrap() error { return verbs.ErrUnreachable }

// atStageOf labels err with the stage at which other happened, if that is known.
func atStageOf(other, err error) error {
	if staged, ok := errors.AsType[*verbs.StageError](other); ok {
		return verbs.AtStage(staged.Stage, err)
	}
	return err
}
