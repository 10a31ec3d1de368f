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
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Limits. Queues take memory only for the work that is on them.
const (
	maxQueuePairs = 1 << 20 // on one address
	maxDepth      = 1 << 16
	maxSegments   = 32
	maxReadDepth  = 128
)

// A qp implements verbs.QP. What may change is under its port's lock.
type qp struct {
	port     *port
	qpn      uint32
	caps     verbs.Caps
	domain   *softmem.Domain
	timers   timers
	trace    verbs.Trace
	busyPoll time.Duration
	info     verbs.Info

	rc    rc.QP
	route Route
	pkey  uint16
	mtu   int
	conn  *cm.Conn
	peer  *peer // from the handshake until the queue pair fails
	watch *watch
	place int // in watch.qps
	alarm alarm

	waiter waiter
	// opening is signalled at each event of the handshake.
	opening chan struct{}
	// doom is an error that the queue pair is about to fail with.
	doom error

	established, interrupted, closed bool
	touched, owing                   bool
	inLine, inTurn                   bool // in the rota
}

// newQP makes a queue pair on a port that is held and locked.
func (p *port) newQP(cfg verbs.QPConfig, path provider.Path) (*qp, error) {
	t, err := newTimers(cfg.Options)
	if err != nil {
		return nil, err
	}
	domain, err := softmem.Use(cfg.Domain)
	if err != nil {
		return nil, err
	}
	qpn, err := p.newQPN()
	if err != nil {
		return nil, err
	}
	segments := min(max(cfg.MaxSegments, 1), maxSegments)
	q := &qp{
		port: p, qpn: qpn, domain: domain, timers: t, trace: cfg.Trace, pkey: ib.DefaultPKey,
		caps: verbs.Caps{
			Limits: verbs.Limits{
				SendDepth: min(max(cfg.SendDepth, 1), maxDepth), RecvDepth: min(max(cfg.RecvDepth, 1), maxDepth),
				MaxSegments: segments, MaxReadSegments: segments, MaxInline: rc.MaxInline, MaxMessage: rc.MaxMessage,
			},
			Features: verbs.Features{Immediate: true, ReceiverNotReady: true, Invalidate: true, Unregistered: true},
		},
		info: verbs.Info{
			Path: path, Timers: t.inForce, DetectionTime: t.detection, ClassApplied: true, Unapplied: t.unapplied,
		},
	}
	if p.info.Direct {
		q.busyPoll = cfg.BusyPoll
	}
	q.alarm.Owner = q
	_, q.caps.RealTime = p.link.(TimerPort)
	q.rc.Init(q, domain, &p.stats)
	p.qps[qpn] = q
	p.users++
	return q, nil
}

// start opens the transport, on the terms of the handshake.
func (q *qp) start(own cm.Params) {
	p, c := q.port, q.conn
	q.mtu, q.peer = c.MTU, p.holdPeer(peerKey{q.route.Addr, c.PeerGUID()})
	info := &q.info
	info.Local, info.Remote = c.Local, c.Remote
	info.Path.Local, info.Path.Remote = c.Local.Addr(), c.Remote
	info.Path.MTU = qos.Figure[int]{Value: c.MTU, Source: qos.Reported}
	info.InitiatorDepth = int(min(own.InitiatorDepth, c.Peer.ResponderDepth))
	info.ResponderDepth = int(min(own.ResponderDepth, c.Peer.InitiatorDepth))
	q.rc.Start(p.now, rc.Params{
		Peer: &q.peer.Peer, RemoteQPN: c.Peer.QPN, PKey: q.pkey, SendPSN: c.Peer.PSN, RecvPSN: own.PSN, MTU: c.MTU, BatchBytes: p.info.Batch,
		InitiatorDepth: info.InitiatorDepth, ResponderDepth: int(own.ResponderDepth), Timers: q.timers.Timers,
	})
}

// Emit implements rc.Host.
func (q *qp) Emit(packet *ib.Packet) { q.port.emit(q.route, packet) }

// Schedule implements rc.Host.
func (q *qp) Schedule(at time.Duration) { q.port.schedule(&q.alarm, at) }

func (q *qp) ring() {
	q.rc.Expire(q.port.now)
	q.port.touch(q)
}

func (q *qp) fail(cause error) {
	q.rc.Fail(cause)
	q.port.touch(q)
}

// settle draws the consequences of what has happened to the queue pair.
func (q *qp) settle() {
	p := q.port
	if q.doom != nil {
		q.rc.Fail(q.doom)
	}
	if q.peer != nil {
		p.grant(q.peer)
	}
	p.rota.settle(q)
	q.rc.Flush(p.now)
	if q.rc.HasDelayed() {
		p.owe(q)
	}
	switch {
	case q.rc.Err() != nil:
		q.disconnect()
		p.wake(&q.waiter)
	case q.rc.Ready():
		p.deliver(&q.waiter)
	}
	signal(q.opening)
}

// disconnect tells the peer, unless it knows, and leaves what is shared.
func (q *qp) disconnect() {
	p := q.port
	if q.conn != nil {
		if q.peer != nil && q.peer.key.kin() {
			q.conn.DisconnectData = binary.BigEndian.AppendUint32(nil, q.rc.ExpectedPSN())
			// At the peer, the keepalives of our other connections vouch for this one.
			key := q.peer.key
			q.conn.KeepRetrying = func() bool { return p.peers[key] != nil }
		}
		q.conn.Close(p.time())
		q.conn = nil
	}
	if q.peer != nil {
		p.releasePeer(q.peer)
		q.peer = nil
	}
	p.unwatch(q)
	p.cancel(&q.alarm)
	if p.favourite == &q.waiter {
		p.favourite = nil
	}
}

// signal leaves a token in c, if c is not nil and has none.
func signal(c chan struct{}) {
	if c != nil {
		select {
		case c <- struct{}{}:
		default:
		}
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
	// A keepalive may have one place.
	if q.rc.SendQueueLen()+len(wrs) > q.caps.SendDepth+1 {
		q.fail(fmt.Errorf("%w: the send queue has %d places", errOverrun, q.caps.SendDepth))
	}
	if err := q.rc.PostSend(p.now, wrs); err != nil {
		p.touch(q)
		return err
	}
	if q.rc.Blocked() {
		p.glance()
	}
	if q.rc.HasDelayed() {
		p.owe(q)
	}
	return nil
}

func (q *qp) PostRecv(wrs []verbs.RecvWR) error {
	p := q.port
	p.mu.Lock()
	if q.rc.RecvQueueLen()+len(wrs) <= q.caps.RecvDepth {
		defer p.mu.Unlock()
		return q.rc.PostRecv(wrs)
	}
	p.mu.Unlock()

	p.lock()
	defer p.unlock()
	q.fail(fmt.Errorf("%w: the receive queue has %d places", errOverrun, q.caps.RecvDepth))
	return q.rc.Err()
}

func (q *qp) Poll(cs []verbs.Completion) (int, error) {
	p := q.port
	p.lock()
	defer p.unlock()
	if !q.rc.Ready() {
		p.glance()
	}
	return q.rc.Poll(cs)
}

func (q *qp) Wait(cs []verbs.Completion) (int, error) {
	p, w := q.port, &q.waiter
	p.lock()
	defer p.unlock()
	w.waiting, w.resigned = true, false
	var loop spin.Loop
	for spinUntil := p.now + q.busyPoll; !q.rc.Ready(); {
		if q.interrupted {
			q.interrupted = false
			break
		}
		if p.now >= spinUntil {
			p.await(w)
		} else if p.glance(); !q.rc.Ready() {
			p.acknowledge()
			p.unlock()
			loop.Yield()
			p.lock()
		}
	}
	w.waiting = false
	return q.rc.Poll(cs)
}

func (q *qp) Interrupt() {
	p := q.port
	p.mu.Lock()
	defer p.mu.Unlock()
	q.interrupted = true
	p.wake(&q.waiter)
}

func (q *qp) Close() error {
	p := q.port
	p.lock()
	defer p.unlock()
	if q.closed {
		return nil
	}
	q.closed = true
	q.rc.ReleaseAck()
	q.rc.SendAck()
	q.rc.Close(net.ErrClosed)
	p.touch(q)
	delete(p.qps, q.qpn)
	p.link.Release()
	p.users--
	return nil
}
