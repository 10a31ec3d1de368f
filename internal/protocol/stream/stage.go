package stream

import (
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A stage is the registered memory through which data passes on its way to a
// device. It is a ring, indexed by the send queue's count of bytes.
type stage struct {
	account *account
	max     int
	base    verbs.Segment
	grown   *verbs.Region
	current verbs.Segment // its length is a power of two
	// crowded counts the waits for space since growth was last tried.
	crowded int
	retired []retiredRegion
}

// A retiredRegion is freed when the device has finished with it.
type retiredRegion struct {
	region *verbs.Region
	until  mark
}

// room returns the contiguous space at the queue's position, which is free up
// to the queue's freeBytes.
func (s *stage) room(q *sendQueue) verbs.Segment {
	buf := s.current.Buf
	return verbs.Segment{Buf: buf[int(q.posted.bytes)&(len(buf)-1):], Key: s.current.Key}
}

// grow is called when a writer finds the stage full, and reports whether it is
// now larger.
func (s *stage) grow(q *sendQueue) bool {
	// A registration that failed is too dear to try at every wait.
	const retryEvery = 64
	size := len(s.current.Buf) * growth
	if size > s.max || size > s.account.share() {
		return false
	}
	if s.crowded++; s.crowded%retryEvery != 1 {
		return false
	}
	region := s.account.alloc(size, 0)
	if region == nil {
		return false
	}
	s.shrink(q)
	s.grown, s.current, q.byteLimit = region, region.Segment(0, size), size
	return true
}

// shrink returns to the base, which is safe to reuse as far as freeBytes says.
func (s *stage) shrink(q *sendQueue) {
	if s.grown != nil {
		s.retire(s.grown, q.posted, q)
	}
	s.grown, s.current, s.crowded, q.byteLimit = nil, s.base, 0, len(s.base.Buf)
}

func (s *stage) retire(r *verbs.Region, until mark, q *sendQueue) {
	s.retired = append(s.retired, retiredRegion{r, until})
	s.reap(q)
}

// reap frees the retired regions that the queue has finished with.
func (s *stage) reap(q *sendQueue) {
	for len(s.retired) > 0 && q.reached(s.retired[0].until) {
		s.account.free(s.retired[0].region)
		s.retired = slices.Delete(s.retired, 0, 1)
	}
}
