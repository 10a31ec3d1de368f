package endpoint

import (
	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An inbox is a ring of the endpoint's own receives. Each is either posted or holds
// an unread message. A posted receive cannot be taken back, so copying from the inbox
// is what lets a caller cancel one. A receive's request ID is its index in the ring.
type inbox struct {
	// completions[i] describes the message of receive i.
	completions []verbs.Completion
	// oldest is the index of the first of the unread messages.
	oldest int
	unread int

	// A queue pair that is a verbs.LazyReceiver gets its buffers from borrowed. For any
	// other, that is nil, and receive i always has segments[i], which is in region.
	borrowed *borrowedBuffers
	region   *verbs.Region
	segments []verbs.Segment
}

// borrowedBuffers holds a buffer from the process's pool for each message that is arriving
// or unread, so an idle endpoint has none.
//
// It needs no lock. Only the queue pair uses a receive's element from the post to the
// completion, and only the endpoint from then on.
type borrowedBuffers struct {
	maxSize int
	buffers []*bufpool.Buffer
}

// ReceiveBuffer implements verbs.BufferSource.
func (b *borrowedBuffers) ReceiveBuffer(id uint64, size int) []byte {
	b.buffers[id] = bufpool.Get(min(size, b.maxSize))
	return b.buffers[id].Bytes
}

// release returns the buffer of receive i to the pool, if it has one.
func (b *borrowedBuffers) release(i int) {
	if buf := b.buffers[i]; buf != nil {
		b.buffers[i] = nil
		buf.Release()
	}
}

// OpenInbox posts as many receives as the queue pair holds, each for a message of up to
// size bytes. The caller calls it once, straight after New, and only without direct
// receives.
func (e *Endpoint) OpenInbox(size int) error {
	depth := e.Limits().ReceiveDepth
	in := inbox{completions: make([]verbs.Completion, depth)}
	if qp, ok := e.qp.(verbs.LazyReceiver); ok {
		in.borrowed = &borrowedBuffers{maxSize: size, buffers: make([]*bufpool.Buffer, depth)}
		qp.SetBufferSource(in.borrowed)
	} else if err := in.register(e.qp.Domain(), size); err != nil {
		return err
	}
	requests := make([]verbs.RecvWR, depth)
	for i := range requests {
		requests[i] = in.request(i)
	}
	e.driver.Lock()
	defer e.driver.Unlock()
	e.inbox = in
	e.postReceives(requests)
	e.receives.requests = nil // later posts are seldom this long
	return nil
}

// register gives each receive a registered buffer of size bytes.
func (in *inbox) register(domain verbs.Domain, size int) error {
	depth := len(in.completions)
	region, err := domain.Register(make([]byte, depth*size), verbs.LocalWrite)
	if err != nil {
		return err
	}
	in.region = region
	in.segments = make([]verbs.Segment, depth)
	for i := range in.segments {
		in.segments[i] = region.Segment(i*size, size)
	}
	return nil
}

// request returns the request that posts receive i.
func (in *inbox) request(i int) verbs.RecvWR {
	if in.borrowed != nil {
		return verbs.RecvWR{ID: uint64(i)}
	}
	return verbs.RecvWR{ID: uint64(i), Segments: in.segments[i : i+1]}
}

// index returns the index of the nth receive after the oldest unread one.
func (in *inbox) index(n int) int {
	i := in.oldest + n
	if i >= len(in.completions) {
		i -= len(in.completions)
	}
	return i
}

// add records a message. The queue pair completes the receives in the order of the ring.
func (in *inbox) add(c *verbs.Completion) {
	in.completions[in.index(in.unread)] = *c
	in.unread++
}

// data returns the bytes of the unread message of receive i.
func (in *inbox) data(i int) []byte {
	message := &in.completions[i]
	switch {
	case message.Op == verbs.OpRecvWriteImm:
		return nil // it uses up a receive, but its bytes go to exposed memory
	case in.borrowed != nil:
		return in.borrowed.buffers[i].Bytes[:message.Len]
	}
	return in.segments[i].Buf[:message.Len]
}

// removeOldest drops the oldest unread message, and returns the request that posts its
// receive again.
func (in *inbox) removeOldest() verbs.RecvWR {
	i := in.oldest
	in.oldest = in.index(1)
	in.unread--
	if in.borrowed != nil {
		in.borrowed.release(i)
	}
	return in.request(i)
}

// close drops the unread messages, once the queue pair is closed.
func (in *inbox) close() {
	if in.borrowed != nil {
		clear(in.borrowed.buffers) // the queue pair still points to them
	}
	*in = inbox{}
}

// deliverFromInbox copies unread messages to the waiting receives. It posts the
// inbox's receives again before a caller can learn of the messages, because that
// caller may then tell the peer to send more.
func (e *Endpoint) deliverFromInbox() {
	in := &e.inbox
	requests := e.receives.requests[:0]
	for e.receives.waiting.first != nil && in.unread > 0 {
		t := e.receives.waiting.first
		data := in.data(in.oldest)
		if len(data) > t.memory.Len {
			e.finish(t, &verbs.SizeError{What: "message", Size: len(data), Limit: t.memory.Len})
			continue
		}
		if err := t.memory.Fill(data); err != nil {
			e.finish(t, err)
			continue
		}
		t.result.setReceived(&in.completions[in.oldest])
		e.finish(t, nil)
		requests = append(requests, in.removeOldest())
	}
	e.postReceives(requests)
}
