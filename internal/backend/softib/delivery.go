package softib

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Delivery implements verbs.QP.
func (q *qp) Delivery() verbs.Delivery {
	p := q.port
	p.mu.Lock()
	defer p.mu.Unlock()
	d := q.rc.Delivery(time.Since(p.epoch))
	d.ReceiveLimit = q.receiveLimitLocked()
	return d
}
