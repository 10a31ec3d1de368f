// Package rc is InfiniBand's reliable connected transport, as a state machine
// that does no I/O and reads no clock.
//
// It departs from what adapters do in ways that a peer cannot tell from a legal
// choice, because its networks lose packets: it times retransmission from the
// measured round trip, keeps a congestion window, and asks for a long Read in
// pieces.
//
// Nothing here is safe for concurrent use, and the queue pairs of one [Peer]
// count as one thing. Times are durations since any fixed moment.
package rc

import (
	"math"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// Limits of a queue pair.
const (
	// MaxInline is the most bytes in an inline request.
	MaxInline = 1 << maxCopyShift
	// MaxMessage is the most bytes in one request. At the smallest MTU that is
	// a quarter of the sequence numbers.
	MaxMessage = 1 << 30
)

// Never is the deadline of a queue pair that waits for nothing.
const Never = time.Duration(math.MaxInt64)

// A Host is what a queue pair needs of its owner. It must not call back.
type Host interface {
	// Emit sends a packet to the peer. It keeps neither p nor its payload.
	Emit(p *ib.Packet)
	// Schedule asks for a call to Expire no later than at.
	Schedule(at time.Duration)
}

// Params are what the handshake settles.
type Params struct {
	Peer      *Peer
	RemoteQPN uint32
	PKey      uint16
	// SendPSN and RecvPSN number the first packet in each direction.
	SendPSN, RecvPSN uint32
	// MTU is the payload of a full packet.
	MTU int
	// Batch is how many bytes of packets, all of one length, the link sends for
	// the price of one packet. It is zero if there is no such gain.
	Batch int
	// InitiatorDepth and ResponderDepth bound the Reads in flight each way.
	InitiatorDepth, ResponderDepth int
	Timers
}

// Timers say how long a queue pair keeps trying.
type Timers struct {
	// AckTimeout is where the backoff of retransmissions stops.
	AckTimeout time.Duration
	// Fixed makes every timeout AckTimeout, whatever the round trip.
	Fixed bool
	// Patience is how long work may make no progress.
	Patience time.Duration
	// RNRCode is the delay that this end asks for when it has no receive.
	RNRCode uint8
	// RNRRetries is how often it tries again when asked so: 7 means for ever.
	RNRRetries int
}

// Stats count a queue pair's troubles. Queue pairs may share them.
type Stats struct {
	// Retransmitted counts packets sent again, and Timeouts the times that the
	// reason was silence.
	Retransmitted, Timeouts int64
	// Duplicates and OutOfSequence count packets that came late or early.
	Duplicates, OutOfSequence int64
	// NotReady counts the messages that found no receive.
	NotReady int64
}

// A QP is one end of a reliable connection.
//
// Inside, packets are numbered by 64-bit sequence numbers that never wrap. A
// PSN is the low 24 bits of one.
type QP struct {
	host   Host
	domain *softmem.Domain
	stats  *Stats
	p      Params
	err    error
	done   ring[verbs.Completion]

	requester
	responder
}

// origin leaves room below the first sequence number for a peer's stale PSNs.
const origin = 1 << 24

// Init prepares a queue pair for PostRecv and Start.
func (q *QP) Init(host Host, domain *softmem.Domain, stats *Stats) {
	*q = QP{host: host, domain: domain, stats: stats}
	q.retryAt, q.paceAt = Never, Never
}

// Start opens the connection.
func (q *QP) Start(now time.Duration, p Params) {
	q.p = p
	first := origin + uint64(p.SendPSN&ib.Mask24)
	q.acked, q.next, q.high, q.tail = first, first, first, first
	q.expected = origin + uint64(p.RecvPSN&ib.Mask24)
	q.confirmed = now
	q.window.init(p.MTU)
	q.burst = q.window.size
}

// Started reports whether Start has been called.
func (q *QP) Started() bool { return q.p.Peer != nil }

// widen returns the sequence number nearest to near that has the given PSN.
func widen(psn uint32, near uint64) uint64 {
	return near + uint64(int32((psn-uint32(near))<<8)>>8)
}

// packet returns the packet to fill in for the next Emit.
func (q *QP) packet(op ib.Opcode, seq uint64) *ib.Packet {
	p := &q.p.Peer.packet
	*p = ib.Packet{Opcode: op, Migrated: true, PKey: q.p.PKey, DestQP: q.p.RemoteQPN, PSN: uint32(seq) & ib.Mask24}
	return p
}

// packets returns how many packets carry n bytes.
func (q *QP) packets(n int) uint64 { return uint64(max(n+q.p.MTU-1, q.p.MTU) / q.p.MTU) }

// Input handles a packet of the reliable transport. Call Flush after a batch.
func (q *QP) Input(now time.Duration, p *ib.Packet) {
	switch {
	case q.err != nil || !q.Started():
	case p.Opcode.Is(ib.IsResponse):
		q.response(now, p)
	default:
		q.request(now, p)
	}
}

// Flush sends what Input has made due or possible.
func (q *QP) Flush(now time.Duration) {
	if !q.Started() {
		return
	}
	sent := q.transmit(now, inTurn)
	q.p.Peer.resume(now)
	if sent || q.owed == owedNow {
		q.Acknowledge()
	}
}

// Deadline returns when Expire is next due, or Never.
func (q *QP) Deadline() time.Duration {
	if !q.Busy() {
		return q.paceAt
	}
	return min(q.paceAt, q.retryAt, q.since+q.p.Patience)
}

// Expire does what is due.
func (q *QP) Expire(now time.Duration) {
	if now >= q.paceAt {
		q.respond(now)
	}
	switch {
	case !q.Busy():
	case now >= q.since+q.p.Patience:
		q.Fail(q.lost(now))
	case now >= q.retryAt:
		q.timeout(now)
	}
	q.Flush(now)
	if at := q.Deadline(); at != Never {
		q.host.Schedule(at)
	}
}

// Ready reports whether Poll has completions or an error to return.
func (q *QP) Ready() bool { return q.done.n > 0 || q.err != nil }

// Poll is as in verbs.QP.
func (q *QP) Poll(cs []verbs.Completion) (int, error) {
	if q.done.n == 0 {
		return 0, q.err
	}
	n := min(len(cs), q.done.n)
	for i := range n {
		cs[i] = *q.done.at(0)
		q.done.pop()
	}
	return n, nil
}

// Err returns why the queue pair has failed, or nil.
func (q *QP) Err() error { return q.err }

// Fail ends the queue pair, unless it has ended, and lets go of all posted
// memory. Call Flush next, to pass its share of the peer's window on.
func (q *QP) Fail(err error) {
	if q.err != nil {
		return
	}
	q.err = err
	if q.Started() {
		q.seek(q.acked)
	}
	for ; q.sends.n > 0; q.sends.pop() {
		q.sends.at(0).release()
	}
	q.sends, q.recvs, q.buffers, q.reads = ring[send]{}, ring[recv]{}, ring[[]byte]{}, ring[read]{}
	q.tail, q.unanswered, q.owed, q.paceAt = q.acked, 0, owedNothing, Never
}

// Close is Fail that also replaces an earlier cause and drops completions.
func (q *QP) Close(err error) {
	q.Fail(err)
	q.err, q.done = err, ring[verbs.Completion]{}
}

// Trim frees the memory that a burst of work has left behind.
func (q *QP) Trim() {
	q.sends.trim()
	q.done.trim()
	q.buffers.trim()
}
