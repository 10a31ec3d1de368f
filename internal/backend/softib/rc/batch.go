package rc

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// Batches.
//
// A link with segmentation offload sends a run of packets of one length for the
// price of one packet. A message's first and last packets have longer headers
// than the rest, so 64 KiB would make three runs. A divisible Write therefore
// goes as Writes of one packet each, all of one length, and in a sustained
// transfer the few that are left over wait for the next Write to fill their run.
const (
	// maxBatch is the most packets in a run.
	maxBatch = 64
	// A transfer is sustained if a window has held it back within this time.
	sustained = 4 * time.Millisecond

	immLen = 4
)

// divide makes s a series of Writes, if it is long enough to gain by that. The
// last one may repeat a few bytes, to be as long as the others.
func (q *QP) divide(s *send) {
	total := s.length
	if s.op == verbs.OpWriteImm {
		total += immLen
	} else if s.op != verbs.OpWrite {
		return
	}
	if q.p.Batch == 0 || s.length <= 2*q.p.MTU {
		return
	}
	s.piece = ceil(ceil(total, int(q.packets(total))), 4) * 4
	s.end = s.first + uint64(ceil(total, s.piece))
}

// continues reports whether a and b can go as one Write, so that a header does
// not break the run of the data behind it.
func continues(a, b *verbs.SendWR) bool {
	const both = verbs.Inline | verbs.Divisible
	if a.Op != verbs.OpWrite || a.Flags != both || b.Op != verbs.OpWrite && b.Op != verbs.OpWriteImm || b.Flags&both != both {
		return false
	}
	n := verbs.Len(a.Segments)
	return a.RemoteKey == b.RemoteKey && a.RemoteAddr+uint64(n) == b.RemoteAddr && n+verbs.Len(b.Segments) <= MaxInline
}

func ceil(a, b int) int { return (a + b - 1) / b }

// piecePacket returns the next packet of a divided Write, and the part of s that
// is to be its payload.
func (q *QP) piecePacket(s *send) (p *ib.Packet, off, n int) {
	op, n := ib.WriteOnly, s.piece
	if s.op == verbs.OpWriteImm && q.next+1 == s.end {
		op, n = ib.WriteOnlyImm, n-immLen
	}
	off = min(int(q.next-s.first)*s.piece, s.length-n)
	p = q.packet(op, q.next)
	p.Addr, p.Length = s.addr+uint64(off), uint32(n)
	return p, off, n
}

// batch returns how many packets are worth waiting to send together.
func (q *QP) batch() int {
	s := q.sends.at(q.cursor)
	if s.piece == 0 {
		return min(int(s.end-q.next), Quantum/q.p.MTU)
	}
	return int(min(q.tail-q.next, uint64(q.run(s))))
}

// run returns how many packets of a divided Write make a full run.
func (q *QP) run(s *send) int {
	return min(max(q.p.Batch/(ib.WriteOnly.HeaderLen()+s.piece+ib.ICRCLen), 1), maxBatch)
}

// wholeRuns returns how many packets to send, when there is room for so many.
func (q *QP) wholeRuns(now time.Duration, room int) int {
	s := q.sends.at(q.cursor)
	if s.piece == 0 || q.mode != flowing {
		return room
	}
	run := q.run(s)
	if uint64(room) < q.tail-q.next {
		if q.holdUntil = now + sustained; room < run {
			return room
		}
		return room - room%run
	}
	// Nothing is held unless an acknowledgement is to come.
	queued := int(q.tail - q.next)
	if q.corked && q.next >= q.high && (queued >= run || q.next > q.acked) && q.sends.at(q.sends.n-1).piece == s.piece {
		q.holding = queued%run > 0
		return queued - queued%run
	}
	return room
}

// Release sends what is being put off: the end of a Write, and an acknowledgement.
func (q *QP) Release(now time.Duration) {
	if q.corked = false; q.holding {
		q.Flush(now)
	}
	q.Acknowledge()
}
