package endpoint

import "github.com/rdmaconn/rdmaconn/internal/verbs"

// An inbox is a ring of the endpoint's own receive buffers. Each is either posted
// or holds an unread message. A posted buffer cannot be taken back, so copying
// from the inbox is what lets a caller cancel a receive.
type inbox struct {
	region  *verbs.Region
	buffers []verbs.Segment
	// completions[i] describes the message in buffers[i].
	completions []verbs.Completion
	// oldest is the index of the first of the unread messages.
	oldest int
	unread int
}

// OpenInbox posts a buffer of size bytes for each receive that the queue pair
// holds. The caller calls it once, straight after New, and only without direct
// receives.
func (e *Endpoint) OpenInbox(size int) error {
	depth := e.Limits().ReceiveDepth
	region, err := e.qp.Domain().Register(make([]byte, depth*size), verbs.LocalWrite)
	if err != nil {
		return err
	}
	buffers := make([]verbs.Segment, depth)
	requests := make([]verbs.RecvWR, depth)
	for i := range depth {
		buffers[i] = region.Segment(i*size, size)
		requests[i].Segments = buffers[i : i+1]
	}
	e.driver.Lock()
	defer e.driver.Unlock()
	e.inbox = inbox{region: region, buffers: buffers, completions: make([]verbs.Completion, depth)}
	e.postReceives(requests)
	return nil
}

// index returns the index of the nth buffer after the oldest unread one.
func (in *inbox) index(n int) int {
	i := in.oldest + n
	if i >= len(in.buffers) {
		i -= len(in.buffers)
	}
	return i
}

// add records a message. The queue pair fills the buffers in the order of the ring.
func (in *inbox) add(c *verbs.Completion) {
	in.completions[in.index(in.unread)] = *c
	in.unread++
}

// deliverFromInbox copies unread messages to the waiting receives. It posts the
// buffers again before a caller can learn of the messages, because that caller
// may then tell the peer to send more.
func (e *Endpoint) deliverFromInbox() {
	in := &e.inbox
	requests := e.receives.requests[:0]
	for e.receives.waiting.first != nil && in.unread > 0 {
		t := e.receives.waiting.first
		message := &in.completions[in.oldest]
		size := int(message.Len)
		if message.Op == verbs.OpRecvWriteImm {
			size = 0 // it uses up a buffer, but puts nothing in it
		}
		if size > t.memory.Len {
			e.finish(t, &verbs.SizeError{What: "message", Size: size, Limit: t.memory.Len})
			continue
		}
		if err := t.memory.Fill(in.buffers[in.oldest].Buf[:size]); err != nil {
			e.finish(t, err)
			continue
		}
		t.result.setReceived(message)
		e.finish(t, nil)

		requests = append(requests, verbs.RecvWR{Segments: in.buffers[in.oldest : in.oldest+1]})
		in.oldest = in.index(1)
		in.unread--
	}
	e.postReceives(requests)
}
