package datagram

import (
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A link carries one peer's messages, both ways, as frames on a stream.
type link struct {
	table  *Table
	peer   *peer
	addr   *Addr
	conn   *stream.Conn
	ownLID uint16
	// turn is held while a frame is being written.
	turn chan struct{}
	// retired is closed when the link takes no more messages.
	retired chan struct{}
	// reported means that an event has told of its loss. It is under the table's lock.
	reported bool
	// closed and closeErr go with the turn.
	closed   bool
	closeErr error
}

// addLink starts to receive from conn. The table is locked.
func (t *Table) addLink(p *peer, conn *stream.Conn, ownLID uint16) *link {
	l := &link{
		table: t, peer: p, addr: p.addr, conn: conn, ownLID: ownLID,
		turn: make(chan struct{}, 1), retired: make(chan struct{}),
	}
	t.links[l] = struct{}{}
	t.running.Go(l.run)
	return l
}

func (l *link) inTurn(do func() error) error {
	l.turn <- struct{}{}
	defer func() { <-l.turn }()
	return do()
}

// close waits for the frame in hand, and for all to have reached the peer.
func (l *link) close() error {
	return l.inTurn(func() error {
		if !l.closed {
			l.closed, l.closeErr = true, l.conn.Close()
		}
		return l.closeErr
	})
}

func (l *link) run() {
	t := l.table
	err := readFrames(l.conn, l.deliver)
	l.ended(err)
	if errors.Is(err, verbs.ErrProtocol) {
		l.conn.Abort()
		_ = l.close() // this only waits for the writer
	} else {
		err = l.close()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	// A link that was retired in good order may have failed to deliver since.
	if p := l.peer; err != nil && !l.reported && !p.announced {
		if t.emit(Lost, p, err); t.holds(p) {
			t.emit(Returned, p, nil) // writes to it never stopped
		}
	}
	delete(t.links, l)
	t.counters.Connections--
}

// readFrames passes on each message until r ends. An end in mid-frame is how a
// writer withdraws one, and so is io.EOF too.
func readFrames(r io.Reader, deliver func(*message)) error {
	header := new([headerLen]byte)
	read := func(b []byte) error {
		if _, err := io.ReadFull(r, b); err != io.ErrUnexpectedEOF {
			return err
		}
		return io.EOF
	}
	for {
		if err := read(header[:]); err != nil {
			return err
		}
		kind, size, err := parseHeader(header)
		if err != nil {
			return err
		}
		m := newMessage(size)
		if err := read(m.data); err != nil {
			return err
		}
		if kind == frameMessage {
			deliver(m)
		} else {
			m.free()
		}
	}
}

func (l *link) deliver(m *message) {
	t := l.table
	t.mu.Lock()
	if p := l.peer; p.link == l {
		t.touch(p, time.Now())
		t.confirm(p)
	}
	t.mu.Unlock()
	m.from = l.addr
	select {
	case t.inbox <- m:
	case <-t.ctx.Done(): // reading goes on, so that the peer's Close can finish too
		m.free()
	}
}

var errPeerClosed = errors.New("the peer closed the connection")

// ended tells the table that reading or writing has met err.
func (l *link) ended(err error) {
	t, p := l.table, l.peer
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case p.link != l || t.closed:
	case err == io.EOF || errors.Is(err, syscall.EPIPE):
		// It has probably closed its port too, which the next write will find out.
		p.resolved = false
		t.disconnect(p, errPeerClosed, false)
	default:
		t.lose(p, err)
	}
}

// retire has the peer read what has been written, and then close. If it is not
// expected to, urgent cuts short a writer that would wait for it. That may cost a
// message whose write succeeded, so the caller must emit an event.
func (l *link) retire(urgent bool) {
	l.reported = urgent
	close(l.retired)
	l.table.running.Go(func() {
		// Reading reports a failure.
		if urgent {
			_ = l.conn.CloseWrite()
		} else {
			_ = l.inTurn(l.conn.CloseWrite)
		}
	})
}

// send writes one message. again means that it has not arrived and never will,
// and that there may be another way by now.
func (l *link) send(b []byte, expired <-chan struct{}) (again bool, err error) {
	t := l.table
	select {
	case l.turn <- struct{}{}:
	case <-l.retired:
		return true, fmt.Errorf("%w: connections to it keep ending", verbs.ErrPeerLost)
	case <-expired:
		return false, t.whyExpired()
	}
	m := newMessage(headerLen + len(b))
	n, err := t.writeTo(l, appendFrame(m.data[:0], b))
	timedOut := errors.Is(err, os.ErrDeadlineExceeded)
	if timedOut && n > 0 {
		go l.finish(m, n) // close waits for it
		return false, nil
	}
	m.free()
	<-l.turn
	switch {
	case err == nil:
		return false, nil
	case timedOut || t.Err() != nil:
		return false, t.whyExpired()
	}
	l.ended(err)
	return true, fmt.Errorf("%w: %s", verbs.ErrPeerLost, err.Error())
}

// finish writes the rest of a frame that a deadline has cut, which can be neither
// taken back nor left as it is.
func (l *link) finish(m *message, written int) {
	_ = l.conn.SetWriteDeadline(time.Time{})
	if _, err := l.conn.Write(m.data[written:]); err != nil {
		l.ended(err)
	}
	m.free()
	<-l.turn
}

// closeWithin is close with a bound, for a peer that has stopped reading.
func (l *link) closeWithin(timeout time.Duration) error {
	limit := time.AfterFunc(timeout, l.conn.Abort)
	err := l.close()
	if !limit.Stop() && err != nil {
		err = fmt.Errorf("its last message was not taken within %v", timeout)
	}
	if err != nil {
		return fmt.Errorf("connection to %v: %w", l.addr, err)
	}
	return nil
}
