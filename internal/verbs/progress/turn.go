package progress

import (
	"net"
	"os"
	"slices"
	"sync"
	"time"
)

// Farewell bounds a wait in Close that is only for the peer's sake.
const CloseGrace = time.Second

// A Turn lets callers read, or write, one at a time and in order of arrival, and
// holds their deadline. Its methods are called with one lock held, and its Waker
// and its condition variable belong to that lock. The zero value is free.
type Turn struct {
	next, serving uint32
	abandoned     []uint32 // tickets whose holders gave up
	deadline      Deadline
	closed        bool
}

// Enter waits for the caller's turn, unless Err ends that wait.
func (t *Turn) Enter(changed *sync.Cond) error {
	if t.next++; t.serving+1 == t.next {
		return nil
	}
	return t.queue(t.next-1, changed)
}

func (t *Turn) queue(ticket uint32, changed *sync.Cond) error {
	for ; t.serving != ticket; changed.Wait() {
		if err := t.Err(); err != nil {
			t.abandon(ticket)
			return err
		}
	}
	return nil
}

// abandon remembers only tickets that have a waiter behind them, so that calls
// which keep timing out behind a stuck one cost nothing.
func (t *Turn) abandon(ticket uint32) {
	for t.abandoned = append(t.abandoned, ticket); t.forget(t.next - 1); {
		t.next--
	}
}

func (t *Turn) forget(ticket uint32) (abandoned bool) {
	i := slices.Index(t.abandoned, ticket)
	if i >= 0 {
		t.abandoned = slices.Delete(t.abandoned, i, i+1)
	}
	return i >= 0
}

// Leave ends the caller's turn.
func (t *Turn) Leave(changed *sync.Cond) {
	if t.serving++; t.Taken() {
		t.pass(changed)
	}
}

func (t *Turn) pass(changed *sync.Cond) {
	for t.forget(t.serving) {
		t.serving++
	}
	changed.Broadcast()
}

// Taken reports whether a call is in progress.
func (t *Turn) Taken() bool { return t.serving != t.next }

// Err returns what ends a call regardless of the peer.
func (t *Turn) Err() error {
	switch {
	case t.closed:
		return net.ErrClosed
	case t.deadline.Expired():
		return os.ErrDeadlineExceeded
	}
	return nil
}

// SetDeadline is as for net.Conn. It takes the lock itself.
func (t *Turn) SetDeadline(w Waker, at time.Time) error {
	w.Lock()
	defer w.Unlock()
	if t.closed {
		return net.ErrClosed
	}
	t.deadline.Set(w, at)
	return nil
}

// Close makes Err return net.ErrClosed. The caller wakes those who wait.
func (t *Turn) Close(w Waker) {
	t.closed = true
	t.deadline.Set(w, time.Time{})
}
