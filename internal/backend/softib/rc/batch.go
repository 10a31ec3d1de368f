package rc

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// This file shapes Writes to suit segmentation offload.
//
// A link with that offload sends a batch of packets of one length at the cost of one
// packet. The first and last packets of a message have longer headers than the rest,
// so 64 KiB would make three batches. A divisible Write is therefore sent as pieces:
// Writes of one packet each, all of one length. In a sustained transfer, the few
// pieces that are left over wait for the next Write to fill their batch.

const (
	// maxBatchPackets is the most packets in a batch.
	maxBatchPackets = 64
	// A transfer is sustained if a window has limited it within sustainedPeriod.
	sustainedPeriod = 4 * time.Millisecond
	// immLen is the size of the immediate data in a packet.
	immLen = 4
)

// A batchState says whether a requester waits to fill a batch.
type batchState struct {
	sustainedUntil time.Duration // when the transfer stops counting as sustained
	corked         bool          // the owner is likely to post more, so a partial batch may wait
	holding        bool          // the last transmit kept back a partial batch
}

// divide turns the Write s into pieces, if it is long enough to gain by that. The
// last piece may repeat a few bytes, so that it is as long as the others.
func (q *QP) divide(s *sendRequest) {
	total := s.length
	if s.op == verbs.OpWriteImm {
		total += immLen
	} else if s.op != verbs.OpWrite {
		return
	}
	if q.params.BatchBytes == 0 || s.length <= 2*q.params.MTU {
		return
	}
	evenShare := divCeil(total, int(q.packetCount(total)))
	s.pieceSize = divCeil(evenShare, 4) * 4 // Payloads are padded to four bytes on the wire.
	s.end = s.first + uint64(divCeil(total, s.pieceSize))
}

func divCeil(a, b int) int { return (a + b - 1) / b }

// canMerge reports whether a and b can be sent as one Write, so that a short header
// in a does not break the batch of the data in b.
func canMerge(a, b *verbs.SendWR) bool {
	const mergeable = verbs.Inline | verbs.Divisible
	if a.Op != verbs.OpWrite || a.Flags != mergeable {
		return false
	}
	if (b.Op != verbs.OpWrite && b.Op != verbs.OpWriteImm) || b.Flags&mergeable != mergeable {
		return false
	}
	n := verbs.Len(a.Segments)
	adjacent := a.RemoteKey == b.RemoteKey && a.RemoteAddr+uint64(n) == b.RemoteAddr
	return adjacent && n+verbs.Len(b.Segments) <= MaxInline
}

// nextPiece returns the next packet of a divided Write, and the offset and length of
// the part of s that is to be its payload.
func (q *QP) nextPiece(s *sendRequest) (p *ib.Packet, off, n int) {
	op := ib.WriteOnly
	n = s.pieceSize
	if s.op == verbs.OpWriteImm && q.next+1 == s.end {
		op = ib.WriteOnlyImm
		n -= immLen
	}
	off = min(int(q.next-s.first)*s.pieceSize, s.length-n)
	p = q.newPacket(op, q.next)
	p.Addr = s.addr + uint64(off)
	p.Length = uint32(n)
	return p, off, n
}

// preferredBurst returns how many packets are worth waiting to send together.
func (q *QP) preferredBurst() int {
	s := q.sends.At(q.cursor)
	if s.pieceSize == 0 {
		return min(int(s.end-q.next), Quantum/q.params.MTU)
	}
	return int(min(q.postedEnd-q.next, uint64(q.piecesPerBatch(s))))
}

// piecesPerBatch returns how many packets of a divided Write make a full batch.
func (q *QP) piecesPerBatch(s *sendRequest) int {
	packetLen := ib.WriteOnly.HeaderLen() + s.pieceSize + ib.ICRCLen
	return min(max(q.params.BatchBytes/packetLen, 1), maxBatchPackets)
}

// trimToBatches returns how many packets to send when the windows allow room of them.
// It rounds down to whole batches if the remainder is sure to be sent soon.
func (q *QP) trimToBatches(now time.Duration, room int) int {
	s := q.sends.At(q.cursor)
	if s.pieceSize == 0 || q.state != stateSending {
		return room
	}
	batch := q.piecesPerBatch(s)
	if uint64(room) < q.postedEnd-q.next {
		q.batching.sustainedUntil = now + sustainedPeriod
		if room < batch {
			return room
		}
		return room - room%batch
	}

	// Everything fits. Hold back a partial batch only if it is no retransmission and
	// an ACK is still to come.
	unsent := int(q.postedEnd - q.next)
	ackExpected := unsent >= batch || q.next > q.acked
	newest := q.sends.At(q.sends.Len() - 1)
	if q.batching.corked && q.next >= q.sentEnd && ackExpected && newest.pieceSize == s.pieceSize {
		q.batching.holding = unsent%batch > 0
		return unsent - unsent%batch
	}
	return room
}
