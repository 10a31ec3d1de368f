package softib

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/spin"
	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/provider"
)

// These limits can be generous, because a queue uses memory only for the work on it.
const (
	maxQueuePairs = 1 << 20 // on one address
	maxDepth      = 1 << 16
	maxSegments   = 32
	maxReadDepth  = 128
)

// A qp implements verbs.QP. The fields from info onwards are guarded by port.mu.
type qp struct {
	port   *port
	qpn    uint32
	caps   verbs.Caps
	domain *softmem.Domain
	timers timers
	trace  verbs.Trace
	policy spin.Policy
	info   verbs.Info

	rc             rc.QP
	route          Route
	pkey           uint16
	mtu            int
	conn           *cm.Conn
	peer           *peer       // set from the handshake until the queue pair fails
	path           *sharedPath // set while peer is
	keepalive      *keepaliveGroup
	keepaliveIndex int // the index in keepalive.qps
	alarm          alarm
	foreign        *foreignSender // nil if the peer runs this package

	waiter waiter
	// handshakeEvent is signalled when the queue pair changes during a handshake. It is
	// nil at other times.
	handshakeEvent chan struct{}
	handshakeAt    time.Duration // when the handshake began
	// pendingErr is an error with which processLocked is to fail the queue pair.
	pendingErr error

	established bool // the handshake has completed, even if the queue pair has failed since
	interrupted bool // Interrupt has been called, and no Wait has yet returned for it
	closed      bool

	// These say which of the port's lists hold the queue pair.
	dirty     bool
	delayed   bool
	postponed bool
	turn      turnState
}

// newQPLocked makes a queue pair, which holds a reference to the port until it is closed.
func (p *port) newQPLocked(cfg verbs.QPConfig, path provider.Path) (*qp, error) {
	t, err := newTimers(cfg.Options)
	if err != nil {
		return nil, err
	}
	domain, err := softmem.Use(cfg.Domain)
	if err != nil {
		return nil, err
	}
	qpn, err := p.newQPNLocked()
	if err != nil {
		return nil, err
	}
	segments := min(max(cfg.MaxSegments, 1), maxSegments)
	q := &qp{
		port:   p,
		qpn:    qpn,
		domain: domain,
		timers: t,
		trace:  cfg.Trace,
		pkey:   ib.DefaultPKey,
		caps: verbs.Caps{
			Limits: verbs.Limits{
				SendDepth:       min(max(cfg.SendDepth, 1), maxDepth),
				RecvDepth:       min(max(cfg.RecvDepth, 1), maxDepth),
				MaxSegments:     segments,
				MaxReadSegments: segments,
				MaxInline:       rc.MaxInline,
				MaxMessage:      rc.MaxMessage,
			},
			Features: verbs.Features{Immediate: true, ReceiverNotReady: true, Invalidate: true, Unregistered: true},
		},
		info: verbs.Info{
			Path:          path,
			Timers:        t.effective,
			DetectionTime: t.detection,
			HearsProcess:  t.detection > 0,
			ClassApplied:  true,
			Unapplied:     t.unapplied,
		},
	}
	q.alarm.Owner = q
	_, q.caps.RealTime = p.link.(TimerPort)
	q.policy.Fixed = cfg.BusyPoll
	if !q.caps.RealTime {
		q.policy.Fixed = spin.Never // a spin would keep virtual time from passing
	}
	q.rc.Init(q, domain, &p.rcStats)
	p.qps[qpn] = q
	p.refs++
	return q, nil
}

// Emit implements rc.Host. The caller holds port.mu.
func (q *qp) Emit(packet *ib.Packet) { q.port.emitLocked(q.route, packet) }

// Schedule implements rc.Host. The caller holds port.mu.
func (q *qp) Schedule(at time.Duration) { q.port.clock.schedule(&q.alarm, at) }

// Overflowed implements rc.Host. The caller holds port.mu.
func (q *qp) Overflowed() bool {
	// Credits keep a near peer within the buffer, however small that is.
	distant := q.path != nil && q.path.IsDistant() && !q.port.addr.IsLoopback()
	return q.port.overflowedLocked(distant)
}

func (q *qp) onAlarmLocked() {
	q.rc.Expire(q.port.now)
	q.port.markDirtyLocked(q)
}

func (q *qp) failLocked(cause error) {
	q.rc.Fail(cause)
	q.port.markDirtyLocked(q)
}

// processLocked acts on the changes to a dirty queue pair. It sends what is due,
// disconnects if the queue pair has failed, and wakes whoever waits on it.
func (q *qp) processLocked() {
	p := q.port
	if q.pendingErr != nil {
		q.rc.Fail(q.pendingErr)
	}
	if q.peer != nil {
		q.grantShareLocked()
	}
	p.scheduler.update(q)
	q.rc.Flush(p.now)
	if q.rc.HasDelayed() {
		p.noteDelayedLocked(q)
	}
	switch {
	case q.rc.Err() != nil:
		q.disconnectLocked()
		p.wakeLocked(&q.waiter)
	case q.rc.Ready():
		p.deliverLocked(&q.waiter)
	}
	wakeup.Send(q.handshakeEvent)
}

// peerIsOurStackLocked reports whether q has a peer, and that peer runs this package.
func (q *qp) peerIsOurStackLocked() bool { return q.peer != nil && isOurStack(q.peer.key.guid) }

// disconnectLocked tells the peer that the connection has ended, unless the peer knows,
// and removes the queue pair from the state that it shares with others.
func (q *qp) disconnectLocked() {
	p := q.port
	if q.conn != nil {
		// The DREQ says how much has arrived, in case the last ACK is lost. The first release
		// relies on that, and its random GUID may look like one made of a MAC address.
		if q.peer != nil && hasOurPrefix(q.peer.key.guid) {
			q.conn.DisconnectData = binary.BigEndian.AppendUint32(nil, q.rc.ExpectedPSN())
		}
		if q.peerIsOurStackLocked() {
			// While other connections to the peer answer its keepalives, it would be slow
			// to notice that this one has gone. So the DREQ must not give up before they do.
			key := q.peer.key
			q.conn.KeepRetrying = func() bool { return p.peers[key] != nil }
		}
		q.conn.Close(p.timeLocked())
		q.conn = nil
	}
	if q.peer != nil {
		p.releasePeerLocked(q.peer)
		p.releasePathLocked(q.path)
		q.peer = nil
		q.path = nil
	}
	p.stopKeepaliveLocked(q)
	p.clock.cancel(&q.alarm)
	if p.readers.lastWaiter == &q.waiter {
		p.readers.lastWaiter = nil
	}
}

func (q *qp) Caps() verbs.Caps     { return q.caps }
func (q *qp) Domain() verbs.Domain { return q.domain }

func (q *qp) Info() verbs.Info {
	q.port.mu.Lock()
	defer q.port.mu.Unlock()
	info := q.info
	info.Unapplied = slices.Clone(info.Unapplied)
	return info
}

var errOverrun = errors.New("more work posted than the queue holds")

func (q *qp) PostSend(wrs []verbs.SendWR) error {
	p := q.port
	p.lock()
	defer p.unlock()
	// The queue has one extra place, because a keepalive may be on it.
	if q.rc.SendQueueLen()+len(wrs) > q.caps.SendDepth+1 {
		q.failLocked(fmt.Errorf("%w: the send queue has %d places", errOverrun, q.caps.SendDepth))
	}
	if err := q.rc.PostSend(p.now, wrs); err != nil {
		p.markDirtyLocked(q)
		return err
	}
	if q.rc.Blocked() {
		p.pollLocked() // An ACK that opens the window may be unread. This releases p.mu for a moment.
	}
	if q.rc.HasDelayed() {
		p.noteDelayedLocked(q)
	}
	return nil
}

func (q *qp) PostRecv(wrs []verbs.RecvWR) error {
	p := q.port
	// Posting a receive sends nothing, so it can skip the work of lock and unlock.
	p.mu.Lock()
	if q.rc.RecvQueueLen()+len(wrs) <= q.caps.RecvDepth {
		defer p.mu.Unlock()
		return q.rc.PostRecv(wrs)
	}
	p.mu.Unlock()

	p.lock()
	defer p.unlock()
	q.failLocked(fmt.Errorf("%w: the receive queue has %d places", errOverrun, q.caps.RecvDepth))
	return q.rc.Err()
}

func (q *qp) Poll(cs []verbs.Completion) (int, error) {
	p := q.port
	p.lock()
	defer p.unlock()
	if !q.rc.Ready() {
		p.pollLocked() // This releases p.mu for a moment.
	}
	return q.rc.Poll(cs)
}

// Wait spins if its policy says so, and then blocks.
func (q *qp) Wait(cs []verbs.Completion) (int, error) {
	p := q.port
	w := &q.waiter
	p.lock()
	defer p.unlock()
	w.waiting = true
	w.served = false
	if q.postponed && q.rc.HasDelayed() {
		p.noteDelayedLocked(q)
	}
	w.yielded = false
	if !q.waitIsOverLocked() {
		p.unlock()
		q.policy.Spin(q.pollAndCheck)
		p.lock()
	}
	for !q.waitIsOverLocked() {
		p.awaitLocked(w)
	}
	if !q.rc.Ready() {
		q.interrupted = false
	}
	w.waiting = false
	return q.rc.Poll(cs)
}

func (q *qp) waitIsOverLocked() bool { return q.rc.Ready() || q.interrupted }

// pollAndCheck is one step of a spin. It reports whether Wait has a reason to return.
func (q *qp) pollAndCheck() bool {
	p := q.port
	p.lock()
	defer p.unlock()
	p.pollLocked()
	if !q.rc.Ready() {
		p.sendDelayedLocked()
	}
	return q.waitIsOverLocked()
}

func (q *qp) Interrupt() {
	p := q.port
	p.mu.Lock()
	defer p.mu.Unlock()
	q.interrupted = true
	p.wakeLocked(&q.waiter)
}

func (q *qp) Close() error {
	p := q.port
	p.lock()
	defer p.unlock()
	if q.closed {
		return nil
	}
	q.closed = true
	// Acknowledge what has arrived, so that the peer's work does not fail.
	q.rc.ReleaseAck()
	q.rc.SendAck()
	q.rc.Close(net.ErrClosed)
	p.markDirtyLocked(q)
	delete(p.qps, q.qpn)
	p.link.Release()
	p.refs--
	return nil
}
