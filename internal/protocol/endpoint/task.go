package endpoint

import (
	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint/regions"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A task is a Work that an endpoint has accepted.
type task struct {
	prev, next *task
	list       *taskList // the list that holds the task, or nil

	reportTo  recipient
	op        verbs.Op
	memory    regions.Mapping
	remote    Remote
	immediate uint32
	charged   bool // the pacer has counted the task's bytes
	result    Completion
}

// A recipient says who is told the outcome of a task.
type recipient uint8

const (
	toPoll   recipient = iota // Poll or Wait reports it
	toCaller                  // a goroutine is blocked in Do
	toNobody                  // a flush whose caller has left, or that the endpoint made itself
)

// finished reports whether a task of Do has its outcome. Such a task leaves its
// queue without joining the list of completed tasks.
func (t *task) finished() bool { return t.list == nil }

// A taskList is a queue from which any task can be removed.
type taskList struct {
	first, last *task
	n           int
}

func (l *taskList) push(t *task) {
	t.list = l
	t.prev = l.last
	if l.last == nil {
		l.first = t
	} else {
		l.last.next = t
	}
	l.last = t
	l.n++
}

func (l *taskList) remove(t *task) {
	if t.prev == nil {
		l.first = t.next
	} else {
		t.prev.next = t.next
	}
	if t.next == nil {
		l.last = t.prev
	} else {
		t.next.prev = t.prev
	}
	t.prev, t.next = nil, nil
	t.list = nil
	l.n--
}

// finish removes t from its list, unmaps its memory, and reports the outcome.
func (e *Endpoint) finish(t *task, err error) {
	t.list.remove(t)
	received := 0
	if err != nil {
		t.result.Err = e.opError(t.result.Op.String(), err)
	} else {
		e.stats.count(&t.result)
		if t.op == verbs.OpRead || t.op == verbs.OpRecv {
			received = t.result.Len
		}
	}
	e.mapper.Unmap(&t.memory, received)
	switch t.reportTo {
	case toPoll:
		e.completed.push(t)
		e.unreported.completions++
		e.waiters.needWake = true
	case toCaller:
		e.waiters.needWake = true
	case toNobody:
		e.tasks.put(t)
	}
}

// failAll finishes every task of l with err.
func (e *Endpoint) failAll(l *taskList, err error) {
	for l.first != nil {
		e.finish(l.first, err)
	}
}

// withdraw takes a task that has not been posted off its list, and unmaps its memory.
func (e *Endpoint) withdraw(t *task) {
	if e.pacer != nil {
		e.pacer.refund(t)
	}
	t.list.remove(t)
	e.mapper.Unmap(&t.memory, 0)
}

// retire frees a task that is unmapped and on no list. It adds to unused what the caller
// must pass to deregisterMayUnlock before it reports the task's outcome.
func (e *Endpoint) retire(t *task, unused *regions.Unused) {
	if len(t.memory.Unused) > 0 {
		*unused = append(*unused, t.memory.Unused...)
		t.memory.Unused = nil
	}
	e.tasks.put(t)
}

// retireMayUnlock retires one task, and deregisters its memory.
func (e *Endpoint) retireMayUnlock(t *task) {
	var unused regions.Unused
	e.retire(t, &unused)
	e.deregisterMayUnlock(unused)
}

// deregisterMayUnlock closes unused, without the lock. That fails only on a device
// that has stopped working, and the work already has its outcome.
func (e *Endpoint) deregisterMayUnlock(unused regions.Unused) {
	if len(unused) > 0 {
		e.driver.Unlock()
		defer e.driver.Lock()
		_ = unused.Close()
	}
}
