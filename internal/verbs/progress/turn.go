package progress

import (
	"net"
	"os"
	"slices"
	"sync"
	"time"
)

// CloseGrace bounds a wait in Close that is only for the peer's benefit.
const CloseGrace = time.Second

// A Turn is a ticket lock for the readers, or the writers, of a connection. It
// admits them one at a time in order of arrival, and holds their deadline. Its
// methods are called with the connection's lock held, and the Waker and the
// sync.Cond that they take belong to that lock. The zero value is free.
type Turn struct {
	next      uint32   // the ticket that the next caller gets
	serving   uint32   // the ticket whose turn it is
	abandoned []uint32 // tickets whose holders stopped waiting
	deadline  Deadline
	closed    bool
}

// Enter waits for the caller's turn, or until Err returns an error. It unlocks
// changed.L while it waits.
func (t *Turn) Enter(changed *sync.Cond) error {
	ticket := t.next
	t.next++
	if ticket == t.serving {
		return nil
	}
	return t.wait(ticket, changed)
}

func (t *Turn) wait(ticket uint32, changed *sync.Cond) error {
	for t.serving != ticket {
		if err := t.Err(); err != nil {
			t.abandon(ticket)
			return err
		}
		changed.Wait()
	}
	return nil
}

// abandon gives up a ticket. Abandoned tickets at the end of the queue are issued
// again, so calls that keep timing out behind a blocked one use no memory.
func (t *Turn) abandon(ticket uint32) {
	t.abandoned = append(t.abandoned, ticket)
	for t.removeAbandoned(t.next - 1) {
		t.next--
	}
}

// removeAbandoned removes ticket from the abandoned ones, and reports whether it
// was there.
func (t *Turn) removeAbandoned(ticket uint32) bool {
	i := slices.Index(t.abandoned, ticket)
	if i >= 0 {
		t.abandoned = slices.Delete(t.abandoned, i, i+1)
	}
	return i >= 0
}

// Leave ends the caller's turn.
func (t *Turn) Leave(changed *sync.Cond) {
	t.serving++
	if t.Taken() {
		t.wakeNext(changed)
	}
}

func (t *Turn) wakeNext(changed *sync.Cond) {
	for t.removeAbandoned(t.serving) {
		t.serving++
	}
	changed.Broadcast()
}

// Taken reports whether a call is in progress.
func (t *Turn) Taken() bool { return t.serving != t.next }

// Err returns the error of a closed connection or an expired deadline, or nil.
func (t *Turn) Err() error {
	switch {
	case t.closed:
		return net.ErrClosed
	case t.deadline.Expired():
		return os.ErrDeadlineExceeded
	}
	return nil
}

// SetDeadline sets the deadline, as on a net.Conn. Unlike the other methods, it
// takes the lock itself.
func (t *Turn) SetDeadline(w Waker, at time.Time) error {
	w.Lock()
	defer w.Unlock()
	if t.closed {
		return net.ErrClosed
	}
	t.deadline.Set(w, at)
	return nil
}

// Close makes Err return net.ErrClosed. The caller then wakes the waiters.
func (t *Turn) Close(w Waker) {
	t.closed = true
	t.deadline.Set(w, time.Time{})
}
