package datagram

import (
	"errors"
	"net/netip"
	"os"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// inboxDepth is how many messages wait for Read, apart from those in queue pairs and
// streams. While the inbox is full, a queue pair drops what it has no room for, and
// a stream makes its peer wait.
const inboxDepth = 128

// A message is a received message that waits in the inbox.
type message struct {
	payload *bufpool.Buffer
	from    *Addr
}

// consume copies as much of the message as fits to b, releases the message, and
// returns its whole size.
func (m message) consume(b []byte) (size int) {
	size = len(m.payload.Bytes)
	copy(b, m.payload.Bytes)
	m.payload.Release()
	return size
}

// Read receives one message. If b is too short for it, b is filled and the error
// is a *verbs.SizeError.
func (t *Table) Read(b []byte) (int, *Addr, error) {
	t.reading.Add(1)
	defer t.reading.Add(-1)
	for {
		size, from, err := t.tryRead(b)
		if err != nil {
			return 0, nil, err
		}
		if from == nil {
			continue
		}
		t.received.Add(1)
		if size > len(b) {
			t.increment(&t.counters.Truncated)
			return len(b), from, &verbs.SizeError{What: "received message", Size: size, Limit: len(b)}
		}
		return size, from, nil
	}
}

// tryRead waits once for a message. If it returns no sender and no error, the caller
// must call it again.
func (t *Table) tryRead(b []byte) (size int, from *Addr, err error) {
	direct, expired, directStarted := t.gate.beginRead()
	if direct != nil {
		defer direct.readers.Done()
	}
	if isClosed(expired) || t.ctx.Err() != nil {
		return 0, nil, t.deadlineErr()
	}
	if direct != nil {
		select {
		case m := <-t.inbox: // it was left there by an earlier socket
			return m.consume(b), m.from, nil
		default:
			return direct.tryReadDirectly(b)
		}
	}
	select {
	case m := <-t.inbox:
		return m.consume(b), m.from, nil
	case <-expired:
	case <-directStarted:
	case <-t.ctx.Done():
	}
	return 0, nil, nil
}

// tryReadDirectly is tryRead for a reader that waits in the socket's queue pair.
func (s *Socket) tryReadDirectly(b []byte) (size int, from *Addr, err error) {
	d, err := s.qp.Receive(b)
	switch {
	case err == nil:
		return d.Len, s.table.recordDatagram(s, d.From), nil
	case !errors.Is(err, os.ErrDeadlineExceeded):
		s.fail(s.handleError(err))
	case s.table.gate.isDirect(s):
		// The deadline is the caller's, and not the one that stops direct reads.
		return 0, nil, s.table.deadlineErr()
	}
	return 0, nil, nil
}

// receiveIntoInbox moves datagrams to the inbox until the socket ends.
func (s *Socket) receiveIntoInbox() {
	for s.ctx.Err() == nil {
		payload := bufpool.Get(maxMTU)
		d, err := s.qp.Receive(payload.Bytes)
		if err != nil {
			s.fail(s.handleError(err))
			return
		}
		payload.Bytes = payload.Bytes[:min(d.Len, maxMTU)]
		from := s.table.recordDatagram(s, d.From)
		if from == nil {
			payload.Release()
			continue
		}
		select {
		case s.table.inbox <- message{payload: payload, from: from}:
		case <-s.ctx.Done():
		}
	}
}

// recordDatagram confirms the sender of a datagram and returns its address. It
// returns nil if the datagram must be dropped. It takes t.mu.
func (t *Table) recordDatagram(s *Socket, from verbs.Destination) *Addr {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.senders[s.senderKey(from.Addr, from.LID, from.QPN)]; p != nil {
		if !p.resolved {
			p.setDestination(from)
		}
		t.markUsedLocked(p, time.Now())
		t.confirmLocked(p)
		return p.addr
	}
	// A reply must not go to one of the fabric's management queue pairs.
	if t.cfg.Only.IsValid() || from.QPN < minQPN {
		t.counters.Filtered++
		return nil
	}
	if s.lastPortless == nil || s.lastPortless.replyTo != from {
		remote := netip.AddrPortFrom(from.Addr, 0)
		s.lastPortless = &Addr{network: t.cfg.Network, remote: remote, via: s, replyTo: from}
	}
	return s.lastPortless
}
