package conn

import (
	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint/regions"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A task is a Work that an endpoint has taken.
type task struct {
	prev, next *task
	list       *taskList // nil for a blocking call's, once it has finished

	audience  audience
	op        verbs.Op
	memory    regions.Binding
	remote    Remote
	immediate uint32
	paid      bool // its bytes have been charged to the service rate
	result    Completion
}

// An audience is who learns of a task's outcome.
type audience uint8

const (
	forPoll audience = iota
	forCaller
	forNobody
)

func (t *task) finished() bool { return t.list == nil }

// A taskList is a queue that a task can leave from any place.
type taskList struct {
	first, last *task
	n           int
}

func (l *taskList) push(t *task) {
	if t.list, t.prev = l, l.last; l.last == nil {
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
	t.prev, t.next, t.list = nil, nil, nil
	l.n--
}

// A workQueue has the tasks that the queue pair holds, and those behind them.
type workQueue struct{ posted, waiting taskList }

func (q *workQueue) len() int { return q.posted.n + q.waiting.n }

// workQueues are an endpoint's tasks, at every stage.
type workQueues struct {
	sends, receives workQueue
	admitted        taskList // by the Post in progress
	done            taskList // for Poll and Wait
	spare           []*task
	outstanding     int // tasks that are not spare

	inbox inbox
	// retired counts the sends that have completed. The nth has the ID n.
	retired uint64
	reads   int // among sends.posted
	// unproven means that a finished Send or Write may not have arrived yet.
	unproven bool
	// broken means that posting has failed, and polling is about to say why.
	broken bool
	// news means that a task has finished since waiters last looked.
	news bool
	pace *workPacer // nil without a service rate

	sendWRs []verbs.SendWR
	recvWRs []verbs.RecvWR
}

func (e *Endpoint) newTask(w *Work, more [][]byte, a audience) (t *task) {
	if last := len(e.spare) - 1; last >= 0 {
		t, e.spare = e.spare[last], e.spare[:last]
	} else {
		t = new(task)
	}
	e.outstanding++
	t.audience, t.op, t.remote, t.immediate, t.paid = a, verbOf(w), w.Remote, w.Immediate, false
	t.result = Completion{ID: w.ID, Op: w.Op}
	t.memory.Set(w.Buf, more)
	return t
}

func verbOf(w *Work) verbs.Op {
	switch {
	case w.Op == OpSend && w.HasImmediate:
		return verbs.OpSendImm
	case w.Op == OpWrite && w.HasImmediate:
		return verbs.OpWriteImm
	}
	return plainVerbs[w.Op]
}

var plainVerbs = [...]verbs.Op{
	OpSend: verbs.OpSend, OpReceive: verbs.OpRecv, OpWrite: verbs.OpWrite, OpRead: verbs.OpRead, OpFlush: verbs.OpFlush,
}

func (e *Endpoint) recycle(t *task) {
	e.outstanding--
	e.spare = append(e.spare, t)
}

func (e *Endpoint) queueOf(t *task) *workQueue {
	if t.op == verbs.OpRecv {
		return &e.receives
	}
	return &e.sends
}

// finish takes t off its list, gives back its memory and reports it.
func (e *Endpoint) finish(t *task, err error) {
	t.list.remove(t)
	arrived := 0
	if err != nil {
		t.result.Err = e.opError(t.result.Op.String(), err)
	} else if t.op == verbs.OpRead || t.op == verbs.OpRecv {
		arrived = t.result.Len
	}
	if err == nil {
		e.stats.count(&t.result)
	}
	e.binder.Release(&t.memory, arrived)
	switch t.audience {
	case forPoll:
		e.done.push(t)
		e.news = true
	case forCaller:
		e.news = true
	case forNobody:
		e.recycle(t)
	}
}

// withdraw forgets a task that has not been posted.
func (e *Endpoint) withdraw(t *task) {
	if e.pace != nil {
		e.pace.refund(t)
	}
	t.list.remove(t)
	e.binder.Release(&t.memory, 0)
	e.recycle(t)
}

func (e *Endpoint) abandon(l *taskList, err error) {
	for l.first != nil {
		e.finish(l.first, err)
	}
}

// advance does what has become possible, for a goroutine that is not polling.
func (e *Endpoint) advance() {
	e.news = false
	if e.moveWork(); e.news && e.waiting > 0 {
		e.driver.Wake()
	}
}

func (e *Endpoint) moveWork() {
	if !e.config.DirectReceives {
		e.deliver()
	}
	switch {
	case e.err != nil:
		e.abandon(&e.receives.waiting, e.ended())
		e.abandon(&e.sends.waiting, e.ended())
		return
	case e.broken:
		return
	case e.config.DirectReceives:
		e.postReceives()
	}
	if e.sends.waiting.n > 0 {
		e.postSends()
	}
}

// signalBytes is the most data between two requests that ask for a completion.
const signalBytes = 256 << 10

// postSends gives the queue pair all the waiting sends that it has room for, in
// one call. It asks for a completion only as often as it takes to keep the queue
// full and callers prompt.
func (e *Endpoint) postSends() {
	q, wrs := &e.sends, e.sendWRs[:0]
	quiet, quietBytes := 0, 0
	for t := q.waiting.first; t != nil && q.posted.n < e.limits.SendDepth; t = q.waiting.first {
		// The back end would hold such a Read too, but here it can be cancelled.
		read := t.op == verbs.OpRead
		if read && e.reads == e.limits.InitiatorDepth || e.pace != nil && !e.pace.admits(t) {
			break
		}
		q.waiting.remove(t)
		q.posted.push(t)
		var flags verbs.Flags
		if t.memory.Inline {
			flags = verbs.Inline
		}
		quiet, quietBytes = quiet+1, quietBytes+t.memory.Len
		if read || t.audience != forPoll || quiet >= e.limits.SendDepth/4 || quietBytes >= signalBytes {
			flags |= verbs.Signaled
			quiet, quietBytes = 0, 0
		}
		if read {
			e.reads++
		}
		wrs = append(wrs, verbs.SendWR{
			ID: e.retired + uint64(q.posted.n), Op: t.op, Flags: flags, Segments: t.memory.Segments,
			RemoteAddr: t.remote.Addr, RemoteKey: t.remote.Key, Imm: t.immediate,
		})
	}
	if e.sendWRs = wrs; len(wrs) > 0 {
		wrs[len(wrs)-1].Flags |= verbs.Signaled
		e.broken = e.qp.PostSend(wrs) != nil || e.broken
	}
}

func (e *Endpoint) postReceives() {
	q, wrs := &e.receives, e.recvWRs[:0]
	for t := q.waiting.first; t != nil && q.posted.n < e.limits.ReceiveDepth; t = q.waiting.first {
		q.waiting.remove(t)
		q.posted.push(t)
		wrs = append(wrs, verbs.RecvWR{Segments: t.memory.Segments})
	}
	e.postRecv(wrs)
}

func (e *Endpoint) postRecv(wrs []verbs.RecvWR) {
	if e.recvWRs = wrs; len(wrs) > 0 && e.err == nil {
		e.broken = e.qp.PostRecv(wrs) != nil || e.broken
	}
}

// An inbox is a ring of receives of the endpoint's own. They are always posted,
// or hold a message, so a caller's receive never has to be taken back.
type inbox struct {
	region *verbs.Region
	slots  []verbs.Segment
	// held messages start at the slot first. Each has its entry in arrivals.
	arrivals    []verbs.Completion
	first, held int
}

func (e *Endpoint) openInbox(depth, size int) (err error) {
	in := &e.inbox
	if in.region, err = e.qp.Domain().Register(make([]byte, depth*size), verbs.LocalWrite); err != nil {
		return err
	}
	in.slots, in.arrivals = make([]verbs.Segment, depth), make([]verbs.Completion, depth)
	wrs := make([]verbs.RecvWR, depth)
	for i := range depth {
		in.slots[i] = in.region.Segment(i*size, size)
		wrs[i].Segments = in.slots[i : i+1]
	}
	e.postRecv(wrs)
	return nil
}

// deliver copies messages to the receives that wait. Their slots are posted again
// before anyone hears of them, since the peer may then be told to send more.
func (e *Endpoint) deliver() {
	in, wrs := &e.inbox, e.recvWRs[:0]
	for t := e.receives.waiting.first; t != nil && in.held > 0; t = e.receives.waiting.first {
		arrival := &in.arrivals[in.first]
		if size := int(arrival.Len); arrival.Op != verbs.OpRecvWriteImm && size > t.memory.Len {
			e.finish(t, &SizeError{What: "message", Size: size, Limit: t.memory.Len})
			continue
		}
		t.result.describe(arrival)
		t.memory.Fill(in.slots[in.first].Buf[:t.result.Len])
		e.finish(t, nil)
		wrs = append(wrs, verbs.RecvWR{Segments: in.slots[in.first : in.first+1]})
		in.first, in.held = in.slot(1), in.held-1
	}
	e.postRecv(wrs)
}

// slot returns the index of the nth slot after the first.
func (in *inbox) slot(n int) int {
	if n += in.first; n >= len(in.slots) {
		n -= len(in.slots)
	}
	return n
}

func (c *Completion) describe(arrival *verbs.Completion) {
	c.Len = int(arrival.Len)
	switch arrival.Op {
	case verbs.OpRecvImm:
		c.Immediate, c.HasImmediate = arrival.Imm, true
	case verbs.OpRecvWriteImm:
		c.Immediate, c.HasImmediate, c.Written, c.Len = arrival.Imm, true, c.Len, 0
	case verbs.OpRecvInvalidate:
		c.Invalidated = arrival.Imm
	}
}

// endpointHandler is the Endpoint as its driver sees it.
type endpointHandler Endpoint

func (h *endpointHandler) Fail(err error) { (*Endpoint)(h).fail(err) }

func (h *endpointHandler) Complete(cs []verbs.Completion) {
	e := (*Endpoint)(h)
	for i := range cs {
		switch c, in := &cs[i], &e.inbox; {
		case !c.Op.IsRecv():
			e.retire(c.ID)
		case e.config.DirectReceives:
			t := e.receives.posted.first
			t.result.describe(c)
			e.finish(t, nil)
		default:
			in.arrivals[in.slot(in.held)] = *c
			in.held++
		}
	}
	e.moveWork()
}

// retire finishes the sends up to the one with the given ID.
func (e *Endpoint) retire(id uint64) {
	for ; e.retired < id; e.retired++ {
		t := e.sends.posted.first
		if t.op == verbs.OpRead {
			e.reads--
		}
		e.unproven = t.op != verbs.OpRead && t.op != verbs.OpFlush
		t.result.Len = t.memory.Len
		e.finish(t, nil)
	}
}

// fail ends the endpoint, and with it all work. Messages in the inbox stay.
func (e *Endpoint) fail(err error) {
	if e.err != nil {
		return
	}
	e.err = err
	e.driver.Stop()
	e.qp.Close()
	e.abandon(&e.sends.posted, err)
	e.abandon(&e.receives.posted, err)
	e.moveWork()

	e.binder.Close()
	e.memory.Domain().RemoveFence((*endpointFence)(e))
	if e.inbox.region != nil {
		_ = e.inbox.region.Close() // the endpoint has its error already
	}
	if e.pace != nil {
		e.pace.timer.Stop()
	}
	for i := range e.watches {
		e.watches[i].end()
	}
}
