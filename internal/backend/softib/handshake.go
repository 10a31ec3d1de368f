package softib

import (
	"context"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/qos"
)

// declaredAckDelay is what Linux is told to add to its ACK timeout. It allows for a
// timer that fires late.
const declaredAckDelay = 4 * rc.MaxAckDelay

// localParams returns what this end tells the peer in the handshake.
func (q *qp) localParams(params verbs.Params) cm.Params {
	t := q.timers.effective.QP
	return cm.Params{
		QPN:            q.qpn,
		PSN:            uint32(q.port.cfg.Rand()) & ib.Mask24,
		QKey:           uint32(rc.Latest),
		Data:           params.PrivateData,
		InitiatorDepth: uint8(min(max(params.InitiatorDepth, 0), maxReadDepth)),
		ResponderDepth: uint8(min(max(params.ResponderDepth, 0), maxReadDepth)),
		RNRRetries:     uint8(max(t.RNRRetries, 0)),
		Retries:        uint8(max(t.Retries, 0)),
		AckTimeout:     qos.Exponent(t.AckTimeout),
		AckDelay:       qos.Exponent(declaredAckDelay),
	}
}

// peerParams returns what the peer said in the handshake.
func peerParams(c *cm.Conn) verbs.Params {
	return verbs.Params{
		PrivateData:    c.Peer.Data,
		InitiatorDepth: int(c.Peer.InitiatorDepth),
		ResponderDepth: int(c.Peer.ResponderDepth),
	}
}

// startTransportLocked starts the reliable transport with the parameters of both ends.
func (q *qp) startTransportLocked(local cm.Params) {
	p := q.port
	c := q.conn
	q.mtu = c.MTU
	q.peer = p.acquirePeerLocked(peerKey{q.route.Addr, c.PeerGUID()}, c.Peer.QKey)
	q.path = p.acquirePathLocked(pathKey{q.route, c.PeerGUID()})
	q.grantShareLocked()
	if !q.peerIsOurStackLocked() {
		q.watchCongestionLocked()
	}

	info := &q.info
	info.Local, info.Remote = c.Local, c.Remote
	info.Path.Local, info.Path.Remote = c.Local.Addr(), c.Remote
	info.Path.MTU = qos.Figure[int]{Value: c.MTU, Source: qos.Reported}
	info.InitiatorDepth = int(min(local.InitiatorDepth, c.Peer.ResponderDepth))
	info.ResponderDepth = int(min(local.ResponderDepth, c.Peer.InitiatorDepth))

	q.rc.Start(p.now, rc.Params{
		Peer:           &q.peer.Peer,
		Path:           &q.path.Path,
		RemoteQPN:      c.Peer.QPN,
		PKey:           q.pkey,
		SendPSN:        c.Peer.PSN,
		RecvPSN:        local.PSN,
		MTU:            c.MTU,
		BatchBytes:     p.info.Batch,
		InitiatorDepth: info.InitiatorDepth,
		ResponderDepth: int(local.ResponderDepth),
		Timers:         q.timers.rc,
	})
}

// onCMEventLocked is the queue pair's cm.Handler. The transport must have started
// before it is called with nil.
func (q *qp) onCMEventLocked(err error) {
	if err != nil {
		// Another rdmaconn peer says in its DREQ how much it received, in case its last
		// ACK was lost.
		if data := q.conn.PeerDisconnectData; len(data) >= 4 && q.peerIsOurStackLocked() {
			q.rc.MarkDelivered(q.port.now, binary.BigEndian.Uint32(data))
		}
		q.failLocked(err)
		return
	}
	q.established = true
	q.path.BoundRoundTrip(q.port.now, q.port.now-q.handshakeAt)
	q.port.startKeepaliveLocked(q)
	q.port.markDirtyLocked(q)
}

// A handshake bounds the waits of one call to Connect or Accept.
type handshake struct {
	ctx   context.Context
	q     *qp
	timer *time.Timer
}

func (q *qp) beginHandshakeLocked(ctx context.Context) handshake {
	q.handshakeEvent = make(chan struct{}, 1)
	q.handshakeAt = q.port.now
	return handshake{ctx, q, time.NewTimer(q.timers.handshake)}
}

func (h handshake) endLocked() {
	h.timer.Stop()
	h.q.handshakeEvent = nil
}

// waitLocked waits until done returns true or the queue pair fails. If the context ends
// or the handshake times out, it fails the queue pair itself. It releases port.mu while
// it waits, and calls done with the lock held.
func (h handshake) waitLocked(done func() bool) error {
	q := h.q
	p := q.port
	event := q.handshakeEvent
	for !done() {
		if err := q.rc.Err(); err != nil {
			return err
		}
		p.markContendedLocked() // This goroutine does not read, so another must.
		p.unlock()
		var err error
		select {
		case <-event:
		case <-h.ctx.Done():
			err = h.ctx.Err()
		case <-h.timer.C:
			err = fmt.Errorf("%w: the handshake did not finish in %v", verbs.ErrUnreachable, q.timers.handshake)
		}
		p.lock()
		if err != nil {
			q.failLocked(err)
			return q.rc.Err()
		}
	}
	return nil
}
