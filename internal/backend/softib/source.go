package softib

import "github.com/rdmaconn/rdmaconn/internal/verbs"

// SetBufferSource implements verbs.LazyReceiver.
func (q *qp) SetBufferSource(s verbs.BufferSource) {
	q.port.mu.Lock()
	defer q.port.mu.Unlock()
	q.rc.SetBufferSource(s)
}
