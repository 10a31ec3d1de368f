package rc

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// A send is a request on the send queue. It owns sequence numbers first to end.
type send struct {
	id         uint64
	first, end uint64
	addr       uint64
	key, imm   uint32
	length     int
	piece      int // the payload of each packet, if it is divided
	op         verbs.Op
	signaled   bool
	data       []byte   // the first segment
	more       [][]byte // the others
	pooled     *[]byte  // what holds data, if that is a copy
}

func (s *send) release() {
	if s.pooled != nil {
		putCopy(s.pooled)
	}
	clear(s.more)
	s.data, s.more, s.pooled = nil, s.more[:0], nil
}

// widest returns the longest payload among the packets of s.
func (s *send) widest(mtu int) int { return cmp.Or(s.piece, min(s.length, mtu)) }

// from returns the bytes from offset off to the end of their segment.
func (s *send) from(off int) []byte {
	b := s.data
	for i := 0; off >= len(b) && i < len(s.more); i++ {
		off -= len(b)
		b = s.more[i]
	}
	return b[off:]
}

// The requester is the half of a queue pair that serves the send queue.
type requester struct {
	sends  ring[send]
	cursor int // the index in sends of the request that holds next
	// acked <= next <= high <= tail: what has been acknowledged, has been sent
	// since the last rewind, has ever been sent, and has been posted.
	acked, next, high, tail uint64
	// chunks holds where each Read request in flight ends.
	chunks ring[uint64]

	window  window
	rtt     estimator
	timed   uint64 // the round trip ends when this much is acknowledged; 0 if none
	timedAt time.Duration
	// doubted is what was acknowledged after the last timeout, in doubtedTrip.
	doubted     uint64
	doubtedTrip time.Duration

	confirmed time.Duration // when the peer last proved that it hears us
	since     time.Duration // when the wait for progress began
	retryAt   time.Duration
	holdUntil time.Duration // when the transfer stops counting as sustained
	rewoundAt time.Duration
	rewoundTo uint64
	lastEarly uint64 // the last response that came after a gap
	recovery  uint64 // losses below this have shrunk the window already
	largest   int    // the longest payload known to have crossed
	trying    int    // the size that Try has sent, or 0
	rnrTries  int
	// repeats counts the timeouts since the last progress, and strays the answers
	// to earlier ones that may yet come, which Try must not take for its own.
	repeats, strays int

	backoff uint8
	mode    mode
	queued  bool // in Peer.waiting
	corked  bool // the owner is likely to post more
	eager   bool // the last burst said that more is waiting
	holding bool // the last transmit kept back less than a run
	starved bool // the last transmit found no room in the peer's window
}

// A mode says why a requester holds back.
type mode uint8

const (
	flowing  mode = iota
	timedOut      // one packet asks what has become of the rest
	paused        // the peer has no receive
	resuming      // one packet asks whether it has one now
)

// Busy reports whether there is work that the peer has not acknowledged.
func (q *QP) Busy() bool { return q.acked < q.tail }

// Blocked reports whether there is work that waits for an acknowledgement to
// make room for it.
func (q *QP) Blocked() bool { return q.next < q.tail && !q.holding }

// Confirmed returns when the peer last answered this queue pair.
func (q *QP) Confirmed() time.Duration { return q.confirmed }

// Queued returns the number of unfinished requests on the send queue.
func (q *QP) Queued() int { return q.sends.n }

// PostSend queues requests and sends what the windows allow. A request that
// cannot be carried out fails the queue pair.
func (q *QP) PostSend(now time.Duration, wrs []verbs.SendWR) error {
	if q.err == nil && !q.Started() {
		q.Fail(errors.New("work posted before the connection opened"))
	}
	for i := 0; i < len(wrs) && q.err == nil; i++ {
		var lead []verbs.Segment
		if q.p.Batch > 0 && i+1 < len(wrs) && continues(&wrs[i], &wrs[i+1]) {
			lead = wrs[i].Segments
			i++
		}
		if err := q.post(now, lead, &wrs[i]); err != nil {
			q.Fail(err)
		}
	}
	q.corked = now < q.holdUntil
	q.Flush(now)
	return q.err
}

// post queues wr. If it is inline, lead may have bytes that belong just before it.
func (q *QP) post(now time.Duration, lead []verbs.Segment, wr *verbs.SendWR) error {
	segments := wr.Segments
	if wr.Op == verbs.OpFlush {
		segments = nil
	}
	early := verbs.Len(lead)
	length, inline := early+verbs.Len(segments), wr.Flags&verbs.Inline != 0 && wr.Op != verbs.OpRead
	switch {
	case wr.Op < verbs.OpSend || wr.Op > verbs.OpFlush:
		return fmt.Errorf("operation %d is not for the send queue", wr.Op)
	case wr.Op == verbs.OpRead && q.p.InitiatorDepth == 0:
		return errors.New("RDMA Read on a connection whose read depth is 0")
	case length > MaxMessage:
		return verbs.CheckSize("message", length, MaxMessage)
	case inline && length > MaxInline:
		return verbs.CheckSize("inline message", length, MaxInline)
	}

	if !q.Busy() {
		q.since, q.retryAt = now, Never
	}
	s := q.sends.push()
	*s = send{
		id: wr.ID, op: wr.Op, signaled: wr.Flags&verbs.Signaled != 0,
		first: q.tail, end: q.tail + q.packets(length), length: length,
		addr: wr.RemoteAddr - uint64(early), key: wr.RemoteKey, imm: wr.Imm, more: s.more,
	}
	if wr.Flags&verbs.Divisible != 0 {
		q.divide(s)
	}
	q.tail = s.end
	switch {
	case length == 0:
	case inline:
		s.pooled = getCopy(length)
		s.data = (*s.pooled)[:0]
		for i := range lead {
			s.data = append(s.data, lead[i].Buf...)
		}
		for i := range segments {
			s.data = append(s.data, segments[i].Buf...)
		}
	default:
		s.data = segments[0].Buf
		for _, segment := range segments[1:] {
			s.more = append(s.more, segment.Buf)
		}
	}
	return nil
}

// Probe makes an idle queue pair prove that its peer is there, with a Write of
// no bytes. Its patience runs from since.
func (q *QP) Probe(now, since time.Duration) {
	if q.err != nil || q.Busy() {
		return
	}
	_ = q.post(now, nil, &verbs.SendWR{Op: verbs.OpFlush}) // it is valid
	q.Flush(now)
	q.Hurry(since)
}

// Hurry has the patience of a busy queue pair run from since, if that is sooner.
func (q *QP) Hurry(since time.Duration) {
	q.since = min(q.since, since)
	q.host.Schedule(q.Deadline())
}

var blank [ib.MaxMTU]byte

// Try is Probe with packets of size bytes ahead of it, which pose as duplicates,
// so that the peer acknowledges them and does nothing else. Once the queue pair
// is idle again, Largest tells whether one of them arrived.
func (q *QP) Try(now time.Duration, size int) {
	if q.err != nil || q.Busy() {
		return
	}
	q.trying = size
	for range 2 {
		p := q.packet(ib.WriteOnlyImm, q.acked-1)
		p.AckRequest, p.Length, p.Payload = true, uint32(size), blank[:size]
		q.host.Emit(p)
	}
	q.Probe(now, now)
}

// Largest returns the longest payload that is known to have crossed the path.
func (q *QP) Largest() int { return q.largest }

// A turn says what claim a queue pair has on its peer's window.
type turn uint8

const (
	inTurn    turn = iota // it queues behind others
	myTurn                // it is at the head of the queue
	outOfTurn             // its timer has run out: one packet goes regardless
)

// transmit sends one burst, and reports whether there was anything in it.
func (q *QP) transmit(now time.Duration, t turn) bool {
	q.starved, q.holding = false, false
	if q.next == q.tail || q.mode == paused {
		return false
	}
	start, room := q.next, q.wholeRuns(now, q.room(t))
	if room > 0 {
		q.eager = q.p.Peer.byTurns && q.mode == flowing && !q.p.Fixed && !q.holding && uint64(room) < q.tail-q.next
	}
	for end := start + uint64(room); q.next < min(end, q.tail); {
		s := q.sends.at(q.cursor)
		if s.op != verbs.OpRead {
			q.emitData(s, min(end, q.tail))
		} else if !q.emitRead(s, end) {
			break
		}
		if q.next == s.end {
			q.cursor++
		}
	}

	sent := q.next > start
	if sent {
		q.p.Peer.inFlight += int(q.next-start) * q.p.MTU
		q.stats.Retransmitted += int64(min(q.next, q.high) - start)
		if q.timed == 0 && q.next > q.high {
			q.timed, q.timedAt = q.next, now
		}
		q.high = max(q.high, q.next)
	}
	switch {
	case sent && start == q.acked:
		q.arm(q.retryTime(now))
	case q.retryAt == Never:
		// It waits for its turn, but not so long as to miss a dead peer.
		q.arm(now + min(q.p.AckTimeout, q.p.Patience/4))
	}
	return sent
}

func (q *QP) arm(at time.Duration) {
	q.retryAt = at
	q.host.Schedule(q.Deadline())
}

// room returns how many packets may be sent now. It prefers none to a few,
// since packets are far cheaper in batches.
func (q *QP) room(t turn) int {
	inFlight := int(q.next - q.acked)
	if t == outOfTurn || q.mode != flowing {
		return 1 - min(inFlight, 1)
	}
	peer, mtu := q.p.Peer, q.p.MTU
	want := int(min(q.tail-q.next, maxWindow))
	batch := q.batch()

	own := q.window.size - inFlight
	if own < min(batch, q.window.size/2) {
		q.window.full = true
		return 0
	}
	limit := peer.limit
	if q.sends.at(q.cursor).op == verbs.OpRead {
		limit = peer.grant
	}
	limit = max(limit, mtu)
	shared := (limit - peer.inFlight) / mtu
	if t == inTurn && peer.waiting.n > 0 || shared < max(min(batch, own, limit/mtu/2), 1) {
		q.starved = true
		peer.wait(q)
		return 0
	}
	if peer.waiting.n > 1 {
		shared = min(shared, max(Quantum/mtu, batch))
	}
	q.window.full = own <= min(want, shared)
	if shared < min(want, own) {
		peer.wait(q)
	}
	return min(own, shared)
}

// opcodes gives, for each kind of request, the opcodes of the first, a middle,
// the last and the only packet.
var opcodes = [...][4]ib.Opcode{
	verbs.OpSend:     {ib.SendFirst, ib.SendMiddle, ib.SendLast, ib.SendOnly},
	verbs.OpSendImm:  {ib.SendFirst, ib.SendMiddle, ib.SendLastImm, ib.SendOnlyImm},
	verbs.OpWrite:    {ib.WriteFirst, ib.WriteMiddle, ib.WriteLast, ib.WriteOnly},
	verbs.OpWriteImm: {ib.WriteFirst, ib.WriteMiddle, ib.WriteLastImm, ib.WriteOnlyImm},
	verbs.OpRead:     {ib.ReadResponseFirst, ib.ReadResponseMiddle, ib.ReadResponseLast, ib.ReadResponseOnly},
	verbs.OpFlush:    {ib.WriteFirst, ib.WriteMiddle, ib.WriteLast, ib.WriteOnly},
}

func opcode(op verbs.Op, first, last bool) ib.Opcode {
	switch {
	case first && last:
		return opcodes[op][3]
	case last:
		return opcodes[op][2]
	case first:
		return opcodes[op][0]
	}
	return opcodes[op][1]
}

// emitData sends the next packet of s, in a burst that stops at end.
func (q *QP) emitData(s *send, end uint64) {
	var (
		p      *ib.Packet
		off, n int
	)
	if s.piece > 0 {
		p, off, n = q.piecePacket(s)
	} else {
		off = int(q.next-s.first) * q.p.MTU
		n = min(s.length-off, q.p.MTU)
		p = q.packet(opcode(s.op, off == 0, q.next+1 == s.end), q.next)
		p.Addr, p.Length = s.addr, uint32(s.length)
	}
	p.Key, p.Imm, p.Solicited = s.key, s.imm, q.eager
	if p.Payload = s.from(off); len(p.Payload) < n {
		p.Payload = q.gather(s, off, n)
	}
	p.Payload = p.Payload[:n]
	q.next++
	// A Read behind it may have to wait, which would end the burst early.
	p.AckRequest = q.next == end || q.next&uint64(Quantum/q.p.MTU-1) == 0 ||
		q.next == s.end && q.sends.at(q.cursor+1).op == verbs.OpRead
	q.host.Emit(p)
}

// gather joins a payload that spans segments.
func (q *QP) gather(s *send, off, n int) []byte {
	b := q.p.Peer.gathered[:0]
	for len(b) < n {
		part := s.from(off + len(b))
		b = append(b, part[:min(len(part), n-len(b))]...)
	}
	q.p.Peer.gathered = b
	return b
}

// emitRead asks for as much of s as the window has room for, up to end, unless
// too many Reads are in flight.
func (q *QP) emitRead(s *send, end uint64) bool {
	if q.next < q.high {
		// A repeated request must lie within the one that the peer remembers.
		i := 0
		for *q.chunks.at(i) <= q.next {
			i++
		}
		if *q.chunks.at(i) > end && q.next > q.acked {
			return false
		}
		end = *q.chunks.at(i)
	} else {
		if q.chunks.n == q.p.InitiatorDepth {
			return false
		}
		end = min(end, s.end, q.next+uint64(promptRead/q.p.MTU))
		*q.chunks.push() = end
	}
	off := int(q.next-s.first) * q.p.MTU
	p := q.packet(ib.ReadRequest, q.next)
	p.AckRequest = true
	p.Addr, p.Key, p.Length = s.addr+uint64(off), s.key, uint32(min(s.length-off, int(end-q.next)*q.p.MTU))
	q.next = end
	q.host.Emit(p)
	return true
}
