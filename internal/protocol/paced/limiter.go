package paced

import (
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/pace"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// pieceTime is how long the largest piece of a transfer takes at the capped rate.
const pieceTime = 5 * time.Millisecond

// A limiter paces the calls in one direction.
type limiter struct {
	sync.Mutex
	changed sync.Cond
	// turn admits one call at a time, and holds the caller's deadline.
	turn progress.Turn
	// nextPiece expires when the next piece is due.
	nextPiece progress.Deadline

	// pacer is used only by the call that has the turn, so it needs no lock.
	pacer pace.Pacer
}

func newLimiter(bytesPerSecond float64) *limiter {
	l := &limiter{pacer: pace.New(bytesPerSecond)}
	l.changed.L = &l.Mutex
	return l
}

// Wake implements progress.Waker.
func (l *limiter) Wake() { l.changed.Broadcast() }

// enter waits for earlier calls to leave, so that the pieces of two calls do not mix.
func (l *limiter) enter() error {
	l.Lock()
	defer l.Unlock()
	if err := l.turn.Err(); err != nil {
		return err
	}
	return l.turn.Enter(&l.changed)
}

// leave lets the next call enter.
func (l *limiter) leave() {
	l.Lock()
	defer l.Unlock()
	l.turn.Leave(&l.changed)
}

// transferPiece waits until the next piece is due, and passes the start of b to
// transfer, which reads or writes it. The caller must have entered.
func (l *limiter) transferPiece(b []byte, transfer func([]byte) (int, error)) (int, error) {
	if err := l.waitUntilDue(); err != nil {
		return 0, err
	}
	maxPiece := 1 + l.pacer.BytesIn(pieceTime)
	n, err := transfer(b[:min(len(b), maxPiece)])
	l.pacer.Charge(n)
	return n, err
}

// waitUntilDue returns an error if the deadline passes or the stream is closed first.
func (l *limiter) waitUntilDue() error {
	l.Lock()
	defer l.Unlock()
	l.nextPiece.Set(l, l.pacer.Due())
	for !l.nextPiece.Expired() && l.turn.Err() == nil {
		l.changed.Wait()
	}
	l.nextPiece.Set(l, time.Time{})
	return l.turn.Err()
}

func (l *limiter) setDeadline(t time.Time) error { return l.turn.SetDeadline(l, t) }

// close makes waiting and later calls fail with net.ErrClosed. It reports whether a
// call was in progress.
func (l *limiter) close() (interrupted bool) {
	l.Lock()
	defer l.Unlock()
	l.turn.Close(l)
	l.Wake()
	return l.turn.Taken()
}
