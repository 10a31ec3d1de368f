package endpoint

import (
	"context"
	"errors"
	"fmt"
	"net"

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
	t, err := e.newTask(w, more, toCaller)
	if err != nil {
		return e.failed(w, err)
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
		e.cancel(t)
		return e.failed(w, e.config.ContextError(ctx.Err()))
	}
	c := t.result
	e.tasks.put(t)
	return c
}

// failed returns the completion of work that has failed with err.
func (e *Endpoint) failed(w *Work, err error) Completion {
	return Completion{ID: w.ID, Op: w.Op, Err: e.opError(w.Op.String(), err)}
}

// cancel makes sure that an unfinished task of Do no longer uses its memory.
func (e *Endpoint) cancel(t *task) {
	if t.list != &e.sends.posted {
		e.withdraw(t)
		e.dispatchAndWake() // t may have held back the work behind it
		return
	}
	t.reportTo = toNobody
	// Only closing the queue pair stops posted work. A flush has no memory, so it
	// can be left to finish.
	if t.op != verbs.OpFlush {
		e.fail(errPostedCanceled)
	}
}

// Post starts all of works without waiting. If it returns an error, it has started
// none of them.
func (e *Endpoint) Post(works []Work) error {
	e.driver.Lock()
	defer e.driver.Unlock()
	for i := range works {
		t, err := e.newTask(&works[i], works[i].More, toPoll)
		if err != nil {
			for e.batch.first != nil {
				e.withdraw(e.batch.first)
			}
			if len(works) > 1 && e.endedErr() == nil {
				err = fmt.Errorf("work %d of %d: %w", i+1, len(works), err)
			}
			return e.opError("post", err)
		}
		e.batch.push(t)
	}
	for e.batch.first != nil {
		t := e.batch.first
		e.batch.remove(t)
		e.enqueue(t)
	}
	e.dispatchAndWake()
	return nil
}

// newTask checks w and maps its memory. The task that it returns is on no list.
func (e *Endpoint) newTask(w *Work, more [][]byte, reportTo recipient) (*task, error) {
	if err := e.check(w); err != nil {
		return nil, err
	}
	t := e.tasks.get(w, more, reportTo)
	if w.Op == OpReceive && !e.config.DirectReceives {
		return t, nil // it is filled from the inbox, so the queue pair never sees its memory
	}
	err := verbs.CheckSize("message", t.memory.Len, e.limits.MaxMessage)
	if err == nil && e.err == nil {
		err = verbs.AtStage(verbs.StageMemory, e.mapper.Map(&t.memory, t.op))
	}
	if err != nil {
		e.mapper.Unmap(&t.memory, 0)
		e.tasks.put(t)
		return nil, err
	}
	return t, nil
}

// check returns the reason why w cannot be accepted, or nil.
func (e *Endpoint) check(w *Work) error {
	switch {
	case e.closed:
		return net.ErrClosed
	case e.err != nil && e.inbox.unread == 0: // messages can still be received after a failure
		return e.err
	case !w.Op.valid():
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
	case e.tasks.inUse == maxOutstanding:
		return fmt.Errorf("%d works are outstanding, which is the limit; collect their completions", maxOutstanding)
	}
	return nil
}
