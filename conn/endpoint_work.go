package conn

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An Op is a kind of [Work].
type Op uint8

// The kinds of work. Each does what the method of [Endpoint] with its name does.
const (
	OpSend Op = iota + 1
	OpReceive
	OpWrite
	OpRead
	OpFlush
)

var opNames = [...]string{OpSend: "send", OpReceive: "receive", OpWrite: "write", OpRead: "read", OpFlush: "flush"}

// String returns a name such as "send".
func (op Op) String() string {
	if op < OpSend || op > OpFlush {
		return "Op(" + strconv.Itoa(int(op)) + ")"
	}
	return opNames[op]
}

// Work is one operation of an [Endpoint].
type Work struct {
	// ID is the caller's own, and comes back in the Completion.
	ID uint64
	Op Op
	// Buf, followed by the slices of More, is the local memory. The list More
	// itself is not kept.
	Buf  []byte
	More [][]byte
	// Remote is where an OpWrite goes, or an OpRead comes from.
	Remote Remote
	// Immediate goes with an OpSend or an OpWrite if HasImmediate is set. Such
	// a Write takes one of the peer's receives, as a message does.
	Immediate    uint32
	HasImmediate bool
}

// A Completion is the outcome of one [Work], whose memory is the caller's again.
type Completion struct {
	// ID and Op are the Work's.
	ID uint64
	Op Op
	// Len is the number of bytes that left the local memory, or arrived in it.
	Len int
	// Err is why the work failed. It may have had some or all of its effect.
	Err error

	// The rest is for OpReceive.

	// Immediate came with the message if HasImmediate is set.
	Immediate    uint32
	HasImmediate bool
	// Written is the size of the peer's RDMA Write, if that is what brought the
	// immediate data. Len is then 0.
	Written int
	// Invalidated, unless 0, is the key of an [Exposure] that the message revoked.
	Invalidated uint32
}

// maxOutstanding bounds the work that an endpoint has taken and not reported.
const maxOutstanding = 1 << 20

var (
	errNotOpen        = errors.New("cannot wait during EndpointConfig.Prepare: the connection is not open")
	errDirectReceives = errors.New("with EndpointConfig.DirectReceives, receives are made with Post")
	errAbandoned      = fmt.Errorf("posted work was cancelled, which ended the endpoint: %w", net.ErrClosed)
)

// Do does one piece of work and waits for it. The error is the Completion's too.
//
// If ctx ends while the work still waits for room in a queue, or for a message
// to receive, it is withdrawn and the endpoint carries on. A Send, Write or Read
// that has been posted to the device cannot be withdrawn, so the endpoint is
// ended, as [Endpoint.Err] then reports. Either way Do's error matches ctx's, and it
// returns only once the work's memory is out of use.
func (e *Endpoint) Do(ctx context.Context, w Work) (Completion, error) {
	c := e.do(ctx, &w, w.More)
	return c, c.Err
}

// do takes w.More apart from w, so that a caller's list of slices can stay on its stack.
func (e *Endpoint) do(ctx context.Context, w *Work, more [][]byte) Completion {
	e.driver.Lock()
	defer e.driver.Unlock()
	failed := func(err error) Completion { return Completion{ID: w.ID, Op: w.Op, Err: e.opError(w.Op.String(), err)} }
	switch {
	case w.Op == OpReceive && e.config.DirectReceives:
		return failed(errDirectReceives)
	case !e.open && !e.closed:
		return failed(errNotOpen)
	case ctx.Err() != nil:
		return failed(&cutShort{ctx.Err()})
	}
	t, err := e.admit(w, more, forCaller)
	if err != nil {
		return failed(err)
	}
	e.queueOf(t).waiting.push(t)
	e.advance()

	if !e.await(ctx, t.finished) && t.list == &e.sends.posted {
		e.driver.Poll() // the endpoint may yet be spared
	}
	switch {
	case t.finished():
		c := t.result
		e.recycle(t)
		return c
	case t.list != &e.sends.posted:
		e.withdraw(t)
		e.advance()
	case w.Op == OpFlush:
		t.audience = forNobody
	default:
		t.audience = forNobody
		e.fail(errAbandoned)
	}
	return failed(&cutShort{ctx.Err()})
}

// Post starts works without waiting, and does not keep the list. It takes all of
// them or, with an error, none. Each then gets one [Completion], from
// [Endpoint.Wait] or [Endpoint.Poll], even if the endpoint fails or is closed.
// Receives complete in the order given, and so does all other work.
//
// At most 1,048,576 works can be outstanding. Once the endpoint has had as many
// as it has now, these three calls allocate nothing for memory in a [Region].
func (e *Endpoint) Post(works ...Work) error {
	e.driver.Lock()
	defer e.driver.Unlock()
	for i := range works {
		t, err := e.admit(&works[i], works[i].More, forPoll)
		if err != nil {
			for e.admitted.first != nil {
				e.withdraw(e.admitted.first)
			}
			if len(works) > 1 && e.ended() == nil {
				err = fmt.Errorf("work %d of %d: %w", i+1, len(works), err)
			}
			return e.opError("post", err)
		}
		e.admitted.push(t)
	}
	for t := e.admitted.first; t != nil; t = e.admitted.first {
		e.admitted.remove(t)
		e.queueOf(t).waiting.push(t)
	}
	e.advance()
	return nil
}

// Poll fills cs with the completions of posted work that are ready, and returns
// their number, which may be 0. After the last completion of an endpoint that has
// ended, it returns the cause.
func (e *Endpoint) Poll(cs []Completion) (int, error) {
	e.driver.Lock()
	defer e.driver.Unlock()
	if e.open && e.done.n == 0 {
		e.driver.StopBackgroundPolling()
		e.driver.Poll()
	}
	return e.report("poll", cs)
}

// Wait is [Endpoint.Poll] that waits for a completion. If ctx ends first, it
// fails with an error that matches ctx's, and the work carries on.
func (e *Endpoint) Wait(ctx context.Context, cs []Completion) (int, error) {
	e.driver.Lock()
	defer e.driver.Unlock()
	switch {
	case len(cs) == 0:
		return 0, e.opError("wait", errors.New("no room for a completion"))
	case !e.open && !e.closed:
		return 0, e.opError("wait", errNotOpen)
	case !e.await(ctx, func() bool { return e.done.n > 0 || e.over() }):
		return 0, e.opError("wait", &cutShort{ctx.Err()})
	}
	return e.report("wait", cs)
}

// over reports whether no more work will finish, even if Close is still waiting.
func (e *Endpoint) over() bool { return e.err != nil || e.closed && e.receives.len() == 0 }

func (e *Endpoint) report(op string, cs []Completion) (int, error) {
	if e.done.n == 0 && e.over() {
		return 0, e.opError(op, e.ended())
	}
	n := min(len(cs), e.done.n)
	for i := range n {
		t := e.done.first
		cs[i] = t.result
		e.done.remove(t)
		e.recycle(t)
	}
	return n, nil
}

// admit checks w, and returns it as a task that is on no list.
func (e *Endpoint) admit(w *Work, more [][]byte, a audience) (*task, error) {
	if err := e.check(w); err != nil {
		return nil, err
	}
	t := e.newTask(w, more, a)
	var err error
	if w.Op != OpReceive || e.config.DirectReceives {
		if err = verbs.CheckSize("message", t.memory.Len, e.limits.MaxMessage); err == nil && e.err == nil {
			err = verbs.AtStage(StageMemory, e.binder.Bind(&t.memory, t.op))
		}
	}
	if err != nil {
		e.binder.Release(&t.memory, 0)
		e.recycle(t)
		return nil, err
	}
	return t, nil
}

func (e *Endpoint) check(w *Work) error {
	switch {
	case e.closed, e.err != nil && e.inbox.held == 0:
		return e.ended()
	case w.Op < OpSend || w.Op > OpFlush:
		return fmt.Errorf("%v is no kind of work", w.Op)
	case w.HasImmediate && w.Op != OpSend && w.Op != OpWrite:
		return fmt.Errorf("a %v has no immediate data", w.Op)
	case w.HasImmediate && !e.limits.Immediate:
		return fmt.Errorf("%w: this connection has no immediate data", errors.ErrUnsupported)
	case w.Op == OpFlush && (w.Buf != nil || w.More != nil):
		return errors.New("a flush has no memory")
	case w.Op != OpReceive && !e.open:
		return errors.New("only receives can be posted during EndpointConfig.Prepare")
	case w.Op == OpRead && e.limits.InitiatorDepth == 0:
		return fmt.Errorf("%w: the handshake allowed this end no RDMA Reads", errors.ErrUnsupported)
	case e.outstanding == maxOutstanding:
		return fmt.Errorf("%d works are outstanding, which is the limit; collect their completions", maxOutstanding)
	}
	return nil
}

// A contextWatch wakes an endpoint when a context ends. It is kept after the
// wait, since callers tend to pass one context again and again.
type contextWatch struct {
	done  <-chan struct{}
	stop  func() bool
	users int
}

// await drives the queue pair until ready, and returns false if ctx ends first.
func (e *Endpoint) await(ctx context.Context, ready func() bool) bool {
	if ready() {
		return true
	}
	if ctx.Done() != nil {
		if w := e.watch(ctx); w != nil {
			w.users++
			defer func() { w.users-- }()
		} else {
			defer context.AfterFunc(ctx, e.wake)()
		}
	}
	for e.waiting++; !ready() && ctx.Err() == nil; {
		e.driver.Wait()
	}
	e.waiting--
	return ready()
}

// watch returns a watch on ctx, or nil if all are in use for others.
func (e *Endpoint) watch(ctx context.Context) *contextWatch {
	var spare *contextWatch
	for i := range e.watches {
		switch w := &e.watches[i]; {
		case w.done == ctx.Done():
			return w
		case w.users == 0 && (spare == nil || spare.done != nil):
			spare = w
		}
	}
	if spare != nil {
		spare.end()
		spare.done, spare.stop = ctx.Done(), context.AfterFunc(ctx, e.wake)
	}
	return spare
}

func (w *contextWatch) end() {
	if w.done != nil {
		w.stop()
		w.done, w.stop = nil, nil
	}
}

func (e *Endpoint) wake() {
	e.driver.Lock()
	defer e.driver.Unlock()
	if e.waiting > 0 {
		e.driver.Wake()
	}
}
