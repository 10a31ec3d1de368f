//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A queuePair implements verbs.QP and verbs.ActiveQP.
//
// It ends in one way, whatever the reason: a cause is set, after which no call
// reaches the queues, and teardown saves the last completions and frees every
// kernel object. The locks nest as mu, pollMu, sendMu, recvMu, causeMu.
type queuePair struct {
	dev     *device
	domain  *domain
	caps    verbs.Caps
	options verbs.Options
	timers  qos.Timers
	traits  verbs.Traits
	qp      *ibvQP
	cq      *completionQueue

	// mu covers the handshake's calls, and what they leave behind.
	mu   sync.Mutex
	id   *identifier // nil until a request is accepted
	info verbs.Info
	// begun means that the handshake has started.
	begun bool
	// dial is an rdma_connect that may still be waiting for TCP.
	dial         *blockingCall
	watchdog     watchdog
	timer, start *time.Timer

	pollMu sync.Mutex
	poller

	sendMu sync.Mutex
	sender

	recvMu sync.Mutex
	receiver

	causeMu sync.Mutex
	cause   error
	// sealed means that the cause is final, since we are about to flush.
	sealed bool

	// failing is set with the cause, stopped once no buffer will be touched,
	// and closed by Close.
	failing, stopped, closed atomic.Bool
	// done is closed when teardown returns.
	done chan struct{}
	// dropDomain gives up the reference that lets the owner of a failed queue
	// pair go on using its domain.
	dropDomain func()
}

// newQueuePair makes a queue pair for id, which stays the caller's.
func (p *Provider) newQueuePair(id *identifier, cfg verbs.QPConfig) (_ *queuePair, err error) {
	d := id.dev
	port, err := d.port(int(id.c.port))
	if err != nil {
		return nil, err
	}
	q := &queuePair{dev: d, caps: fit(cfg, &d.limits, d.iwarp), options: cfg.Options, traits: p.Traits(), done: make(chan struct{})}
	q.caps.Quirks.SlowRevoke = d.isSIW() // it checks the key once, and lends TCP the pages
	q.caps.MaxMessage, q.caps.MemoryLimit = int(min(port.maxMessage, 1<<31)), memoryLimit()
	q.timers, q.info.Unapplied = inForce(cfg.Options, p.network, d.limits.vendor)
	if q.domain, err = d.useDomain(cfg.Domain); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			q.free()
		}
	}()
	if q.cq, err = d.newCompletionQueue(q.caps.SendDepth + reservedSends + q.caps.RecvDepth); err != nil {
		return nil, err
	}
	if err := q.create(); err != nil {
		return nil, err
	}
	if err := d.advance(q.qp, id, stateInit, nil); err != nil {
		return nil, err
	}
	q.initQueues()
	if err := q.domain.retain(); err != nil {
		return nil, err
	}
	q.dropDomain = sync.OnceFunc(func() { q.domain.release(); d.leave(q) })
	d.route(q, addressOf(q.qp), q.cq.cq)
	if err := d.join(q); err != nil {
		q.dropDomain()
		return nil, err
	}
	return q, nil
}

// create asks for less inline data, then fewer segments, until the device agrees.
func (q *queuePair) create() error {
	d, caps := q.dev, &q.caps
	// What a device refused for narrow requests, it refuses for all.
	caps.MaxInline = min(caps.MaxInline, int(d.inlineLimit.Load()))
	for wish := *caps; ; {
		attr := &ibvQPInitAttr{
			sendCQ: q.cq.cq, recvCQ: q.cq.cq, kind: qpRC, inline: uint32(caps.MaxInline),
			sendDepth: uint32(caps.SendDepth + reservedSends), recvDepth: uint32(caps.RecvDepth),
			sendSGEs: uint32(caps.MaxSegments), recvSGEs: uint32(caps.MaxSegments),
		}
		qp, errno := c.createQP.create(q.domain.pd, uintptr(unsafe.Pointer(attr)))
		switch {
		case errno == 0:
			q.qp = at[ibvQP](qp)
			if caps.MaxInline < wish.MaxInline && wish.MaxSegments == 1 {
				d.inlineLimit.Store(int32(caps.MaxInline))
			}
			return nil
		case errno != syscall.EINVAL || !lower(caps):
			return d.shortage("queue pair", errno, int64(attr.sendDepth+attr.recvDepth)*queueMemory)
		}
	}
}

// advance moves qp to the next state with what the connection manager has
// learned for id, as changed by adjust.
func (d *device) advance(qp *ibvQP, id *identifier, state uint32, adjust func(*ibvQPAttr)) error {
	attr, mask := &ibvQPAttr{state: state}, new(int32)
	if errno := c.initQPAttr.try(addressOf(id.c), uintptr(unsafe.Pointer(attr)), uintptr(unsafe.Pointer(mask))); errno != 0 {
		if errno == syscall.EINVAL && !d.removed() { // a rejection has overtaken us
			return errGaveUp
		}
		return d.failure("rdma_init_qp_attr", errno)
	}
	if adjust != nil {
		adjust(attr)
	}
	return d.modify(qp, attr, uintptr(*mask))
}

func (d *device) modify(qp *ibvQP, attr *ibvQPAttr, mask uintptr) error {
	switch errno := c.modifyQP.do(addressOf(qp), uintptr(unsafe.Pointer(attr)), mask); errno {
	case 0:
		return nil
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH: // RoCE looks up the neighbour
		return resolutionError(errno)
	default:
		return d.failure("ibv_modify_qp", errno)
	}
}

// own hands id to q, unless q has ended.
func (q *queuePair) own(id *identifier) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.failing.Load() {
		return q.err()
	}
	q.id = id
	id.notify(q.fail)
	return nil
}

func (q *queuePair) Caps() verbs.Caps     { return q.caps }
func (q *queuePair) Domain() verbs.Domain { return q.domain }

func (q *queuePair) Info() verbs.Info {
	q.mu.Lock()
	defer q.mu.Unlock()
	info := q.info
	info.Unapplied = slices.Clone(info.Unapplied)
	return info
}

func (q *queuePair) asyncEvent(kind uint32) {
	if kind == asyncCommEstablish {
		go q.confirm()
	} else if err := asyncError(kind, q.dev.isSIW()); err != nil {
		q.fail(err)
	}
}

// setCause reports whether err is the first, which obliges the caller to run
// teardown.
func (q *queuePair) setCause(err error) (first bool) {
	q.causeMu.Lock()
	defer q.causeMu.Unlock()
	first = q.cause == nil
	if first || !q.sealed && explains(err, q.cause) {
		q.cause = err
	}
	q.failing.Store(true)
	return first
}

// err returns the cause, once there is one.
func (q *queuePair) err() error {
	if q.closed.Load() {
		return net.ErrClosed
	}
	q.causeMu.Lock()
	defer q.causeMu.Unlock()
	return q.cause
}

// fail ends the queue pair. It does not block, and any lock may be held.
func (q *queuePair) fail(err error) {
	if q.setCause(err) {
		go q.teardown()
	}
}

func (q *queuePair) evict() {
	q.fail(verbs.ErrDeviceRemoved)
	<-q.done
	q.dropDomain()
}

func (q *queuePair) Close() error {
	q.closed.Store(true)
	if q.setCause(net.ErrClosed) {
		q.teardown()
	}
	<-q.done
	q.dropDomain()
	return nil
}

func (q *queuePair) teardown() {
	defer close(q.done)
	q.mu.Lock()
	id, dial, iface := q.id, q.dial, q.info.Path.Interface
	// The kernel keeps an iWARP identifier until its handshake is over, which
	// may take ten seconds.
	handshaking := q.dev.iwarp && q.begun && !q.opened.Load()
	for _, timer := range []*time.Timer{q.timer, q.start} {
		if timer != nil {
			timer.Stop()
		}
	}
	q.mu.Unlock()
	q.dropHeld()
	q.recvMu.Lock()
	q.recvWRs, q.recvSGEs = nil, nil
	q.recvMu.Unlock()

	if !q.closed.Load() {
		// A better cause may be waiting in any of the three places.
		q.dev.drainAsync()
		q.dev.drainEvents()
		q.drain()
		if q.dev.removed() {
			q.setCause(verbs.ErrDeviceRemoved)
		} else if q.err() == errFlushed && isDown(iface) {
			q.setCause(fmt.Errorf("%w: the local interface %s went down", verbs.ErrPeerLost, iface))
		}
	}
	q.causeMu.Lock()
	q.sealed = true
	q.causeMu.Unlock()
	if id != nil {
		id.end(q.err())
		if q.dev.iwarp && q.opened.Load() { // ends the TCP stream with a FIN
			_ = c.disconnect.do(addressOf(id.c))
		}
	}
	_ = q.dev.modify(q.qp, &ibvQPAttr{state: stateError}, maskState)
	if !q.closed.Load() {
		q.drain()
	}
	q.pollMu.Lock()
	q.frozen = true
	q.pollMu.Unlock()

	if handshaking {
		q.stop()
		go func() {
			id.abandon(dial)
			q.free()
		}()
		return
	}
	// The peer hears first, lest it take our silence for a failure.
	if id != nil {
		id.destroy()
	}
	q.free()
}

func isDown(name string) bool {
	iface, err := net.InterfaceByName(name)
	return err == nil && iface.Flags&net.FlagRunning == 0
}

// stop lets Poll and Wait report the cause.
func (q *queuePair) stop() {
	q.stopped.Store(true)
	q.wake()
}

// free destroys what newQueuePair made.
func (q *queuePair) free() {
	if q.qp != nil {
		q.dev.route(nil, addressOf(q.qp), q.cq.cq)
		_ = c.destroyQP.do(addressOf(q.qp))
	}
	if q.cq != nil {
		q.stop()
		q.cq.destroy()
	}
	q.domain.release()
}
