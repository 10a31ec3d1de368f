package endpoint

import (
	"errors"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Snapshot returns the endpoint's state. It sends nothing. The unread bytes are those in
// the inbox, and the unacknowledged ones those of Sends and Writes.
func (e *Endpoint) Snapshot() closing.Snapshot {
	e.driver.Lock()
	defer e.driver.Unlock()
	s := closing.Snapshot{
		Unread:  e.inbox.unreadBytes(),
		Unacked: e.sends.unproven + outgoingBytes(&e.sends.waiting) + outgoingBytes(&e.sends.posted),
		Closing: e.closed,
	}
	switch {
	case e.err == nil && !e.stopping:
		s.RoundTrip = e.qp.Delivery().RoundTrip
	case errors.Is(e.err, verbs.ErrDisconnected):
		s.PeerClosed = true
	case !e.closed:
		s.Err = e.err
	}
	return s
}

func (in *inbox) unreadBytes() (n int64) {
	for i := range in.unread {
		n += int64(len(in.data(in.index(i))))
	}
	return n
}

func outgoingBytes(tasks *taskList) (n int64) {
	for t := tasks.first; t != nil; t = t.next {
		if t.op != verbs.OpRead {
			n += int64(t.memory.Len)
		}
	}
	return n
}
