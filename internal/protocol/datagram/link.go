package datagram

import (
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var errPeerClosed = errors.New("the peer closed the connection")

// A link carries one peer's messages, in both directions, as frames on a stream.
type link struct {
	table *Table
	peer  *peer
	addr  *Addr
	conn  *stream.Conn
	// localLID is the LID that the socket had when the link was made.
	localLID uint16
	// writeLock is held, by sending to it, while a frame is written. It is a channel
	// so that a deadline can end the wait for it.
	writeLock chan struct{}
	// retired is closed when the link takes no more messages.
	retired chan struct{}
	// lossReported means that an event has already said that messages may have been
	// lost. Table.mu guards it.
	lossReported bool
	// writeLock guards closed and closeErr.
	closed   bool
	closeErr error
}

// A retireMode says how a link that is retired treats a write in progress.
type retireMode uint8

const (
	// afterWriter lets the write finish, since the peer is expected to read it.
	afterWriter retireMode = iota
	// interruptWriter ends the write, which might otherwise wait for a dead peer. That
	// can lose a message whose write succeeded, so the caller must emit an event.
	interruptWriter
)

// startLinkLocked makes a link of conn, and starts to receive from it.
func (t *Table) startLinkLocked(p *peer, conn *stream.Conn, localLID uint16) *link {
	l := &link{
		table:     t,
		peer:      p,
		addr:      p.addr,
		conn:      conn,
		localLID:  localLID,
		writeLock: make(chan struct{}, 1),
		retired:   make(chan struct{}),
	}
	t.links[l] = struct{}{}
	t.running.Go(l.run)
	return l
}

func (l *link) lockWrites()   { l.writeLock <- struct{}{} }
func (l *link) unlockWrites() { <-l.writeLock }

// run receives messages until the stream ends, and then frees the link.
func (l *link) run() {
	err := readFrames(l.conn, l.deliver)
	l.streamEnded(err)
	if errors.Is(err, verbs.ErrProtocol) {
		l.conn.Abort()
		_ = l.close() // this only waits for the writer
	} else {
		err = l.close()
	}

	t, p := l.table, l.peer
	t.mu.Lock()
	defer t.mu.Unlock()
	// A link that was retired without an event may since have failed to deliver.
	if err != nil && !l.lossReported && !p.lossReported {
		t.emitLocked(Lost, p, err)
		if t.containsLocked(p) {
			t.emitLocked(Returned, p, nil) // writes to the peer never stopped working
		}
	}
	delete(t.links, l)
	t.counters.Connections--
}

// deliver passes a received message to the inbox, and waits if that is full.
func (l *link) deliver(payload *bufpool.Buffer) {
	t, p := l.table, l.peer
	t.mu.Lock()
	if p.link == l {
		t.markUsedLocked(p, time.Now())
		t.confirmLocked(p)
	}
	t.mu.Unlock()
	select {
	case t.inbox <- message{payload: payload, from: l.addr}:
	case <-t.ctx.Done():
		payload.Release() // reading continues, so that the peer's Close can finish too
	}
}

// streamEnded tells the table that a read or a write has failed with err. It takes
// Table.mu.
func (l *link) streamEnded(err error) {
	t, p := l.table, l.peer
	t.mu.Lock()
	defer t.mu.Unlock()
	if p.link != l || t.closed {
		return
	}
	if err == io.EOF || errors.Is(err, syscall.EPIPE) {
		// The peer has probably closed its port too, which the next write will find out.
		p.resolved = false
		t.disconnectLocked(p, errPeerClosed, afterWriter)
		return
	}
	t.markLostLocked(p, err)
}

// retireLocked shuts down writing, in the background. The peer then reads what has
// been written and closes its end, which ends run.
func (l *link) retireLocked(mode retireMode) {
	l.lossReported = mode == interruptWriter
	close(l.retired)
	l.table.running.Go(func() {
		if mode == afterWriter {
			l.lockWrites()
			defer l.unlockWrites()
		}
		_ = l.conn.CloseWrite() // run reports a stream that has failed
	})
}

// send writes one message. canRetry means that the message has not arrived and never
// will, and that there may be another way to the peer by now.
func (l *link) send(b []byte, expired <-chan struct{}) (canRetry bool, err error) {
	if err := verbs.CheckSize("message", len(b), MaxMessage); err != nil {
		return false, err
	}
	t := l.table
	select {
	case l.writeLock <- struct{}{}:
	case <-l.retired:
		return true, fmt.Errorf("%w: connections to it keep ending", verbs.ErrPeerLost)
	case <-expired:
		return false, t.deadlineErr()
	}
	frame := bufpool.Get(headerLen + len(b))
	frame.Bytes = appendFrame(frame.Bytes[:0], b)
	n, err := t.gate.writeTo(l, frame.Bytes)
	timedOut := errors.Is(err, os.ErrDeadlineExceeded)
	// If Close has cut the frame short, the peer drops it and no other follows.
	if timedOut && n > 0 && !t.gate.isClosed() {
		go l.finishFrame(frame, n) // it keeps writeLock, so close waits for it
		return false, nil
	}
	frame.Release()
	l.unlockWrites()
	switch {
	case err == nil:
		return false, nil
	case timedOut || t.Err() != nil:
		return false, t.deadlineErr()
	}
	l.streamEnded(err)
	return true, fmt.Errorf("%w: %s", verbs.ErrPeerLost, err.Error())
}

// finishFrame writes the rest of a frame that a deadline has interrupted. The part
// that was written cannot be taken back, and would corrupt the next frame. It needs
// writeLock, and releases both that and frame.
func (l *link) finishFrame(frame *bufpool.Buffer, written int) {
	_ = l.conn.SetWriteDeadline(time.Time{})
	if _, err := l.conn.Write(frame.Bytes[written:]); err != nil {
		l.streamEnded(err)
	}
	frame.Release()
	l.unlockWrites()
}

// readFrames passes each message to deliver, which must release it, until r ends. A
// writer withdraws a frame by ending the stream in the middle of it, so that gives
// io.EOF too.
func readFrames(r io.Reader, deliver func(*bufpool.Buffer)) error {
	readFull := func(b []byte) error {
		_, err := io.ReadFull(r, b)
		if err == io.ErrUnexpectedEOF {
			return io.EOF
		}
		return err
	}
	header := new([headerLen]byte)
	for {
		if err := readFull(header[:]); err != nil {
			return err
		}
		kind, size, err := parseHeader(header)
		if err != nil {
			return err
		}
		payload := bufpool.Get(size)
		if err := readFull(payload.Bytes); err != nil {
			return err
		}
		if kind == frameMessage {
			deliver(payload)
		} else {
			payload.Release()
		}
	}
}
