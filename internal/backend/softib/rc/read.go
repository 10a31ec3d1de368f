package rc

import (
	"fmt"
	"math/bits"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// This file is the responder's side of RDMA Read.
//
// Read responses are not acknowledged, so no window limits them. A request for up to
// maxUnpacedRead bytes is answered at once, and this package's requester never asks
// for more. A longer one is answered with a burst in each readBurstInterval, and the
// bursts shrink when the peer has to ask again.

const (
	maxUnpacedRead    = 256 << 10
	readBurstInterval = 250 * time.Microsecond
)

// roundDepths allows for adapters, which keep a read depth as a power of two. Their drivers
// round the depth up for the requester (mlx5, mlx4 and hns), and some have rounded it down
// for the responder.
func roundDepths(initiator, responder int) (int, int) {
	if initiator > 0 {
		initiator = 1 << (bits.Len(uint(initiator)) - 1)
	}
	if responder > 0 {
		responder = 1 << bits.Len(uint(responder-1))
	}
	return initiator, responder
}

// A peerRead is a Read request from the peer.
type peerRead struct {
	first, end uint64 // its sequence numbers, excluding end
	addr       uint64
	key        uint32
	length     int

	start    uint64 // where the present series of responses began
	next     uint64 // the next response to send
	repeated bool   // some of the responses have been sent before
}

// handleNewRead handles a Read request that is next in sequence.
func (q *QP) handleNewRead(now time.Duration, p *ib.Packet) {
	depth := q.params.ResponderDepth
	if q.unansweredReads > 0 && q.unansweredReads == depth && q.reads.At(0).repeated {
		// The peer has room for a new Read, so it did receive the first answer to the oldest.
		q.unansweredReads--
	}
	switch {
	case q.unansweredReads >= depth:
		q.failInvalidRequest("the peer has more Reads in flight than the depth of %d", depth)
		return
	case p.Length > MaxMessage:
		q.failInvalidRequest("the peer asked to read %d bytes, over the limit of %d", p.Length, MaxMessage)
		return
	case q.reads.Len() == depth:
		q.reads.Discard()
	}
	seq := q.expected
	q.expected += q.packetCount(int(p.Length))
	q.msn++
	*q.reads.Extend() = peerRead{
		first:  seq,
		end:    q.expected,
		addr:   p.Addr,
		key:    p.Key,
		length: int(p.Length),
		start:  seq,
		next:   seq,
	}
	// The response acknowledges all earlier requests, so they need no ACK.
	q.ack.due = ackNone
	q.ack.unackedBytes = 0
	q.unansweredReads++
	if q.unansweredReads == 1 {
		q.answerReads(now)
	}
}

// handleDuplicateRead answers again from seq, if that lies within a remembered Read.
// It uses the remembered address and length, not those in the duplicate.
func (q *QP) handleDuplicateRead(now time.Duration, seq uint64, p *ib.Packet) {
	for i := range q.reads.Len() {
		r := q.reads.At(i)
		if seq < r.first || seq >= r.end || p.Key != r.key {
			continue
		}
		r.start = seq
		r.next = seq
		r.repeated = true
		if r.length > maxUnpacedRead {
			q.readBurst = max(q.readBurst/2, minWindowPackets)
		}
		// Later Reads that were answered send nothing more until the peer asks for them again.
		q.unansweredReads = max(q.unansweredReads, q.reads.Len()-i)
		q.answerReads(now)
		return
	}
}

func (q *QP) lastRequestWasRead() bool {
	return q.reads.Len() > 0 && q.reads.At(q.reads.Len()-1).end == q.expected
}

// resendLastReadResponse sends the last response of the newest Read again, which
// serves as an ACK.
func (q *QP) resendLastReadResponse() {
	r := q.reads.At(q.reads.Len() - 1)
	r.next = r.end - 1
	r.repeated = true
	q.emitReadResponses(r, r.end)
}

// answerReads sends responses until none are left, or a long Read has sent its burst.
func (q *QP) answerReads(now time.Duration) {
	q.nextBurstAt = Never
	for q.unansweredReads > 0 {
		r := q.reads.At(q.reads.Len() - q.unansweredReads)
		end := r.end
		if r.length > maxUnpacedRead {
			end = min(end, r.next+uint64(q.readBurst))
			q.readBurst = min(q.readBurst+1, maxUnpacedRead/q.params.MTU)
		}
		q.emitReadResponses(r, end)
		if q.err != nil {
			return
		}
		if r.next < r.end {
			q.nextBurstAt = now + readBurstInterval
			q.host.Schedule(q.nextBurstAt)
			return
		}
		q.unansweredReads--
	}
}

// emitReadResponses sends the responses of r up to end. It reads the memory as it is
// now, and checks access again, since the region may have been revoked.
func (q *QP) emitReadResponses(r *peerRead, end uint64) {
	if r.next == r.end {
		return
	}
	var lease softmem.Lease
	if r.length > 0 {
		off := int(r.next-r.first) * q.params.MTU
		var err error
		lease, err = q.domain.Lease(r.key, r.addr+uint64(off), r.length-off, verbs.RemoteRead)
		if err != nil {
			q.emitAck(r.next, ib.NAKAccess)
			r.next = r.end
			// A stray duplicate of a finished Read is no reason to end the connection.
			// If the peer really waits for this data, the NAK makes it end the connection.
			if !r.repeated {
				q.Fail(fmt.Errorf("the peer's Read: %w", err))
			}
			return
		}
		defer lease.Release()
	}
	data := lease.Buf
	for r.next < end {
		n := min(len(data), q.params.MTU)
		p := q.newPacket(opcode(verbs.OpRead, r.next == r.start, r.next+1 == r.end), r.next)
		p.Syndrome = q.params.Peer.ackSyndrome
		p.MSN = q.msn
		p.Payload = data[:n]
		q.host.Emit(p)
		data = data[n:]
		r.next++
	}
}
