package datagram

import (
	"errors"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// inboxDepth is how many messages wait for Read beyond those in queue pairs and
// streams. When it is full, the first drop what comes and the second hold it back.
const inboxDepth = 128

// A message is a pooled buffer.
type message struct {
	data []byte
	from *Addr
}

var small, large sync.Pool

func newMessage(size int) *message {
	pool, capacity := poolFor(size)
	m, ok := pool.Get().(*message)
	if !ok {
		m = &message{data: make([]byte, capacity)}
	}
	m.data = m.data[:size]
	return m
}

func (m *message) free() {
	pool, _ := poolFor(cap(m.data))
	m.from = nil
	pool.Put(m)
}

func poolFor(size int) (pool *sync.Pool, capacity int) {
	if size <= headerLen+maxMTU {
		return &small, headerLen + maxMTU
	}
	return &large, headerLen + MaxMessage
}

// Read receives one message. If b is too short for it, b is filled and the error
// is a *verbs.SizeError.
func (t *Table) Read(b []byte) (int, *Addr, error) {
	for {
		size, from, err := t.next(b)
		if err != nil {
			return 0, nil, err
		}
		if from == nil {
			continue
		}
		t.received.Add(1)
		if size > len(b) {
			t.count(&t.counters.Truncated)
			return len(b), from, &verbs.SizeError{What: "received message", Size: size, Limit: len(b)}
		}
		return size, from, nil
	}
}

// next waits once. With no sender and no error, it must be called again.
func (t *Table) next(b []byte) (size int, from *Addr, err error) {
	s, expired, redirected := t.enter()
	if s != nil {
		defer s.readers.Done()
	}
	if isClosed(expired) || t.ctx.Err() != nil {
		return 0, nil, t.whyExpired()
	}
	if s != nil {
		select {
		case m := <-t.inbox: // left by an earlier socket
			return m.take(b)
		default:
			return s.receive(b)
		}
	}
	select {
	case m := <-t.inbox:
		return m.take(b)
	case <-expired:
	case <-redirected:
	case <-t.ctx.Done():
	}
	return 0, nil, nil
}

func (m *message) take(b []byte) (size int, from *Addr, err error) {
	defer m.free()
	copy(b, m.data)
	return len(m.data), m.from, nil
}

// receive is next for a reader that waits in the queue pair.
func (s *Socket) receive(b []byte) (size int, from *Addr, err error) {
	d, err := s.qp.Receive(b)
	switch {
	case err == nil:
		return d.Len, s.table.hear(s, d.From), nil
	case !errors.Is(err, os.ErrDeadlineExceeded):
		s.fail(s.explain(err))
	case s.table.isDirect(s):
		return 0, nil, s.table.whyExpired()
	}
	return 0, nil, nil
}

// pump moves datagrams to the inbox until the socket ends.
func (s *Socket) pump() {
	for s.ctx.Err() == nil {
		m := newMessage(maxMTU)
		d, err := s.qp.Receive(m.data)
		if err != nil {
			s.fail(s.explain(err))
			return
		}
		if m.data, m.from = m.data[:min(d.Len, maxMTU)], s.table.hear(s, d.From); m.from == nil {
			m.free()
			continue
		}
		select {
		case s.table.inbox <- m:
		case <-s.ctx.Done():
		}
	}
}

// hear returns the address of a datagram's sender, or nil if it is not wanted.
func (t *Table) hear(s *Socket, from verbs.Destination) *Addr {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.senders[s.sender(from.Addr, from.LID, from.QPN)]; p != nil {
		if !p.resolved {
			p.setDestination(from)
		}
		t.touch(p, time.Now())
		t.confirm(p)
		return p.addr
	}
	// Queue pairs 0 and 1 are the fabric's own, and a reply must not go to them.
	if t.cfg.Only.IsValid() || from.QPN <= 1 {
		t.counters.Filtered++
		return nil
	}
	if s.nameless == nil || s.nameless.back != from {
		s.nameless = &Addr{network: t.cfg.Network, remote: netip.AddrPortFrom(from.Addr, 0), via: s, back: from}
	}
	return s.nameless
}
