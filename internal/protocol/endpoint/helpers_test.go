package endpoint

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const failureTimeout = 5 * time.Second

// A fakeQP records what is posted, and completes only what a test tells it to.
type fakeQP struct {
	caps      verbs.Caps
	readDepth int
	delivery  verbs.Delivery
	domain    slowDomain
	// closing is passed by Close.
	closing gate
	// onSend, if not nil, is called for each request, and an error fails the post.
	onSend func(verbs.SendWR) error

	completions chan verbs.Completion
	interrupt   chan struct{}
	failed      chan struct{}

	mu       sync.Mutex
	sends    []verbs.SendWR
	receives [][]byte // the posted buffers that no message has filled
	err      error
}

// A gate makes calls wait, as a device may.
type gate struct{ opened atomic.Pointer[chan struct{}] }

// shut makes pass wait until the result is called.
func (g *gate) shut() (open func()) {
	opened := make(chan struct{})
	g.opened.Store(&opened)
	return sync.OnceFunc(func() { close(opened) })
}

func (g *gate) pass() {
	if opened := g.opened.Load(); opened != nil {
		<-*opened
	}
}

// A slowDomain counts its regions, and has a gate for making and for closing them.
type slowDomain struct {
	softmem.Domain
	registering, deregistering gate
	regions                    atomic.Int64
}

func (d *slowDomain) Register(buf []byte, access verbs.Access) (*verbs.Region, error) {
	d.registering.pass()
	r, err := d.Domain.Register(buf, access)
	if err != nil {
		return nil, err
	}
	d.regions.Add(1)
	deregister := r.Close
	once := sync.OnceValue(func() error {
		d.regions.Add(-1)
		return deregister()
	})
	r.Close = func() error {
		d.deregistering.pass()
		return once()
	}
	return r, nil
}

func newFakeQP() *fakeQP {
	return &fakeQP{
		caps: verbs.Caps{
			Limits:   verbs.Limits{SendDepth: 16, RecvDepth: 2, MaxSegments: 2, MaxReadSegments: 2, MaxMessage: 1 << 20},
			Features: verbs.Features{Immediate: true, Unregistered: true},
		},
		readDepth:   2,
		completions: make(chan verbs.Completion, 1024),
		interrupt:   make(chan struct{}, 1),
		failed:      make(chan struct{}),
	}
}

func (q *fakeQP) Caps() verbs.Caps     { return q.caps }
func (q *fakeQP) Domain() verbs.Domain { return &q.domain }
func (q *fakeQP) Info() verbs.Info     { return verbs.Info{InitiatorDepth: q.readDepth} }

func (q *fakeQP) Delivery() verbs.Delivery { return q.delivery }

func (q *fakeQP) PostSend(requests []verbs.SendWR) error {
	for _, r := range requests {
		r.Segments = nil // the contract does not let a queue pair keep them
		q.mu.Lock()
		q.sends = append(q.sends, r)
		q.mu.Unlock()
		if q.onSend == nil {
			continue
		}
		if err := q.onSend(r); err != nil {
			return err
		}
	}
	return nil
}

func (q *fakeQP) PostRecv(requests []verbs.RecvWR) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range requests {
		q.receives = append(q.receives, r.Segments[0].Buf)
	}
	return nil
}

func (q *fakeQP) Poll(cs []verbs.Completion) (int, error) {
	n := min(len(cs), len(q.completions))
	for i := range n {
		cs[i] = <-q.completions
	}
	if n > 0 {
		return n, nil
	}
	return 0, q.failure()
}

func (q *fakeQP) Wait(cs []verbs.Completion) (int, error) {
	select {
	case cs[0] = <-q.completions:
		return 1, nil
	case <-q.failed:
		return q.Poll(cs)
	case <-q.interrupt:
		return 0, nil
	}
}

func (q *fakeQP) Interrupt() {
	select {
	case q.interrupt <- struct{}{}:
	default:
	}
}

func (q *fakeQP) Close() error {
	q.closing.pass()
	q.fail(net.ErrClosed)
	return nil
}

func (q *fakeQP) fail(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.err == nil {
		q.err = err
		close(q.failed)
	}
}

func (q *fakeQP) failure() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.err
}

// complete finishes the sends up to and including the one with the given ID.
func (q *fakeQP) complete(id uint64) { q.completions <- verbs.Completion{ID: id, Op: verbs.OpSend} }

// autoComplete makes each signaled request of the given kinds finish at once.
func (q *fakeQP) autoComplete(ops ...verbs.Op) *fakeQP {
	q.onSend = func(r verbs.SendWR) error {
		if r.Flags&verbs.Signaled != 0 && slices.Contains(ops, r.Op) {
			q.complete(r.ID)
		}
		return nil
	}
	return q
}

// deliver puts a message in the oldest posted buffer.
func (q *fakeQP) deliver(message string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := copy(q.receives[0], message)
	q.receives = q.receives[1:]
	q.completions <- verbs.Completion{Op: verbs.OpRecv, Len: uint32(n)}
}

func (q *fakeQP) postedSends() []verbs.SendWR {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Clone(q.sends)
}

func (q *fakeQP) postedOps() (ops []verbs.Op) {
	for _, r := range q.postedSends() {
		ops = append(ops, r.Op)
	}
	return ops
}

func (q *fakeQP) postedReceives() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.receives)
}

// newEndpoint returns an endpoint on qp that has not been started.
func newEndpoint(t *testing.T, qp verbs.QP, cfg Config) *Endpoint {
	cfg.ContextError = func(err error) error { return fmt.Errorf("context ended: %w", err) }
	e := New(qp, cfg)
	t.Cleanup(func() { require.NoError(t, e.Abort()) })
	if !cfg.DirectReceives {
		require.NoError(t, e.OpenInbox(64))
	}
	return e
}

// start returns an open endpoint on qp.
func start(t *testing.T, qp verbs.QP) *Endpoint {
	e := newEndpoint(t, qp, Config{})
	e.Start(Connection{FailureTimeout: failureTimeout})
	return e
}

// repeat returns n copies of w, with the IDs 0 to n-1.
func repeat(w Work, n int) []Work {
	works := make([]Work, n)
	for i := range works {
		works[i] = w
		works[i].ID = uint64(i)
	}
	return works
}

// collect waits for n completions.
func collect(t *testing.T, e *Endpoint, n int) []Completion {
	t.Helper()
	cs := make([]Completion, n)
	for got := 0; got < n; {
		more, err := e.Wait(t.Context(), cs[got:])
		require.NoError(t, err)
		got += more
	}
	return cs
}

// do runs w, and gives up after a second.
func do(t *testing.T, e *Endpoint, w Work) Completion {
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	return e.Do(ctx, &w, w.More)
}
