package stream

import (
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A bounceBuffer is the registered memory into which data is copied for a device
// to send. It is circular, and is indexed by the send queue's count of bytes.
type bounceBuffer struct {
	account *account
	maxSize int
	base    verbs.Segment // the memory that the stream always has
	grown   *verbs.Region // nil while base is in use
	current verbs.Segment // base or grown; its length is a power of two
	// growRequests counts the times that a writer has found the buffer full at its
	// current size, while it was allowed to grow.
	growRequests int
	growing      bool // a larger buffer is being registered
	retired      []retiredRegion
}

// A retiredRegion is freed when the device has finished sending from it.
type retiredRegion struct {
	region    *verbs.Region
	busyUntil queuePos
}

// next returns the memory from the queue's position to the end of the buffer. Only
// the first q.freeBytes() bytes of it are free.
func (b *bounceBuffer) next(q *sendQueue) verbs.Segment {
	buf := b.current.Buf
	return verbs.Segment{Buf: buf[int(q.posted.bytes)&(len(buf)-1):], Key: b.current.Key}
}

// grow is called when a writer finds the buffer full. The buffer may become larger
// before grow returns, or later.
func (b *bounceBuffer) grow(q *sendQueue) {
	limit := min(b.maxSize, b.account.share())
	size := max(len(b.current.Buf), baseBounce) * growthFactor
	for size > limit {
		size /= 2
	}
	if size <= len(b.current.Buf) || b.growing {
		return
	}
	// A registration that has failed is too costly to try again at every wait.
	const retryEvery = 64
	b.growRequests++
	if b.growRequests%retryEvery != 1 {
		return
	}
	b.growing = true
	b.account.alloc(size, 0, func(region *verbs.Region) {
		b.growing = false
		if region != nil {
			// Held data still fits in one piece, because size is a multiple of the old size.
			b.shrink(q)
			b.grown = region
			b.current = region.Segment(0, size)
			q.setBounceSize(size)
		}
	})
}

// shrink returns to the base memory. Requests may still be in flight from it, but
// the queue's freeBytes keeps a writer from overwriting their data.
func (b *bounceBuffer) shrink(q *sendQueue) {
	if b.grown != nil {
		b.retire(b.grown, q.posted, q)
	}
	b.grown = nil
	b.current = b.base
	b.growRequests = 0
	q.setBounceSize(len(b.base.Buf))
}

// retire has r freed once q has reached busyUntil.
func (b *bounceBuffer) retire(r *verbs.Region, busyUntil queuePos, q *sendQueue) {
	b.retired = append(b.retired, retiredRegion{r, busyUntil})
	b.freeRetired(q)
}

// freeRetired frees the retired regions that q has finished with.
func (b *bounceBuffer) freeRetired(q *sendQueue) {
	for len(b.retired) > 0 && q.reached(b.retired[0].busyUntil) {
		b.account.free(b.retired[0].region)
		b.retired = slices.Delete(b.retired, 0, 1)
	}
}
