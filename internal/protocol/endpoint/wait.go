package endpoint

import (
	"context"
	"errors"

	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint/regions"
)

// Poll fills cs with the completions of posted work that are ready, and returns
// their number. After the last completion of an endpoint that has ended, it
// returns the cause. It releases the lock while it polls the queue pair.
func (e *Endpoint) Poll(cs []Completion) (int, error) {
	e.driver.Lock()
	defer e.driver.Unlock()
	if e.open && e.completed.n == 0 {
		e.driver.StopBackgroundPolling()
		e.driver.Poll()
	}
	return e.reportMayUnlock("poll", cs)
}

// Wait is like Poll, but waits until there is a completion or ctx ends. It releases
// the lock while it waits.
func (e *Endpoint) Wait(ctx context.Context, cs []Completion) (int, error) {
	e.driver.Lock()
	defer e.driver.Unlock()
	if len(cs) == 0 {
		return 0, e.opError("wait", errors.New("no room for a completion"))
	}
	if !e.open && !e.closed {
		return 0, e.opError("wait", errNotOpen)
	}
	ready := e.await(ctx, func() bool { return e.completed.n > 0 || e.noMoreCompletions() })
	if !ready {
		return 0, e.opError("wait", e.config.ContextError(ctx.Err()))
	}
	return e.reportMayUnlock("wait", cs)
}

// noMoreCompletions reports whether all work has finished for good. That can be so
// while Close is still waiting for the peer.
func (e *Endpoint) noMoreCompletions() bool {
	return e.err != nil || (e.closed && !e.stopping && e.receives.len() == 0)
}

// reportMayUnlock moves the results of completed tasks to cs.
func (e *Endpoint) reportMayUnlock(op string, cs []Completion) (int, error) {
	if e.completed.n == 0 && e.noMoreCompletions() {
		return 0, e.opError(op, e.endedErr())
	}
	n := min(len(cs), e.completed.n)
	var unused regions.Unused
	for i := range n {
		t := e.completed.first
		e.completed.remove(t)
		cs[i] = t.result
		e.retire(t, &unused)
	}
	e.deregisterMayUnlock(unused)
	return n, nil
}

// waiters describes the goroutines that are blocked in await.
type waiters struct {
	count int
	// needWake means that a task has finished during the current dispatchAndWake.
	needWake bool
	watches  [4]contextWatch
}

// A contextWatch wakes the waiters when a context ends. Setting one up allocates,
// and callers tend to pass the same context again, so it is kept after the wait.
type contextWatch struct {
	done  <-chan struct{} // identifies the context, and is nil if the watch is empty
	stop  func() bool
	users int
}

func (w *contextWatch) clear() {
	if w.done != nil {
		w.stop()
		w.done = nil
		w.stop = nil
	}
}

// await polls the queue pair until ready returns true, and returns false if ctx
// ends first. It releases the lock while it waits.
func (e *Endpoint) await(ctx context.Context, ready func() bool) bool {
	if ready() {
		return true
	}
	if ctx.Done() != nil {
		w := e.watch(ctx)
		if w != nil {
			w.users++
			defer func() { w.users-- }()
		} else {
			stop := context.AfterFunc(ctx, e.contextEnded)
			defer stop()
		}
	}
	e.waiters.count++
	for !ready() && ctx.Err() == nil {
		e.driver.Wait()
	}
	e.waiters.count--
	return ready()
}

// watch returns a watch on ctx, or nil if all are in use for other contexts.
func (e *Endpoint) watch(ctx context.Context) *contextWatch {
	var unused *contextWatch
	for i := range e.waiters.watches {
		w := &e.waiters.watches[i]
		if w.done == ctx.Done() {
			return w
		}
		// An empty watch is preferred to one whose context may be passed again.
		if w.users == 0 && (unused == nil || unused.done != nil) {
			unused = w
		}
	}
	if unused != nil {
		unused.clear()
		unused.done = ctx.Done()
		unused.stop = context.AfterFunc(ctx, e.contextEnded)
	}
	return unused
}

// contextEnded makes the waiters check their contexts. It takes the lock.
func (e *Endpoint) contextEnded() {
	e.driver.Lock()
	defer e.driver.Unlock()
	if e.waiters.count > 0 {
		e.driver.Wake()
	}
}
