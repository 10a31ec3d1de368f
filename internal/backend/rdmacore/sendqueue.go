package rdmacore

import (
	"math/bits"
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A sendSlot remembers a request until it is retired.
type sendSlot struct {
	id     uint64
	length uint32
	op     verbs.Op
	// ownerSignaled means that the owner asked for a completion, and signaled that
	// the device was asked for one.
	ownerSignaled, signaled bool
	// awaitsPeer marks an iWARP Read or flush until it completes. Later requests
	// may complete first, so their completions say nothing about this one.
	awaitsPeer bool
	// needsTCPAck marks a flush that is not complete until TCP has acknowledged it.
	needsTCPAck bool
}

// A sendQueue numbers the owner's requests, and turns the device's completions
// into the owner's, in order. One goroutine may post while another completes.
type sendQueue struct {
	slots []sendSlot
	// posted and retired count requests from the start of the connection.
	posted, retired atomic.Uint64
	// processed counts the requests that the device is known to have carried out,
	// or only begun in the case of those with awaitsPeer.
	processed uint64
}

func (s *sendQueue) init(depth int) {
	s.slots = make([]sendSlot, 1<<bits.Len(uint(depth-1)))
}

func (s *sendQueue) slot(seq uint64) *sendSlot { return &s.slots[seq&uint64(len(s.slots)-1)] }

// outstanding reports whether request seq has been posted and not retired. The
// goroutine that completes must check this before it reads the slot. A completion
// from the device is no synchronisation in Go's memory model, but this load of
// posted orders the read after the poster's writes.
func (s *sendQueue) outstanding(seq uint64) bool {
	return seq >= s.retired.Load() && seq < s.posted.Load()
}

// awaitsPeer reports whether request seq is outstanding and has that flag.
func (s *sendQueue) awaitsPeer(seq uint64) bool { return s.outstanding(seq) && s.slot(seq).awaitsPeer }

// needsTCPAck reports whether request seq is outstanding and has that flag.
func (s *sendQueue) needsTCPAck(seq uint64) bool {
	return s.outstanding(seq) && s.slot(seq).needsTCPAck
}

// complete handles the device's completion of request seq, and appends the
// owner's completions to out.
func (s *sendQueue) complete(seq uint64, out []verbs.Completion) []verbs.Completion {
	if !s.outstanding(seq) {
		return out
	}
	s.slot(seq).awaitsPeer = false
	return s.retire(seq+1, out)
}

// retire records that the device has processed the first n requests. It retires
// as many as it can, and appends the owner's completions to out.
func (s *sendQueue) retire(n uint64, out []verbs.Completion) []verbs.Completion {
	s.processed = max(s.processed, min(n, s.posted.Load()))
	seq := s.retired.Load()
	for ; seq < s.processed; seq++ {
		slot := s.slot(seq)
		if slot.awaitsPeer {
			break
		}
		if slot.ownerSignaled {
			out = append(out, verbs.Completion{ID: slot.id, Op: slot.op})
		}
	}
	s.retired.Store(seq)
	return out
}

// A backlog describes unretired requests, up to the first that is signaled.
type backlog struct {
	// signaled means that the device owes a completion.
	signaled bool
	// bytes is how much must cross the wire before that completion, and readBytes is the
	// part of that which Reads fetch.
	bytes, readBytes int64
	// needsReceive means that a receiver that is not ready could delay them.
	needsReceive bool
}

// backlogBefore describes the unretired requests among the first n.
func (s *sendQueue) backlogBefore(n uint64) (b backlog) {
	for seq := s.retired.Load(); seq < n && !b.signaled; seq++ {
		slot := s.slot(seq)
		b.signaled = slot.signaled
		b.bytes += int64(slot.length)
		if slot.op == verbs.OpRead {
			b.readBytes += int64(slot.length)
		}
		if slot.op == verbs.OpSend || slot.op == verbs.OpSendImm || slot.op == verbs.OpWriteImm {
			b.needsReceive = true
		}
	}
	return b
}
