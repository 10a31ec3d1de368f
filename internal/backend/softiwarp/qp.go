package softiwarp

import (
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/spin"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A qp is a queue pair on one TCP connection. Its locks nest in the order rx.mu,
// tx.mu, mu.
type qp struct {
	provider Provider
	options  verbs.Options
	caps     verbs.Caps
	domain   *softmem.Domain
	path     provider.Path
	// awaited is what the handshake waits for an answer to, for its error.
	awaited string

	// These are fixed once isOpen is set.
	sock   socket
	info   verbs.Info
	layout layout
	terms  terms
	isOpen atomic.Bool

	rx    receiver
	tx    sender
	watch watchdog // under tx.mu

	mu           sync.Mutex
	recvs, sinks bufferQueue
	completions  ring[verbs.Completion]
	cause        error
	// abort ends the handshake in progress.
	abort func()

	ready       atomic.Bool // there are completions
	failed      atomic.Bool // there is a cause
	heard       atomic.Bool // an FPDU has arrived
	interrupted atomic.Bool
	parked      atomic.Bool   // Wait is, or is about to be, parked on the socket
	opening     chan struct{} // wakes a Wait that came before the socket
	try         func(uintptr) bool
	skips       int        // polls since the socket was read
	waiting     sync.Mutex // held around sock.await
}

func (p Provider) newQP(cfg verbs.QPConfig) (*qp, error) {
	if err := p.config.validate(); err != nil {
		return nil, err
	}
	domain, err := softmem.Use(cfg.Domain)
	if err != nil {
		return nil, err
	}
	q := &qp{
		provider: p, options: cfg.Options, domain: domain, layout: layout{maxPayload: p.config.maxPayload()},
		opening: make(chan struct{}, 1),
		caps: verbs.Caps{
			Limits: verbs.Limits{
				SendDepth: min(max(cfg.SendDepth, 1), maxQueueDepth), RecvDepth: min(max(cfg.RecvDepth, 1), maxQueueDepth),
				MaxSegments: maxSegments, MaxReadSegments: maxSegments,
				MaxInline: maxInline, MaxMessage: maxMessage,
			},
			Features: verbs.Features{Invalidate: true, Unregistered: true, RealTime: true},
			Quirks:   verbs.Quirks{EarlyCompletion: true},
		},
	}
	q.try, q.tx.flusher = q.tryReceive, q.flush
	return q, nil
}

// Caps implements verbs.QP.
func (q *qp) Caps() verbs.Caps { return q.caps }

// Domain implements verbs.QP.
func (q *qp) Domain() verbs.Domain { return q.domain }

// Info implements verbs.QP.
func (q *qp) Info() verbs.Info {
	if !q.isOpen.Load() {
		return verbs.Info{}
	}
	return q.info
}

// PostRecv implements verbs.QP.
func (q *qp) PostRecv(wrs []verbs.RecvWR) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.cause != nil {
		return q.cause
	}
	if n := q.recvs.buffers.n + len(wrs); n > q.caps.RecvDepth {
		return fmt.Errorf("%d receives posted, over the queue's depth of %d", n, q.caps.RecvDepth)
	}
	q.recvs.buffers.reserve(len(wrs))
	q.recvs.pieces.reserve(len(wrs))
	for i := range wrs {
		q.recvs.push(wrs[i].ID, wrs[i].Segments)
	}
	return nil
}

func (q *qp) complete(c verbs.Completion) {
	q.mu.Lock()
	if q.cause == nil {
		if q.completions.push(c); q.completions.n == 1 {
			q.ready.Store(true)
		}
	}
	q.mu.Unlock()
}

// collect returns completions, or the cause of failure once there are no more.
func (q *qp) collect(cs []verbs.Completion) (int, error) {
	failed := q.failed.Load()
	if failed {
		q.release()
	} else if !q.ready.Load() {
		return 0, nil
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.completions.n == 0 && failed {
		return 0, q.cause
	}
	n := min(len(cs), q.completions.n)
	for i := range n {
		cs[i] = q.completions.pop()
	}
	if q.completions.n == 0 {
		q.ready.Store(false)
	}
	return n, nil
}

// Poll implements verbs.QP.
func (q *qp) Poll(cs []verbs.Completion) (int, error) {
	if q.isOpen.Load() && q.inputDue() {
		q.receive()
	}
	return q.collect(cs)
}

// inputDue reports whether to read the socket. Completions at hand come first,
// but not for ever: an owner that keeps making its own must not starve the peer.
func (q *qp) inputDue() bool {
	const patience = 8
	if q.skips++; q.ready.Load() && q.skips < patience {
		return false
	}
	q.skips = 0
	return true
}

// Wait implements verbs.QP.
func (q *qp) Wait(cs []verbs.Completion) (int, error) {
	if q.options.BusyPoll > 0 && q.isOpen.Load() {
		q.spin()
	}
	for {
		switch {
		case q.ready.Load() || q.failed.Load():
			return q.Poll(cs)
		case q.interrupted.Load():
			n, err := q.Poll(cs)
			if n == 0 {
				q.interrupted.Store(false)
			}
			return n, err
		case q.isOpen.Load():
			q.skips = 0
			q.park()
		default:
			<-q.opening
		}
	}
}

func (q *qp) park() {
	q.waiting.Lock()
	q.sock.await(q.try)
	q.parked.Store(false)
	q.waiting.Unlock()
}

// tryReceive reports whether Wait has reason not to park.
func (q *qp) tryReceive(uintptr) bool {
	q.parked.Store(false)
	if !q.receive() {
		return true
	}
	q.parked.Store(true)
	return q.eventful()
}

func (q *qp) eventful() bool { return q.ready.Load() || q.failed.Load() || q.interrupted.Load() }

// spin polls until something happens or the time for that is up.
func (q *qp) spin() {
	var loop spin.Loop
	for start := time.Now(); !q.eventful(); {
		if q.skips = 0; q.receive() {
			if time.Since(start) >= q.options.BusyPoll {
				return
			}
			loop.Yield()
		}
	}
}

// wakeWaiter makes a parked Wait look again at what the caller has changed.
func (q *qp) wakeWaiter() {
	if q.parked.Load() && q.parked.Swap(false) {
		q.sock.wake()
	}
}

// Interrupt implements verbs.QP.
func (q *qp) Interrupt() {
	q.interrupted.Store(true)
	q.wakeWaiter()
	signal(q.opening)
}

func (q *qp) failure() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.cause
}

// Close implements verbs.QP.
func (q *qp) Close() error {
	q.fail(net.ErrClosed)
	q.mu.Lock()
	q.cause, q.completions = net.ErrClosed, ring[verbs.Completion]{}
	q.mu.Unlock()
	q.release()
	return nil
}
