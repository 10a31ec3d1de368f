package endpoint

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// maxOutstanding bounds the work that has been accepted and not yet reported.
const maxOutstanding = 1 << 20

var (
	errNotOpen        = errors.New("cannot wait during EndpointConfig.Prepare: the connection is not open")
	errDirectReceives = errors.New("with EndpointConfig.DirectReceives, receives are made with Post")
	errPostedCanceled = fmt.Errorf("posted work was cancelled, which ended the endpoint: %w", net.ErrClosed)
)

// Do runs one piece of work and waits for it. The local memory is w.Buf followed by
// more. That list is passed apart from w so that it can stay on the caller's stack.
// Do releases the lock while it waits.
func (e *Endpoint) Do(ctx context.Context, w *Work, more [][]byte) Completion {
	e.driver.Lock()
	defer e.driver.Unlock()
	switch {
	case w.Op == OpReceive && e.config.DirectReceives:
		return e.failed(w, errDirectReceives)
	case !e.open && !e.closed:
		return e.failed(w, errNotOpen)
	case ctx.Err() != nil:
		return e.failed(w, e.config.ContextError(ctx.Err()))
	}
	t, err := e.newTaskMayUnlock(w, more, toCaller)
	if err != nil {
		return e.failed(w, err)
	}
	if ctx.Err() != nil { // it ended while the memory was being registered
		e.discardMayUnlock(t)
		return e.failed(w, e.config.ContextError(ctx.Err()))
	}
	e.enqueue(t)
	e.dispatchAndWake()

	finished := e.await(ctx, t.finished)
	if !finished && t.list == &e.sends.posted {
		// Cancelling posted work ends the endpoint, so first see whether its
		// completion has just arrived.
		e.driver.Poll()
	}
	if !t.finished() {
		e.cancelMayUnlock(t)
		return e.failed(w, e.config.ContextError(ctx.Err()))
	}
	c := t.result
	e.retireMayUnlock(t)
	return c
}

// failed returns the completion of work that has failed with err.
func (e *Endpoint) failed(w *Work, err error) Completion {
	return Completion{ID: w.ID, Op: w.Op, Err: e.opError(w.Op.String(), err)}
}

// cancelMayUnlock makes sure that an unfinished task of Do no longer uses its memory.
func (e *Endpoint) cancelMayUnlock(t *task) {
	switch {
	case t.list != &e.sends.posted:
		e.withdraw(t)
		e.dispatchAndWake() // t may have held back the work behind it
	case t.op == verbs.OpFlush:
		t.reportTo = toNobody // it has no memory, so it can be left to finish
		return
	default:
		e.failMayUnlock(errPostedCanceled) // only closing the queue pair stops posted work
	}
	e.discardMayUnlock(t)
}

// discardMayUnlock frees a task that is on no list, and reports nothing.
func (e *Endpoint) discardMayUnlock(t *task) {
	e.mapper.Unmap(&t.memory, 0)
	e.retireMayUnlock(t)
}

// Post starts all of works without waiting for the peer. If it returns an error, it
// has started none of them. It releases the lock while it registers memory.
func (e *Endpoint) Post(works []Work) error {
	e.driver.Lock()
	defer e.driver.Unlock()
	batch := e.spareBatch
	e.spareBatch = nil
	if batch == nil {
		batch = new(taskList)
	}
	err := e.fillBatchMayUnlock(batch, works)
	for batch.first != nil {
		t := batch.first
		batch.remove(t)
		if err != nil {
			e.discardMayUnlock(t)
		} else {
			e.enqueue(t)
		}
	}
	e.spareBatch = batch
	e.dispatchAndWake()
	return e.opError("post", err)
}

// fillBatchMayUnlock adds a task to batch for each of works, up to the first that fails.
func (e *Endpoint) fillBatchMayUnlock(batch *taskList, works []Work) error {
	for i := range works {
		t, err := e.newTaskMayUnlock(&works[i], works[i].More, toPoll)
		if err != nil {
			if len(works) > 1 && e.endedErr() == nil {
				err = fmt.Errorf("work %d of %d: %w", i+1, len(works), err)
			}
			return err
		}
		batch.push(t)
	}
	return nil
}

// newTaskMayUnlock checks w and maps its memory. The task that it returns is on no list.
func (e *Endpoint) newTaskMayUnlock(w *Work, more [][]byte, reportTo recipient) (*task, error) {
	if err := e.check(w); err != nil {
		return nil, err
	}
	t := e.tasks.get(w, more, reportTo)
	if w.Op == OpReceive && !e.config.DirectReceives {
		return t, nil // it is filled from the inbox, so the queue pair never sees its memory
	}
	err := verbs.CheckSize("message", t.memory.Len, e.limits.MaxMessage)
	if err == nil && e.err == nil {
		err = verbs.AtStage(verbs.StageMemory, e.mapper.MapMayUnlock(&t.memory, t.op))
		if refusal := e.refusal(); refusal != nil { // the endpoint has ended meanwhile
			err = refusal
		}
	}
	if err != nil {
		e.discardMayUnlock(t)
		return nil, err
	}
	return t, nil
}

// refusal returns the reason why no work is accepted any more, or nil.
func (e *Endpoint) refusal() error {
	if !e.closed && e.inbox.unread > 0 {
		return nil // messages can still be received after a failure
	}
	return e.endedErr()
}

// check returns the reason why w cannot be accepted, or nil.
func (e *Endpoint) check(w *Work) error {
	if err := e.refusal(); err != nil {
		return err
	}
	switch {
	case !w.Op.valid():
		return fmt.Errorf("%w: %v is no kind of work", os.ErrInvalid, w.Op)
	case w.HasImmediate && w.Op != OpSend && w.Op != OpWrite:
		return fmt.Errorf("%w: a %v has no immediate data", os.ErrInvalid, w.Op)
	case w.HasImmediate && !e.limits.Immediate:
		return fmt.Errorf("%w: this connection has no immediate data", errors.ErrUnsupported)
	case w.Op == OpFlush && (w.Buf != nil || w.More != nil):
		return fmt.Errorf("%w: a flush has no memory", os.ErrInvalid)
	case w.Op != OpReceive && !e.open:
		return errors.New("only receives can be posted during EndpointConfig.Prepare")
	case w.Op == OpRead && e.limits.InitiatorDepth == 0:
		return fmt.Errorf("%w: the handshake allowed this end no RDMA Reads", errors.ErrUnsupported)
	case e.tasks.inUse == maxOutstanding:
		return fmt.Errorf("%d works are outstanding, which is the limit; collect their completions", maxOutstanding)
	}
	return nil
}
