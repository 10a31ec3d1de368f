package qos

import (
	"errors"
	"fmt"
	"math"
	"time"
)

// DefaultFailureTimeout is the failure timeout of a connection that sets none.
const DefaultFailureTimeout = 10 * time.Second

// Timers are the individual timers behind a failure timeout. Most programs set only the
// failure timeout, from which every zero field is derived. A negative number of retries
// means none.
type Timers struct {
	// CM, for the connection manager, governs opening and closing a connection.
	CM CMTimers
	// QP, for the queue pair, governs data on an open connection.
	QP QPTimers
	// Keepalive is how long a peer may be silent before it is probed. A negative value
	// turns probes off, so an idle connection may never notice a dead peer. A value
	// over 24 hours counts as 24 hours, and one under a millisecond as a millisecond.
	Keepalive time.Duration
}

// CMTimers are the timers of the connection manager (CM), which performs the handshakes.
// They have no effect on how soon an open connection notices a failure.
type CMTimers struct {
	// ResolveTimeout bounds one attempt to resolve an address or a route.
	ResolveTimeout time.Duration
	// ResponseTimeout is the wait for an answer to one handshake message.
	ResponseTimeout time.Duration
	// Retries is how many times a handshake message is retransmitted: at most 15.
	Retries int
}

// QPTimers are the timers of an InfiniBand or RoCE queue pair (QP), which is RDMA's
// counterpart of a socket.
type QPTimers struct {
	// AckTimeout is the wait for an acknowledgement. It is rounded up to
	// 4.096 µs × 2^t.
	AckTimeout time.Duration
	// Retries is how many times unacknowledged data is retransmitted: at most 7.
	Retries int
	// RNRDelay is how long a sender is told to wait when the receiver is not ready (RNR),
	// because it has no buffer for the message. It is rounded up to one of 32 values from
	// 10 µs to 655.36 ms.
	RNRDelay time.Duration
	// RNRRetries is how many times a sender retries after such a wait: at most
	// 7, which means for ever.
	RNRRetries int
}

// The ranges of the fields that carry timers on the wire.
const (
	timeoutUnit  = 4096 * time.Nanosecond
	maxExponent  = 31
	maxCMRetries = 15
	maxQPRetries = 7
	rnrCodes     = 32
)

// The range of Timers.Keepalive. Shorter intervals would keep a processor busy, and far
// longer ones would overflow when they are added to a time.
const (
	minKeepalive = time.Millisecond
	maxKeepalive = 24 * time.Hour
)

// Timeout returns 4.096 µs × 2^t, the duration that InfiniBand writes as the
// exponent t. Exponents above 31 count as 31.
func Timeout(t uint8) time.Duration { return timeoutUnit << min(t, maxExponent) }

// Exponent returns the smallest t from 1 to 31 whose [Timeout] is at least d, or 31 if
// there is none. It never returns 0, which would turn an ACK timeout off.
func Exponent(d time.Duration) uint8 {
	t := uint8(1)
	for t < maxExponent && Timeout(t) < d {
		t++
	}
	return t
}

// AckExponent returns the exponent of the ACK timeout that suits a path with
// the given packet lifetime exponent. That timeout is two lifetimes, for the
// packet and for its acknowledgement.
func AckExponent(packetLifetime uint8) uint8 { return min(packetLifetime, maxExponent-1) + 1 }

// RNRDelay returns the receiver-not-ready delay that a five-bit code stands for.
func RNRDelay(code uint8) time.Duration {
	const step = 10 * time.Microsecond
	code %= rnrCodes
	switch {
	case code == 0: // the longest delay
		return step << (rnrCodes / 2)
	case code == 1:
		return step
	case code%2 == 0:
		return step << (code / 2)
	default:
		return 3 * step << (code/2 - 1)
	}
}

// RNRCode returns the code of the shortest receiver-not-ready delay that is at
// least d, or of the longest one.
func RNRCode(d time.Duration) uint8 {
	for code := uint8(1); code < rnrCodes; code++ {
		if RNRDelay(code) >= d {
			return code
		}
	}
	return 0
}

// GiveUp returns how long a queue pair waits for an acknowledgement before it fails,
// counting the first try and every retry.
func (t QPTimers) GiveUp() time.Duration { return allTries(t.AckTimeout, t.Retries) }

// GiveUp returns how long a handshake message is retried before the attempt fails.
func (t CMTimers) GiveUp() time.Duration { return allTries(t.ResponseTimeout, t.Retries) }

// allTries returns the time of a try and its retries, or the largest Duration if that
// is too long to represent.
func allTries(each time.Duration, retries int) time.Duration {
	if each > math.MaxInt64/tries(retries) {
		return math.MaxInt64
	}
	return each * tries(retries)
}

// tries counts a first try and its retries.
func tries(retries int) time.Duration { return time.Duration(min(max(retries, 0), math.MaxInt32)) + 1 }

// Validate returns an error for each timer that is out of range.
func (t Timers) Validate() error {
	var errs []error
	duration := func(name string, d, limit time.Duration) {
		if d < 0 || d > limit {
			errs = append(errs, fmt.Errorf("qos: %s %v is outside 0 to %v", name, d, limit))
		}
	}
	count := func(name string, n, limit int) {
		if n > limit {
			errs = append(errs, fmt.Errorf("qos: %s %d is over the limit of %d", name, n, limit))
		}
	}
	duration("CM.ResolveTimeout", t.CM.ResolveTimeout, Timeout(maxExponent))
	duration("CM.ResponseTimeout", t.CM.ResponseTimeout, Timeout(maxExponent))
	count("CM.Retries", t.CM.Retries, maxCMRetries)
	duration("QP.AckTimeout", t.QP.AckTimeout, Timeout(maxExponent))
	count("QP.Retries", t.QP.Retries, maxQPRetries)
	duration("QP.RNRDelay", t.QP.RNRDelay, RNRDelay(0))
	count("QP.RNRRetries", t.QP.RNRRetries, maxQPRetries)
	return errors.Join(errs...)
}

// Derive returns t with its zero fields filled in. It chooses them so that a dead peer is
// noticed within failureTimeout, and an outage of a quarter of that is survived. It also
// rounds the durations to values that the wire can carry, and brings Keepalive within
// its range.
func (t Timers) Derive(failureTimeout time.Duration) Timers {
	t.Keepalive = t.keepalive(failureTimeout)
	setDefault(&t.CM.ResolveTimeout, min(failureTimeout/5, 2*time.Second))
	setDefault(&t.CM.Retries, maxCMRetries)
	setDefault(&t.CM.ResponseTimeout, timeoutWithin(failureTimeout, t.CM.Retries))
	// Linux's rxe takes seven retries to mean for ever.
	setDefault(&t.QP.Retries, maxQPRetries-1)
	setDefault(&t.QP.AckTimeout, timeoutWithin(t.Patience(failureTimeout), t.QP.Retries))
	// A receiver that is not ready is slow and not dead, so retry soon and without limit.
	setDefault(&t.QP.RNRDelay, min(failureTimeout/1000, time.Millisecond))
	setDefault(&t.QP.RNRRetries, maxQPRetries)

	t.CM.ResponseTimeout = Timeout(Exponent(t.CM.ResponseTimeout))
	t.QP.AckTimeout = Timeout(Exponent(t.QP.AckTimeout))
	t.QP.RNRDelay = RNRDelay(RNRCode(t.QP.RNRDelay))
	return t
}

// Patience returns how long data or a probe may go unanswered before the peer counts as
// dead. That is failureTimeout less the keepalive interval, but at least half of
// failureTimeout.
func (t Timers) Patience(failureTimeout time.Duration) time.Duration {
	return max(failureTimeout-max(t.keepalive(failureTimeout), 0), failureTimeout/2)
}

// keepalive returns the interval that is in force, which is negative if probes are off.
func (t Timers) keepalive(failureTimeout time.Duration) time.Duration {
	if t.Keepalive < 0 {
		return t.Keepalive
	}
	derived := failureTimeout / 4
	setDefault(&t.Keepalive, derived)
	return min(max(t.Keepalive, min(minKeepalive, derived)), maxKeepalive)
}

// timeoutWithin returns the longest timeout that fits a try and its retries
// into total.
func timeoutWithin(total time.Duration, retries int) time.Duration {
	each := total / tries(retries)
	t := Exponent(each)
	if t > 1 && Timeout(t) > each {
		t--
	}
	return Timeout(t)
}

// setDefault sets a field that is zero.
func setDefault[T int | time.Duration](field *T, value T) {
	if *field == 0 {
		*field = value
	}
}
