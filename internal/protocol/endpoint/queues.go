package endpoint

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// signalBytes is the most data between two requests that ask for a completion.
const signalBytes = 256 << 10

// A sendQueue holds the unfinished Sends, Writes, Reads and flushes.
type sendQueue struct {
	waiting, posted taskList
	// finished counts the posted tasks that have succeeded. The nth task that is
	// posted has the request ID n.
	finished uint64
	// reads counts the RDMA Reads among the posted tasks.
	reads int
	// unproven counts the bytes of the finished Sends and Writes that may not have
	// reached the peer, and one for an empty one. It stays zero except on iWARP, where
	// they finish before the peer acknowledges them. The last finished at finishedAt.
	unproven   int64
	finishedAt time.Time
	// requests is reused for each post.
	requests []verbs.SendWR
}

// A receiveQueue holds the unfinished receives. Only direct receives are posted.
// The others wait until there is a message in the inbox.
type receiveQueue struct {
	waiting, posted taskList
	// arrivedAt is when the last message arrived. It is kept only with the quirk LateAck.
	arrivedAt time.Time
	// requests is reused for each post.
	requests []verbs.RecvWR
}

func (q *receiveQueue) len() int { return q.waiting.n + q.posted.n }

// enqueue adds t to the waiting tasks of its queue.
func (e *Endpoint) enqueue(t *task) {
	waiting := &e.sends.waiting
	if t.op == verbs.OpRecv {
		waiting = &e.receives.waiting
	}
	waiting.push(t)
}

// dispatchAndWake calls dispatch, and wakes the waiters if that finishes a task.
// The driver wakes them after a poll, so the goroutine that polls does not need it.
func (e *Endpoint) dispatchAndWake() {
	e.waiters.needWake = false
	e.dispatch()
	if e.waiters.needWake && e.waiters.count > 0 {
		e.driver.Wake()
	}
}

// dispatch follows every change to the queues. It moves the waiting tasks on, and tells
// the endpoint's set what is new.
func (e *Endpoint) dispatch() {
	e.postOrFinishWaiting()
	if e.member != nil {
		e.member.update()
	}
}

// postOrFinishWaiting posts or finishes all the waiting tasks that it can.
func (e *Endpoint) postOrFinishWaiting() {
	if !e.config.DirectReceives {
		e.deliverFromInbox()
	}
	if e.err != nil {
		e.failAll(&e.receives.waiting, e.endedErr())
		e.failAll(&e.sends.waiting, e.endedErr())
		return
	}
	if e.postFailed || e.stopping {
		return
	}
	if e.config.DirectReceives {
		e.postDirectReceives()
	}
	if e.sends.waiting.n > 0 {
		e.postSends()
	}
}

// postSends gives the queue pair all the waiting sends that it has room for, in
// one call.
//
// A completion also covers all earlier requests, and each one costs time. So only
// some requests are signaled, which means that they ask for one: enough of them
// to keep the queue full and to answer blocked callers promptly.
func (e *Endpoint) postSends() {
	q := &e.sends
	requests := q.requests[:0]
	var unsignaled, unsignaledBytes int
	for q.waiting.first != nil && q.posted.n < e.limits.SendDepth {
		t := q.waiting.first
		isRead := t.op == verbs.OpRead
		if isRead && q.reads == e.limits.InitiatorDepth {
			break // the back end could queue this Read, but it could then not be cancelled
		}
		if e.pacer != nil && !e.pacer.allow(t) {
			break
		}
		q.waiting.remove(t)
		q.posted.push(t)
		if isRead {
			q.reads++
		}

		var flags verbs.Flags
		if t.memory.Inline {
			flags = verbs.Inline
		}
		unsignaled++
		unsignaledBytes += t.memory.Len
		if isRead || t.reportTo != toPoll || unsignaled >= e.limits.SendDepth/4 || unsignaledBytes >= signalBytes {
			flags |= verbs.Signaled
			unsignaled, unsignaledBytes = 0, 0
		}
		requests = append(requests, verbs.SendWR{
			ID:         q.finished + uint64(q.posted.n),
			Op:         t.op,
			Flags:      flags,
			Segments:   t.memory.Segments,
			RemoteAddr: t.remote.Addr,
			RemoteKey:  t.remote.Key,
			Imm:        t.immediate,
		})
	}
	q.requests = requests
	if len(requests) == 0 {
		return
	}
	requests[len(requests)-1].Flags |= verbs.Signaled
	if err := e.qp.PostSend(requests); err != nil {
		e.postFailed = true
	}
}

// postDirectReceives gives the queue pair all the waiting receives that it has
// room for.
func (e *Endpoint) postDirectReceives() {
	q := &e.receives
	requests := q.requests[:0]
	for q.waiting.first != nil && q.posted.n < e.limits.ReceiveDepth {
		t := q.waiting.first
		q.waiting.remove(t)
		q.posted.push(t)
		requests = append(requests, verbs.RecvWR{Segments: t.memory.Segments})
	}
	e.postReceives(requests)
}

// postReceives posts requests, and keeps the slice for the next time.
func (e *Endpoint) postReceives(requests []verbs.RecvWR) {
	e.receives.requests = requests
	if len(requests) == 0 || e.err != nil {
		return
	}
	if err := e.qp.PostRecv(requests); err != nil {
		e.postFailed = true
	}
}

// completionHandler implements progress.Handler. It is a type of its own so that
// these methods, which need the lock, are not among the Endpoint's.
type completionHandler Endpoint

func (h *completionHandler) Fail(err error) { (*Endpoint)(h).failMayUnlock(err) }

func (h *completionHandler) Complete(cs []verbs.Completion) {
	e := (*Endpoint)(h)
	received := false
	for i := range cs {
		c := &cs[i]
		received = received || c.Op.IsRecv()
		switch {
		case !c.Op.IsRecv():
			e.finishSendsThrough(c.ID)
		case e.config.DirectReceives:
			t := e.receives.posted.first
			t.result.setReceived(c)
			e.finish(t, nil)
		default:
			e.inbox.add(c)
			e.unreported.messages++
		}
	}
	if received && e.quirks.LateAck {
		e.receives.arrivedAt = time.Now()
	}
	e.dispatch()
}

// finishSendsThrough finishes the posted sends up to and including the one with
// the given request ID.
func (e *Endpoint) finishSendsThrough(id uint64) {
	q := &e.sends
	for q.finished < id {
		t := q.posted.first
		if t.op == verbs.OpRead {
			q.reads--
		}
		if e.quirks.EarlyCompletion && t.op != verbs.OpRead && t.op != verbs.OpFlush {
			q.unproven += int64(max(t.memory.Len, 1))
		} else {
			q.unproven = 0 // this task has finished only after all earlier work has arrived
		}
		t.result.Len = t.memory.Len
		e.finish(t, nil)
		q.finished++
	}
	if q.unproven > 0 {
		q.finishedAt = time.Now()
	}
}
