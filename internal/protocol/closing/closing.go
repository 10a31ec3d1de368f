package closing

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// ErrUnproven is the error of a Close that left data to be delivered in the background.
var ErrUnproven = errors.New("the peer has not acknowledged all that was written; delivery goes on in the background")

// ErrLingerExpired is why a Close discards data once Options.Linger has passed.
var ErrLingerExpired = errors.New("the time set by SetLinger has passed")

var (
	errHoldsMemory = errors.New("the peer has not acknowledged it, and posted receives cannot stay in the background")
	errTooMany     = errors.New("the peer has not acknowledged it, and too many closes are in the background")
)

// A Conn is a connection that has been marked closed, and has begun to send its
// end. Its methods are called from one goroutine at a time, with no lock held.
type Conn interface {
	// Wait keeps the connection going until its status has Done or Err set, or
	// until limit has passed, and then returns the status. It may return sooner.
	// With a limit of zero it does not block.
	Wait(limit time.Duration) Status
	// Release frees the connection, and discards what has not been delivered. It
	// is called once, after the last Wait. The connection may have failed before.
	Release()
}

// A Status says how far a close has come.
type Status struct {
	// Unproven counts the bytes that would perhaps be lost if the process exited.
	// It is zero if the peer has closed too. It stays true after a failure.
	Unproven int64
	// Done means that nothing is left to deliver, not even the end.
	Done bool
	// Err is why the connection has failed, or nil.
	Err error

	// Since is when the peer last confirmed some data, or when the oldest unproven
	// data was written if that was later. It has a meaning only if Unproven > 0.
	Since time.Time
	// Progress grows whenever the peer confirms more data, or makes room for more.
	// It must not grow through anything that a stopped process's kernel does.
	Progress uint64
	// Delivery is what the transport underneath knows.
	Delivery verbs.Delivery
}

// Options say how Close was called. The zero value is an ordinary Close.
type Options struct {
	// InterruptedRead and InterruptedWrite mean that such a call was in progress.
	InterruptedRead, InterruptedWrite bool
	// DeadlineExpired means that the write deadline had passed, as crypto/tls leaves it.
	DeadlineExpired bool
	// Patient means that Close is no cancellation, whatever it has interrupted.
	Patient bool
	// Linger, if positive, is the longest that Close goes on. It then discards what
	// is left.
	Linger time.Duration
	// HoldsMemory means that the connection uses its caller's memory until it is
	// released, so it cannot go on in the background.
	HoldsMemory bool
}

// Finish completes a Close, and returns its result. It releases c, before it returns
// or in the background. It gives up after timeout without progress.
func Finish(c Conn, timeout time.Duration, o Options) error {
	closes := currentSet()
	closes.enter()
	defer closes.leave()

	s := c.Wait(0)
	p := newPatience(time.Now(), s, timeout, o)
	if isOnlyAlert(s, o) {
		p.seriesStart = closes.joinSeries(p.start)
		defer closes.extendSeries()
	}
	if s.Unproven > 0 {
		s = p.await(c, s, p.callerMayLeave)
	}
	if p.finished(s) {
		c.Release()
		return p.result(s)
	}
	if o.HoldsMemory {
		return discard(c, s, errHoldsMemory)
	}
	if !closes.admit(s.Unproven) {
		return discard(c, s, errTooMany)
	}
	go closes.linger(c, p, s)
	if s.Unproven == 0 {
		return nil
	}
	return ErrUnproven
}

// discard ends a close that cannot linger because of cause, and returns its result.
func discard(c Conn, s Status, cause error) error {
	c.Release()
	if s.Unproven == 0 {
		return nil
	}
	return MayBeLost(cause)
}

// linger finishes a close that s has admitted with the status first.
func (s *set) linger(c Conn, p *patience, first Status) {
	last := p.await(c, first, func(Status) bool { return false })
	c.Release()
	s.remove(first.Unproven, last.Unproven > 0)
}

// MayBeLost returns the error of a Close that has discarded data because of cause.
func MayBeLost(cause error) error {
	return fmt.Errorf("written data may not have arrived: %w", cause)
}
