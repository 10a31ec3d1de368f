package multipath

import (
	"fmt"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

var errReset = fmt.Errorf("%w: it abandoned the connection", verbs.ErrPeerLost)

// closeState is the part of a Conn that ends it in good order. Its states only move
// forward. Failure is separate: Conn.err can be set in any of them.
type closeState struct {
	local          localState
	peer           peerState
	postCloseWrite stream.PostCloseWrite
}

// A localState says how far this end has closed.
//
//	localOpen -> (localWriteShutdown) -> localClosed -> localCloseAcked
type localState uint8

const (
	localOpen          localState = iota
	localWriteShutdown            // CloseWrite was called, so flagEnd is sent
	localClosed                   // Close or Abort was called; Close sends flagClosed too
	localCloseAcked               // flagDone has come: the peer needs nothing more
)

// A peerState says how far the peer has closed. Its CloseWrite changes only receiver.end.
//
//	peerOpen -> peerClosed -> peerCloseAcked
type peerState uint8

const (
	peerOpen       peerState = iota
	peerClosed               // flagClosed has come
	peerCloseAcked           // this end needs no more of its data, so flagDone is sent
)

func (s *closeState) doneWriting() bool { return s.local != localOpen }
func (s *closeState) closed() bool      { return s.local >= localClosed }
func (s *closeState) peerClosed() bool  { return s.peer != peerOpen }

// flags returns the flags that tell the peer this state.
func (s *closeState) flags() (f flags) {
	if s.doneWriting() {
		f |= flagEnd
	}
	if s.closed() {
		f |= flagClosed
	}
	if s.peer == peerCloseAcked {
		f |= flagDone
	}
	return f
}

// handleFlags records what the flags of the peer's header say about closing.
func (s *closeState) handleFlags(f flags) {
	if f&flagClosed != 0 && s.peer == peerOpen {
		s.peer = peerClosed
	}
	if f&flagDone != 0 && s.local == localClosed {
		s.local = localCloseAcked
	}
}

// ackPeerCloseIfReady lets the peer's Close return, once all its data has arrived
// or this end has closed too.
func (c *Conn) ackPeerCloseIfReady() {
	if c.closing.peer == peerClosed && (c.closing.closed() || c.in.received == c.in.end) {
		c.closing.peer = peerCloseAcked
		c.probeAll()
	}
}

// CloseWrite ends the stream in one direction: the peer reads what was written,
// then io.EOF. A Write in progress is cut short.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing.closed() {
		return net.ErrClosed
	}
	needless := c.closing.doneWriting() || c.closing.peerClosed()
	c.closing.local = localWriteShutdown
	if needless {
		return nil
	}
	err := c.err // a failure during the flush is left for the next call to report
	c.probeAll()
	c.wake()
	c.flushMayUnlock()
	return err
}

// Close is CloseWith for an ordinary Close.
func (c *Conn) Close() error { return c.CloseWith(closing.Options{}) }

// CloseWith ends the stream. Package closing decides how long it waits for the peer.
// What goes on in the background still moves from path to path.
func (c *Conn) CloseWith(o closing.Options) error {
	c.mu.Lock()
	if c.closing.closed() {
		c.mu.Unlock()
		return net.ErrClosed
	}
	o.InterruptedRead = o.InterruptedRead || c.in.turn.Taken()
	o.InterruptedWrite = o.InterruptedWrite || c.out.turn.Taken()
	timeout := c.config.Timeout
	if c.closing.peerClosed() {
		timeout = min(timeout, max(progress.CloseGrace, graceRoundTrips*c.roundTrip()))
	}
	c.markClosed()
	c.sendCloseMayUnlock()
	c.mu.Unlock()
	return closing.Finish(&closer{conn: c}, timeout, o)
}

// markClosed makes all reads and writes fail, including those that are blocked, and
// discards the data that has not been read.
func (c *Conn) markClosed() {
	c.closing.local = max(c.closing.local, localClosed)
	in := &c.in
	in.turn.Close((*waker)(c))
	c.out.turn.Close((*waker)(c))
	in.buffer.drop(in.read, false)
	in.read = in.received
	in.outOfOrder = nil
	c.wake()
}

// sendCloseMayUnlock tells the peer that this end has closed. Even a peer that has
// closed needs to be told, because it may be waiting for flagDone.
func (c *Conn) sendCloseMayUnlock() {
	c.ackPeerCloseIfReady()
	c.probeAll()
	// The frames are not left to another goroutine, because the process may exit as
	// soon as Close returns.
	for c.out.state != senderIdle {
		c.awaitSenderMayUnlock()
	}
	c.flushMayUnlock()
}

// Abort ends the connection at once. The peer sees an error, not io.EOF.
func (c *Conn) Abort() {
	c.mu.Lock()
	// fail comes first, so that the last frames do not claim an orderly close.
	c.fail(net.ErrClosed)
	c.markClosed()
	c.mu.Unlock()
	c.workers.Wait()
}

// fail ends the connection. Data that has arrived can still be read.
func (c *Conn) fail(err error) {
	if c.err != nil {
		return
	}
	c.err = err
	for sf := range c.subflows {
		_ = c.parseFrames(sf, true, time.Time{}) // the connection already has its error
	}
	c.ackPeerCloseIfReady()
	c.leavePaths()
	c.active = nil
	c.source = nil
	c.cancel()
	if c.ticker.timer != nil {
		c.ticker.timer.Stop()
	}
	closeFlags := c.closing.flags()
	c.workers.Go(func() { c.resetSubflows(closeFlags) })
	c.reportChanges()
	c.wake()
}

// resetSubflows frees the subflows of a connection that has ended. It first sends
// flagReset where there is room, so that the peer does not wait for them to be
// dialed again. It takes c.mu.
func (c *Conn) resetSubflows(closeFlags flags) {
	c.mu.Lock()
	for c.out.state != senderIdle {
		c.awaitSenderMayUnlock()
	}
	c.out.buffer.drop(c.out.end, false)
	lastBytes := make(map[nonblockingStream][]byte)
	for sf := range c.subflows {
		sf.slot.subflow = nil
		var last []byte
		if c.started {
			h := c.nextHeader(sf, c.out.end, 0, time.Now())
			h.flags = closeFlags | flagReset
			last = h.append(sf.unsent)
		}
		lastBytes[sf.stream] = last
	}
	c.mu.Unlock()
	for st, last := range lastBytes {
		st.TryWrite(last, nil)
	}
	for st := range lastBytes {
		st.Abort()
	}
}
