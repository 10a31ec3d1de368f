package rc

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// This file decides when the responder sends ACKs and NAKs.
//
// An ACK can be late for two reasons. It is delayed, as in TCP, in the hope that the
// application replies and both go in one batch. It is withheld to keep another
// rdmaconn peer from sending more until there is room for it.

const (
	// MaxAckDelay is the longest that the owner may wait to call SendDelayed.
	MaxAckDelay = time.Millisecond
	// MaxAckWithhold is the longest that the owner may wait to call ReleaseAck.
	MaxAckWithhold = 20 * time.Millisecond
	// maxDelayedAckBytes is how much may arrive before a requested ACK is sent at once.
	maxDelayedAckBytes = 16 << 10
	// The packets behind a lost one may take long to cross a slow link. Another rdmaconn
	// peer gets a duplicate ACK for them in each gapAckInterval, to show that they arrive.
	gapAckInterval = 20 * time.Millisecond
)

// An ackUrgency says how soon an ACK or NAK is due.
type ackUrgency uint8

const (
	ackNone    ackUrgency = iota
	ackDelayed            // it can wait to be sent with a reply
	ackNow                // the next Flush sends it
)

// An ackState is what the responder has yet to tell the peer.
type ackState struct {
	due          ackUrgency
	unackedBytes int // received since the last ACK

	nak           ib.Syndrome // why the expected packet was refused, or 0
	nakSent       bool
	gapAnsweredAt time.Duration // when a packet after a gap was last answered

	peerHasMore bool // the last request was in sequence, and said that more data is waiting
	withheld    bool
}

// HasDelayed reports whether an ACK or a partial batch is being delayed. The owner
// must then call SendDelayed once it expects to post no more, and within MaxAckDelay.
func (q *QP) HasDelayed() bool {
	return (q.ack.due != ackNone && !q.ack.withheld) || q.batching.holding
}

// SendDelayed sends the partial batch and the ACK that are being delayed, if any.
func (q *QP) SendDelayed(now time.Duration) {
	q.batching.corked = false
	if q.batching.holding {
		q.Flush(now)
	}
	q.SendAck()
}

// WithholdAck keeps back the pending ACK if the peer has said that it will answer it
// with more data, and reports whether it did. The owner must then call ReleaseAck
// when it has room for a Quantum, and within MaxAckWithhold.
func (q *QP) WithholdAck() bool {
	q.ack.withheld = q.ack.peerHasMore && q.ack.due != ackNone && q.unansweredReads == 0
	return q.ack.withheld
}

// ReleaseAck sends the withheld ACK, and reports whether there was one.
func (q *QP) ReleaseAck() bool {
	wasWithheld := q.ack.withheld && q.err == nil
	q.ack.peerHasMore = false
	q.ack.withheld = false
	if wasWithheld {
		q.SendAck()
	}
	return wasWithheld
}

// SendAck sends the pending ACK or NAK, unless it is withheld.
func (q *QP) SendAck() {
	// An ACK must not overtake the responses to an earlier Read.
	if q.ack.due == ackNone || q.unansweredReads > 0 || q.ack.withheld {
		return
	}
	peer := q.params.Peer
	switch {
	case q.ack.nak != 0 && !q.ack.nakSent:
		q.ack.nakSent = true
		q.emitAck(q.expected, q.ack.nak)
	case !peer.isOurStack() && q.lastRequestWasRead():
		// Linux's software RoCE driver, rxe, takes an ACK that has the PSN of a Read's
		// last response for that response, and completes the Read without its data.
		q.resendLastReadResponse()
	default:
		q.emitAck(q.expected-1, peer.ackSyndrome)
	}
	q.ack.due = ackNone
	q.ack.unackedBytes = 0
}

// emitAck sends an ACK or a NAK, as the syndrome says.
func (q *QP) emitAck(seq uint64, syndrome ib.Syndrome) {
	p := q.newPacket(ib.Acknowledge, seq)
	p.Syndrome = syndrome
	p.MSN = q.msn
	p.Solicited = syndrome == ib.NAKSequence && q.params.Peer.signals >= Version2 && q.host.Overflowed()
	q.host.Emit(p)
}

// queueNAK makes the next Flush send a NAK for the expected packet.
func (q *QP) queueNAK(syndrome ib.Syndrome) {
	q.ack.nak = syndrome
	q.ack.nakSent = false
	q.ack.due = ackNow
}

// cnpPadding is the reserved bytes that follow the header of a CNP.
var cnpPadding [16]byte

// NotifyCongestion sends a congestion notification packet (CNP), in the format of RoCEv2.
func (q *QP) NotifyCongestion() {
	p := q.newPacket(ib.CNP, 0)
	p.Migrated = false
	p.BECN = true
	p.Payload = cnpPadding[:]
	q.host.Emit(p)
}
