package rc

import (
	"math"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// Limits of a queue pair.
const (
	// MaxInline is the most bytes in an inline request, whose data is copied when
	// it is posted.
	MaxInline = 1 << 20
	// MaxMessage is the most bytes in one request. At the smallest MTU such a
	// request uses a quarter of the PSNs.
	MaxMessage = 1 << 30
)

// Never is the deadline of a queue pair that waits for nothing.
const Never = time.Duration(math.MaxInt64)

// A Host is what a queue pair needs of its owner. Its methods must not call the
// queue pair.
type Host interface {
	// Emit sends a packet to the peer. It keeps neither p nor its payload.
	Emit(p *ib.Packet)
	// Schedule asks for a call to Expire no later than at.
	Schedule(at time.Duration)
	// Overflowed reports whether the local receive buffer has lately dropped packets.
	Overflowed() bool
	// Diagnose returns the error of a queue pair that has waited in vain for an answer.
	// That is silence, unless the owner knows its cause.
	Diagnose(silence error, waited time.Duration) error
}

// Params are the settings that the handshake agrees on.
type Params struct {
	Peer      *Peer
	Path      *Path
	RemoteQPN uint32
	PKey      uint16
	// SendPSN and RecvPSN number the first packet in each direction.
	SendPSN, RecvPSN uint32
	// MTU is the payload of a full packet.
	MTU int
	// BatchBytes is how many bytes of packets, all of one length, the link can send
	// at the cost of one packet. It is zero if the link has no segmentation offload.
	BatchBytes int
	// InitiatorDepth bounds the local Reads in flight, and ResponderDepth the peer's.
	// Unless the peer runs this package, they are rounded down and up to powers of two.
	InitiatorDepth, ResponderDepth int
	Timers
}

// Timers say when a queue pair retransmits, and when it gives up.
type Timers struct {
	// AckTimeout is where the backoff of the retransmission timeout stops.
	AckTimeout time.Duration
	// FixedTimeout makes every retransmission timeout AckTimeout, whatever the
	// round-trip estimate is.
	FixedTimeout bool
	// ProgressTimeout is how long posted work may go unacknowledged before the
	// queue pair fails.
	ProgressTimeout time.Duration
	// StallTimeout, if it is longer, applies instead while the peer is heard from on
	// the path.
	StallTimeout time.Duration
	// RNRCode encodes the delay that this end asks for in an RNR NAK.
	RNRCode uint8
	// RNRRetries is how often this end retransmits after RNR NAKs. 7 means no limit.
	RNRRetries int
}

// Stats count signs of loss and delay. Queue pairs may share one Stats.
type Stats struct {
	// Retransmitted counts packets that were sent again, and Timeouts counts
	// retransmission timeouts.
	Retransmitted, Timeouts int64
	// Duplicates counts packets that had arrived before, and OutOfSequence those
	// that came after a gap.
	Duplicates, OutOfSequence int64
	// NotReady counts the messages that found no receive posted.
	NotReady int64
}

// A QP is one end of a reliable connection.
//
// Internally, packets have 64-bit sequence numbers, which never wrap. A PSN is the
// low 24 bits of a sequence number.
type QP struct {
	host        Host
	domain      *softmem.Domain
	stats       *Stats
	params      Params
	err         error
	completions ring.Queue[verbs.Completion]

	requester
	responder
}

// seqOffset is added to the first PSN, so that a stale PSN from the peer does not
// expand to a sequence number below zero.
const seqOffset = 1 << 24

// Init prepares a queue pair for PostRecv and Start.
func (q *QP) Init(host Host, domain *softmem.Domain, stats *Stats) {
	*q = QP{host: host, domain: domain, stats: stats}
	q.retransmitAt = Never
	q.nextBurstAt = Never
	q.share.pacedUntil = Never
	q.mtuProbe.checkAt = Never
}

// Start opens the connection.
func (q *QP) Start(now time.Duration, p Params) {
	if !p.Peer.isOurStack() {
		p.InitiatorDepth, p.ResponderDepth = roundDepths(p.InitiatorDepth, p.ResponderDepth)
	}
	q.params = p
	first := seqOffset + uint64(p.SendPSN&ib.Mask24)
	q.acked, q.next, q.sentEnd, q.postedEnd = first, first, first, first
	q.expected = seqOffset + uint64(p.RecvPSN&ib.Mask24)
	q.lastAnswer = now
	q.lastAck = now
	q.lastArrival = now
	q.readBurst = initialWindow(p.MTU) / p.MTU
	if p.Path.cwnd.size == 0 {
		p.Path.cwnd = congestionWindow{size: initialWindow(p.MTU), threshold: maxWindowBytes}
		p.Path.pacer = pacer{tokens: Quantum, filledAt: now}
	}
	q.sentIn = epochMark{p.Path.cwnd.epoch, first}
}

// Started reports whether Start has been called.
func (q *QP) Started() bool { return q.params.Peer != nil }

// expandPSN returns the sequence number that has the given PSN and is closest to near.
func expandPSN(psn uint32, near uint64) uint64 {
	// The shifts extend the sign of the 24-bit difference.
	return near + uint64(int32((psn-uint32(near))<<8)>>8)
}

// newPacket returns the packet to fill in for the next Emit. The queue pairs of a
// Peer all reuse one, so that sending allocates nothing.
func (q *QP) newPacket(op ib.Opcode, seq uint64) *ib.Packet {
	p := &q.params.Peer.packet
	*p = ib.Packet{
		Opcode:   op,
		Migrated: true,
		PKey:     q.params.PKey,
		DestQP:   q.params.RemoteQPN,
		PSN:      uint32(seq) & ib.Mask24,
	}
	return p
}

// packetCount returns how many packets carry n bytes. An empty message takes one.
func (q *QP) packetCount(n int) uint64 {
	return uint64(max(n+q.params.MTU-1, q.params.MTU) / q.params.MTU)
}

// Input handles a packet from the peer. Call Flush after each batch of packets.
func (q *QP) Input(now time.Duration, p *ib.Packet) {
	if q.err != nil || !q.Started() {
		return
	}
	if p.Opcode.Is(ib.IsResponse) {
		q.handleResponse(now, p)
	} else {
		q.handleRequest(now, p)
	}
}

// Flush sends what Input has made due or possible.
func (q *QP) Flush(now time.Duration) {
	if !q.Started() {
		return
	}
	start := q.next
	q.transmit(now, behindWaiters)
	q.params.Peer.addWaiter(q.params.Path)
	q.params.Peer.serveWaiters(now)
	if q.next > start || q.ack.due == ackNow {
		q.SendAck()
	}
}

// Deadline returns when Expire is next due, or Never.
func (q *QP) Deadline() time.Duration {
	if !q.Busy() {
		return min(q.nextBurstAt, q.mtuProbe.checkAt)
	}
	return min(q.nextBurstAt, q.retransmitAt, q.share.pacedUntil, q.giveUpAt())
}

// Expire handles the timers that are due.
func (q *QP) Expire(now time.Duration) {
	if now >= q.nextBurstAt {
		q.answerReads(now)
	}
	if now >= q.mtuProbe.checkAt {
		q.mtuProbe.checkAt = Never
		q.Probe(now, now)
	}
	q.share.pacedUntil = Never // Flush sets it again if the queue pair must still wait.
	if q.Busy() {
		if now >= q.giveUpAt() {
			q.Fail(q.host.Diagnose(q.peerLostError(now), now-q.waitingSince))
		} else if now >= q.retransmitAt {
			q.handleTimeout(now)
		}
	}
	q.Flush(now)
	if at := q.Deadline(); at != Never {
		q.host.Schedule(at)
	}
}

// Ready reports whether Poll has completions or an error to return.
func (q *QP) Ready() bool { return q.completions.Len() > 0 || q.err != nil }

// Poll is as in verbs.QP.
func (q *QP) Poll(cs []verbs.Completion) (int, error) {
	if q.completions.Len() == 0 {
		return 0, q.err
	}
	n := min(len(cs), q.completions.Len())
	for i := range n {
		cs[i] = *q.completions.At(0)
		q.completions.Discard()
	}
	return n, nil
}

// Err returns why the queue pair has failed, or nil.
func (q *QP) Err() error { return q.err }

// Fail ends the queue pair, unless it has already failed, and drops its references
// to posted memory. Call Flush next, so that other queue pairs get its share of the
// windows.
func (q *QP) Fail(err error) {
	if q.err != nil {
		return
	}
	q.err = err
	if q.Started() {
		q.seek(q.acked)
	}
	for i := range q.sends.Len() {
		q.sends.At(i).release()
	}
	q.sends = ring.Queue[sendRequest]{}
	q.postedEnd = q.acked

	q.recvs = softmem.BufferQueue{}
	q.recv = softmem.ActiveBuffer{}
	q.reads = ring.Queue[peerRead]{}
	q.unansweredReads = 0
	q.nextBurstAt = Never
	q.mtuProbe.checkAt = Never
	q.ack.due = ackNone
}

// Close is like Fail, but also replaces an earlier error and drops completions.
func (q *QP) Close(err error) {
	q.Fail(err)
	q.err = err
	q.completions = ring.Queue[verbs.Completion]{}
}

// Shrink frees the memory of queues that a burst of work has grown, if they are empty.
func (q *QP) Shrink() {
	q.sends.Shrink()
	q.completions.Shrink()
	q.recvs.Shrink()
}
