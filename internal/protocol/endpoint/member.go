package endpoint

import (
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
)

// A member is an endpoint's place in a [Set].
//
// Whichever goroutine handles the endpoint's completions announces them to the set, so
// the driver's background polling would be enough to lose none. But that begins only after
// some milliseconds. A member with nothing to report is therefore polled at once, by a
// goroutine that takes the place of the driver's.
type member struct {
	endpoint *Endpoint
	queue    *memberQueue
	pollFunc func() // poll, bound once so that starting it does not allocate

	// The endpoint's lock guards these fields.
	announced   bool // a Wait is due to examine the member
	wantsPoller bool
	hasPoller   bool // the goroutine that runs poll exists

	// queue.mu guards these fields, which are nil while the member is not in the queue.
	prev, next *member
}

// counts are numbers of unread messages, and of completions that Poll has yet to return.
type counts struct{ messages, completions int }

// join makes e a member of the set that has the queue q.
func (e *Endpoint) join(q *memberQueue) *member {
	m := &member{endpoint: e, queue: q}
	m.pollFunc = m.poll
	e.member = m
	e.unreported = counts{messages: e.inbox.unread, completions: e.completed.n}
	return m
}

// leave undoes join.
func (m *member) leave() {
	m.endpoint.member = nil
	m.wantsPoller = false
	if m.hasPoller {
		m.endpoint.driver.Wake()
	}
}

// hasUnreported lowers e.unreported to what callers have not taken, and reports whether
// anything is left. Callers take the oldest first, and the unreported ones are the newest.
func (e *Endpoint) hasUnreported() bool {
	u := &e.unreported
	u.messages = min(u.messages, e.inbox.unread)
	u.completions = min(u.completions, e.completed.n)
	if e.closed {
		u.messages = 0 // they can no longer be received
	}
	return *u != counts{}
}

// update announces the member if it has something to report.
func (m *member) update() {
	e := m.endpoint
	ready := e.hasUnreported() || e.noMoreCompletions()
	if ready && !m.announced {
		m.announce()
	}
}

// announce has a Wait examine the member.
func (m *member) announce() {
	m.announced = true
	m.wantsPoller = false
	m.queue.push(m)
	wakeup.Send(m.queue.wake)
}

// startPolling has the queue pair polled until the member is announced or leaves.
func (m *member) startPolling() {
	m.wantsPoller = true
	if !m.hasPoller {
		m.hasPoller = true
		go m.pollFunc()
	}
}

// poll takes the endpoint's lock. An endpoint that ends is announced, which stops it.
func (m *member) poll() {
	driver := &m.endpoint.driver
	driver.Lock()
	defer driver.Unlock()
	for m.wantsPoller {
		driver.Wait()
	}
	m.hasPoller = false
}

// A memberQueue holds the members that a Wait has to examine, oldest first. Idle members
// are not in it, so they cost a Wait nothing.
type memberQueue struct {
	// wake tells one Wait to examine the queue.
	wake chan struct{}

	mu sync.Mutex
	// head is no member. It joins the two ends of the list into a circle.
	head member
	n    int
}

func newMemberQueue() *memberQueue {
	q := &memberQueue{wake: make(chan struct{}, 1)}
	q.head.prev, q.head.next = &q.head, &q.head
	return q
}

func (q *memberQueue) len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.n
}

// push adds m, unless it is in the queue.
func (q *memberQueue) push(m *member) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if m.next == nil {
		m.prev, m.next = q.head.prev, &q.head
		m.prev.next, m.next.prev = m, m
		q.n++
	}
}

// popLocked removes and returns the oldest member, or nil.
func (q *memberQueue) popLocked() *member {
	if q.n == 0 {
		return nil
	}
	m := q.head.next
	q.removeLocked(m)
	return m
}

// removeLocked removes m, if it is in the queue.
func (q *memberQueue) removeLocked(m *member) {
	if m.next != nil {
		m.prev.next, m.next.prev = m.next, m.prev
		m.prev, m.next = nil, nil
		q.n--
	}
}
