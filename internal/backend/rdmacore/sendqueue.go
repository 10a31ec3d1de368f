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
	// wanted means that the owner asked for a completion, and signaled that
	// the device was asked for one.
	wanted, signaled bool
	// overtaken marks an iWARP Read or flush until it completes, which later
	// requests may do first.
	overtaken bool
	// byTCP marks a flush whose completion proves nothing until TCP has had its say.
	byTCP bool
}

// A sendQueue numbers the owner's requests and turns the device's completions
// into the owner's, in order. One goroutine adds while another completes.
type sendQueue struct {
	slots []sendSlot
	// posted and retired count requests from the start.
	posted, retired atomic.Uint64
	// left counts the requests that are known to have been carried out, or if
	// they are overtaken, begun.
	left uint64
}

func (s *sendQueue) init(depth int) {
	s.slots = make([]sendSlot, 1<<bits.Len(uint(depth-1)))
}

func (s *sendQueue) slot(seq uint64) *sendSlot { return &s.slots[seq&uint64(len(s.slots)-1)] }

// complete takes the completion of request seq.
func (s *sendQueue) complete(seq uint64, out []verbs.Completion) []verbs.Completion {
	if seq < s.retired.Load() || seq >= s.posted.Load() {
		return out
	}
	s.slot(seq).overtaken = false
	return s.pass(seq+1, out)
}

// pass takes word that the device has got past the first n requests.
func (s *sendQueue) pass(n uint64, out []verbs.Completion) []verbs.Completion {
	s.left = max(s.left, min(n, s.posted.Load()))
	seq := s.retired.Load()
	for ; seq < s.left; seq++ {
		slot := s.slot(seq)
		if slot.overtaken {
			break
		}
		if slot.wanted {
			out = append(out, verbs.Completion{ID: slot.id, Op: slot.op})
		}
	}
	s.retired.Store(seq)
	return out
}

// A backlog describes unretired requests to the watchdog.
type backlog struct {
	// signaled means that a completion is due, and bytes is what must cross
	// the wire before the next one.
	signaled bool
	bytes    int64
	// needsReceive means that a receiver that is not ready could hold them up.
	needsReceive bool
}

// before describes the unretired requests among the first n.
func (s *sendQueue) before(n uint64) (b backlog) {
	for seq := s.retired.Load(); seq < n && !b.signaled; seq++ {
		slot := s.slot(seq)
		b.signaled = slot.signaled
		b.bytes += int64(slot.length)
		b.needsReceive = b.needsReceive || slot.op == verbs.OpSend || slot.op == verbs.OpSendImm || slot.op == verbs.OpWriteImm
	}
	return b
}
