package softiwarp

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
)

// The functions in this file deal with a connection's first FPDUs. Their callers
// hold tx.mu.

const (
	// maxOutputHold is how long a responder holds its output for an initiator that
	// has no ready-to-receive message and does not send first. siw fails the
	// handshake if anything is queued behind the Reply when it reads the Reply.
	maxOutputHold = 500 * time.Millisecond
	// The waits between startup probes begin at firstProbeDelay. The last wait is
	// the first one to reach lastProbeDelay.
	firstProbeDelay = 10 * time.Millisecond
	lastProbeDelay  = 3 * time.Second
)

// sendReadyToReceive sends the initiator's first FPDU, for which the responder
// waits. If no ready-to-receive message was negotiated, an empty Write serves.
func (q *qp) sendReadyToReceive(reply mpa.Handshake) {
	t := &q.tx
	switch {
	case !reply.PeerToPeer || reply.RTR&mpa.WriteRTR != 0:
		t.requests.Push(workRequest{op: verbs.OpWrite, key: emptySTag})
		// siw replies in this way, and another rdmaconn peer does not.
		q.scheduleStartupProbe(firstProbeDelay)
	case reply.RTR&mpa.SendRTR != 0:
		t.requests.Push(workRequest{op: verbs.OpSend})
	default:
		t.requests.Push(workRequest{op: verbs.OpRead, isRead: true, key: emptySTag})
		q.postSink(nil)
	}
	q.queueIntroduction()
	q.transmit()
}

// scheduleStartupProbe sends probes at growing intervals, until one has followed
// the peer's first FPDU. siw overlooks input that arrives while it is finishing
// the handshake, until more input arrives.
func (q *qp) scheduleStartupProbe(delay time.Duration) {
	q.startupTimer = q.afterFunc(delay, func() {
		q.sendProbe()
		if !q.receivedFPDU.Load() && delay < lastProbeDelay {
			q.scheduleStartupProbe(4 * delay)
		}
	})
}

// holdOutput keeps a responder from sending until the first FPDU arrives, or for
// at most maxOutputHold beyond the round trip that it needs.
func (q *qp) holdOutput() {
	q.tx.state = sendHeld
	tcp, _ := q.sock.tcpInfo() // on an error, the round trip is zero
	q.startupTimer = q.afterFunc(min(maxOutputHold+tcp.roundTrip, q.options.Timeout()/4), func() {
		if q.tx.state == sendHeld {
			q.tx.state = sendActive
			q.transmit()
			q.scheduleStartupProbe(firstProbeDelay)
		}
	})
}
