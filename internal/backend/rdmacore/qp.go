//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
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
	qp      *ffi.QP
	cq      *completionQueue

	// mu is held during the handshake's calls, and guards this group of fields.
	mu   sync.Mutex
	id   *cmID // nil until a request is accepted
	info verbs.Info
	// handshakeStarted means that the request or the acceptance has been sent.
	handshakeStarted bool
	// connectCall is an rdma_connect that may still be waiting for TCP, or nil.
	connectCall   *backgroundConnect
	watchdog      watchdog
	watchdogTimer *time.Timer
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
		caps:    capsFor(cfg, &d.limits, d.iwarp),
		options: cfg.Options,
		traits:  p.Traits(),
		done:    make(chan struct{}),
	}
	q.caps.Quirks.SlowRevoke = d.quirks.slowRevoke
	q.caps.MaxMessage = int(min(port.MaxMessage, 1<<31))
	q.caps.MemoryLimit = memoryLimit()
	q.timers, q.info.Unapplied = effectiveTimers(cfg.Options, p.network, &d.quirks)
	q.domain, err = d.acquireDomain(cfg.Domain)
	if err != nil {
		return nil, err
	}
	if err := q.init(id); err != nil {
		q.free()
		return nil, err
	}
	return q, nil
}

// init creates the kernel objects. If it fails, the caller calls free.
func (q *queuePair) init(id *cmID) (err error) {
	d := q.dev
	q.cq, err = d.newCompletionQueue(q.caps.SendDepth + reservedSends + q.caps.RecvDepth)
	if err != nil {
		return err
	}
	if err := q.createQP(); err != nil {
		return err
	}
	if err := d.transition(q.qp, id, ffi.StateInit, nil); err != nil {
		return err
	}
	q.sends.init(q.caps.SendDepth)
	q.sendCall = ffi.PostSendCall(d.ctx, q.qp, &q.badSend)
	q.recvCall = ffi.PostRecvCall(d.ctx, q.qp, &q.badRecv)
	q.shouldWakeFunc = q.shouldWake

	if err := q.domain.retain(); err != nil {
		return err
	}
	q.releaseDomain = sync.OnceFunc(func() {
		q.domain.release()
		d.dropResource(q)
	})
	d.setAsyncHandler(q, ffi.AddressOf(q.qp), q.cq.cq)
	if err := d.addResource(q); err != nil {
		q.releaseDomain()
		return err
	}
	return nil
}

// createQP asks for less inline data, then fewer segments, until the device agrees.
func (q *queuePair) createQP() error {
	d, caps := q.dev, &q.caps
	caps.MaxInline = min(caps.MaxInline, int(d.inlineLimit.Load()))
	requested := *caps
	for {
		attr := &ffi.QPInitAttr{
			Type:      ffi.QPTypeRC,
			SendCQ:    q.cq.cq,
			RecvCQ:    q.cq.cq,
			SendDepth: uint32(caps.SendDepth + reservedSends),
			RecvDepth: uint32(caps.RecvDepth),
			SendSGEs:  uint32(caps.MaxSegments),
			RecvSGEs:  uint32(caps.MaxSegments),
			Inline:    uint32(caps.MaxInline),
		}
		qp, errno := ffi.CreateQP(q.domain.pd, attr)
		if errno == 0 {
			q.qp = qp
			// What a device refuses with one segment, it refuses with any number.
			if caps.MaxInline < requested.MaxInline && requested.MaxSegments == 1 {
				d.inlineLimit.Store(int32(caps.MaxInline))
			}
			return nil
		}
		if errno != syscall.EINVAL || !reduceCaps(caps) {
			return d.creationError("queue pair", errno, int64(attr.SendDepth+attr.RecvDepth)*pinnedPerEntry)
		}
	}
}

// transition moves qp to state, with the attributes that the connection manager
// has for id. adjust may change them first, and may be nil.
func (d *device) transition(qp *ffi.QP, id *cmID, state uint32, adjust func(*ffi.QPAttr)) error {
	attr := &ffi.QPAttr{State: state}
	mask, errno := ffi.InitQPAttr(id.raw, attr)
	if errno == syscall.EINVAL && !d.removed() { // a rejection has just arrived
		return errPeerGaveUp
	}
	if errno != 0 {
		return d.callError("rdma_init_qp_attr", errno)
	}
	if adjust != nil {
		adjust(attr)
	}
	return d.modifyQP(qp, attr, mask)
}

func (d *device) modifyQP(qp *ffi.QP, attr *ffi.QPAttr, mask int32) error {
	switch errno := ffi.ModifyQP(qp, attr, mask); errno {
	case 0:
		return nil
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH: // RoCE looks up the neighbour
		return resolutionError(errno)
	default:
		return d.callError("ibv_modify_qp", errno)
	}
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
