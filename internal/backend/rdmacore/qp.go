//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A qpState is how far a queue pair has got towards its end. It only increases.
type qpState = uint32

const (
	qpRunning qpState = iota
	// qpFailing means that the cause is set, so no new request reaches the queues.
	qpFailing
	// qpStopped means that no buffer will be touched and no completion added.
	qpStopped
)

// A queuePair implements verbs.QP and verbs.ActiveQP.
//
// It ends in one way, whatever the reason: a cause is set, and then teardown saves
// the last completions and frees every kernel object.
//
// The lock order is mu, pollMu, sendMu, recvMu, causeMu.
type queuePair struct {
	dev     *device
	domain  *domain
	caps    verbs.Caps
	options verbs.Options
	timers  qos.Timers
	traits  verbs.Traits
	// timesSends means that the watchdog, and not only the device, limits the wait for a Send.
	timesSends bool
	qp         *ffi.QP
	cq         *completionQueue

	// mu guards this group of fields. It is held during the handshake's calls, and
	// during no foreign call once the connection is open, but for the watchdog's poll.
	mu   sync.Mutex
	id   *cmID // nil until a request is accepted
	info verbs.Info
	// handshakeStarted means that the request or the acceptance has been sent.
	handshakeStarted bool
	// connectCall is an rdma_connect that may still be waiting for TCP, or nil.
	connectCall   *backgroundConnect
	watchdog      watchdog
	watchdogTimer *time.Timer
	query         transportQuery
	delivery      deliveryState
	// startTimer drives the workarounds for the start of a connection.
	startTimer *time.Timer

	pollMu sync.Mutex
	poller

	sendMu sync.Mutex
	sender

	recvMu sync.Mutex
	receiver

	causeMu sync.Mutex
	cause   error
	// causeFinal means that the cause may no longer be replaced. The errors that
	// follow come from teardown's own flush.
	causeFinal bool

	state atomic.Uint32 // a qpState
	// closed is set by Close, which may be called in any state.
	closed atomic.Bool
	// done is closed when teardown returns.
	done chan struct{}
	// releaseDomain drops the references that let the owner of a failed queue pair
	// go on using its domain. Only the first call does anything.
	releaseDomain func()
}

// newQueuePair makes a queue pair for id. The caller still owns id.
func (p *Provider) newQueuePair(id *cmID, cfg verbs.QPConfig) (*queuePair, error) {
	d := id.dev
	port, err := d.cachedPort(int(id.raw.Port))
	if err != nil {
		return nil, err
	}
	q := &queuePair{
		dev:     d,
		caps:    capsFor(cfg, &d.limits, &d.quirks, d.iwarp),
		options: cfg.Options,
		traits:  p.Traits(),
		done:    make(chan struct{}),
	}
	q.caps.MaxMessage = maxMessage(&port)
	q.caps.MemoryLimit = memoryLimit()
	q.timers, q.info.Unapplied = effectiveTimers(cfg.Options, p.network, &d.quirks)
	// A user who asks for longer timers than the failure timeout gets them.
	q.timesSends = cfg.Credited && q.timers.QP.GiveUp() <= q.timers.Patience(cfg.Timeout())
	q.domain, err = d.acquireDomain(cfg.Domain)
	if err != nil {
		return nil, err
	}
	if err := q.init(id); err != nil {
		q.free()
		return nil, err
	}
	if err := q.register(); err != nil {
		return nil, err
	}
	return q, nil
}

// register lets the device's events and its removal end q. If it fails, q is closed.
func (q *queuePair) register() error {
	q.dev.setAsyncHandler(q, ffi.AddressOf(q.qp), q.cq.cq)
	err := q.dev.addResource(q)
	if err != nil {
		_ = q.Close() // and not free, because an event may already have started teardown
	}
	return err
}

// init creates the kernel objects. If it fails, the caller calls free.
func (q *queuePair) init(id *cmID) (err error) {
	d := q.dev
	q.cq, err = d.newCompletionQueue(completionsFor(&q.caps))
	if err != nil {
		return err
	}
	q.qp, err = d.createQP(q.domain.pd, q.cq.cq, &q.caps)
	if err != nil {
		return err
	}
	if err := d.transition(q.qp, id, ffi.StateInit, nil); err != nil {
		return err
	}
	q.sends.init(q.caps.SendDepth)
	q.sendCall = d.hotCall(ffi.PostSendCall(d.ctx, q.qp, &q.badSend))
	q.recvCall = d.hotCall(ffi.PostRecvCall(d.ctx, q.qp, &q.badRecv))
	q.shouldWakeFunc = q.shouldWake

	if err := q.domain.retain(); err != nil {
		return err
	}
	q.releaseDomain = sync.OnceFunc(func() {
		q.domain.release()
		d.dropResource(q)
	})
	return nil
}

// takeID makes q the owner of id, unless q has failed.
func (q *queuePair) takeID(id *cmID) error {
	return q.ifRunning(func() error {
		q.id = id
		id.notifyOnEnd(q.fail)
		return nil
	})
}

// ifRunning calls f with q.mu held, or returns the cause if q has failed. teardown
// takes q.mu first, so f may use the kernel objects.
func (q *queuePair) ifRunning(f func() error) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.failed() {
		return q.err()
	}
	return f()
}

// detectionTime returns the longest that a dead peer goes unnoticed, provided that a live
// one would answer probes.
func (q *queuePair) detectionTime() time.Duration {
	return detectionTime(q.timers, q.options.Timeout(), q.timesSends, &q.dev.quirks)
}

func (q *queuePair) Caps() verbs.Caps     { return q.caps }
func (q *queuePair) Domain() verbs.Domain { return q.domain }

func (q *queuePair) Info() verbs.Info {
	q.mu.Lock()
	defer q.mu.Unlock()
	info := q.info
	if q.opened.Load() && !q.peerAnswersProbes() {
		info.DetectionTime = 0
	}
	info.Unapplied = slices.Clone(info.Unapplied)
	return info
}

func (q *queuePair) handleAsyncEvent(kind uint32) {
	if kind == ffi.AsyncCommEstablish {
		go q.notifyEstablished()
		return
	}
	if err := asyncError(kind, &q.dev.quirks); err != nil {
		q.fail(err)
	}
}
