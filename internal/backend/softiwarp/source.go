package softiwarp

import "github.com/rdmaconn/rdmaconn/internal/verbs"

// SetBufferSource implements verbs.LazyReceiver.
func (q *qp) SetBufferSource(s verbs.BufferSource) {
	q.rx.mu.Lock()
	defer q.rx.mu.Unlock()
	q.rx.source = s
}

// takeReceive moves the oldest posted receive to rx.recv, for the Send whose first
// segment is in rx.fpdu. It reports whether there was one. The caller holds rx.mu.
func (q *qp) takeReceive() bool {
	r := &q.rx
	if !q.takeBuffer(&q.recvs, &r.recv) {
		return false
	}
	size := verbs.UnknownSize
	if r.fpdu.hdr.Last {
		size = r.fpdu.left
	}
	r.recv.Borrow(r.source, size)
	return true
}
