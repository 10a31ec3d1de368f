package stream

import (
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A recvQueue keeps receives posted for the peer's words. Each word uses up one.
type recvQueue struct {
	depth   int
	credits uint16 // how many data messages may be in flight
	posted  int
	nextID  int // of the next receive to post
	// words has room for one word for each receive. It is empty if the wire carries
	// words as immediate data, which arrives in the completion itself.
	words        verbs.Segment
	dataMessages uint16 // how many have been received, modulo 65536
}

func (q *recvQueue) setDepth(depth int) {
	q.depth = depth
	q.credits = uint16(depth - min(spareReceives, depth/2))
}

// creditLimit returns the limit to grant the peer, once all receives are posted.
func (q *recvQueue) creditLimit() uint16 { return q.dataMessages + q.credits }

// low reports whether an eighth of the receives is used up, which is enough to be
// worth reposting.
func (q *recvQueue) low() bool { return (q.depth-q.posted)*8 >= q.depth }

// A recvBatch is scratch space for repost. It is pooled so that idle streams hold none.
type recvBatch struct {
	requests [RecvDepth]verbs.RecvWR
	segments [RecvDepth]verbs.Segment
}

var recvBatches = sync.Pool{New: func() any { return new(recvBatch) }}

// repost replaces the receives that have been used up.
func (q *recvQueue) repost(qp verbs.QP) error {
	n := q.depth - q.posted
	if n == 0 {
		return nil
	}
	b := recvBatches.Get().(*recvBatch)
	defer recvBatches.Put(b)
	for i := range n {
		b.requests[i] = verbs.RecvWR{ID: uint64(q.nextID)}
		if len(q.words.Buf) > 0 {
			b.segments[i] = verbs.Segment{Buf: q.words.Buf[q.nextID*wordLen:][:wordLen], Key: q.words.Key}
			b.requests[i].Segments = b.segments[i : i+1]
		}
		q.nextID++
		if q.nextID == q.depth {
			q.nextID = 0
		}
	}
	q.posted = q.depth
	return qp.PostRecv(b.requests[:n])
}
