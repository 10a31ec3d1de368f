package endpoint

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
)

var (
	errAlreadyMember = fmt.Errorf("the endpoint is in a set: %w", os.ErrExist)
	errAddTooEarly   = errors.New("cannot add to a set during EndpointConfig.Prepare: the connection is not open")
	errNoRoom        = errors.New("no room for an event")
)

// An Event reports on one member of a [Set]. conn.EndpointEvent explains the fields, and
// must have the same ones.
type Event[T any] struct {
	Endpoint              T
	Messages, Completions int
	Err                   error
}

// A Set waits on many endpoints. Its events name each by a handle of type T. The zero
// value is an empty set, and it is safe for concurrent use.
type Set[T any] struct {
	once  sync.Once
	queue *memberQueue
	// handles is guarded by queue.mu. An endpoint's goroutines can reach the queue but
	// not the Set, so they do not keep a handle from being collected.
	handles map[*member]T
}

func (s *Set[T]) init() {
	s.once.Do(func() {
		s.queue = newMemberQueue()
		s.handles = make(map[*member]T)
	})
}

// Add makes e a member. What e already has counts as new.
func (s *Set[T]) Add(e *Endpoint, handle T) error {
	s.init()
	e.driver.Lock()
	defer e.driver.Unlock()
	switch {
	case e.member != nil:
		return e.opError("add", errAlreadyMember)
	case !e.open && !e.closed:
		return e.opError("add", errAddTooEarly)
	}
	m := e.join(s.queue)
	s.queue.mu.Lock()
	s.handles[m] = handle
	s.queue.mu.Unlock()
	m.announce()
	return nil
}

// Remove takes e out of the set, if it is a member.
func (s *Set[T]) Remove(e *Endpoint) {
	s.init()
	e.driver.Lock()
	defer e.driver.Unlock()
	if e.member != nil && e.member.queue == s.queue {
		s.remove(e.member)
	}
}

// remove needs the lock of m's endpoint.
func (s *Set[T]) remove(m *member) {
	m.leave()
	s.queue.mu.Lock()
	defer s.queue.mu.Unlock()
	s.queue.removeLocked(m)
	delete(s.handles, m)
}

// Wait fills events and returns their number, once there is one. If ctx has ended, it
// returns the error of ctx.
func (s *Set[T]) Wait(ctx context.Context, events []Event[T]) (int, error) {
	if len(events) == 0 {
		return 0, errNoRoom
	}
	s.init()
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	for {
		if n := s.collect(events); n > 0 {
			return n, nil
		}
		select {
		case <-s.queue.wake:
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

// collect examines the members that are in the queue when it begins, until events is full.
// It returns the number of events.
func (s *Set[T]) collect(events []Event[T]) (n int) {
	for range s.queue.len() {
		if n == len(events) {
			wakeup.Send(s.queue.wake) // another goroutine may be waiting, and can take the rest
			break
		}
		m, handle := s.next()
		if m == nil {
			break
		}
		event := Event[T]{Endpoint: handle}
		if s.examine(m, &event) {
			events[n] = event
			n++
		}
	}
	return n
}

// next takes the first member off the queue. It returns nil if there is none.
func (s *Set[T]) next() (*member, T) {
	s.queue.mu.Lock()
	defer s.queue.mu.Unlock()
	m := s.queue.popLocked()
	return m, s.handles[m]
}

// examine fills in event and returns true if m has something to report. Otherwise it has
// m's queue pair polled until there is something.
func (s *Set[T]) examine(m *member, event *Event[T]) bool {
	e := m.endpoint
	e.driver.Lock()
	defer e.driver.Unlock()
	if e.member != m {
		return false // it has been removed meanwhile
	}
	m.announced = false
	switch {
	case e.hasUnreported():
		event.Messages, event.Completions = e.unreported.messages, e.unreported.completions
		e.unreported = counts{}
		// The caller is about to use the endpoint, and can poll it more cheaply by itself.
		// So polling resumes only when the next Wait finds the member in the queue.
		s.queue.push(m)
		m.update() // the end may still have to be reported
	case e.noMoreCompletions():
		event.Err = e.reportedErr()
		s.remove(m)
	default:
		m.startPolling()
		return false
	}
	return true
}
