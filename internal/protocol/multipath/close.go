package multipath

import (
	"fmt"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

var errReset = fmt.Errorf("%w: it abandoned the connection", verbs.ErrPeerLost)

// endFlags say how far this end has got with ending the connection.
func (c *Conn) endFlags() (f flags) {
	if c.shutdown {
		f |= flagEnd
	}
	if c.closed && c.shutdown {
		f |= flagClosed
	}
	if c.in.complete {
		f |= flagDone
	}
	return f
}

// noteComplete lets a peer that has closed go, once nothing is needed of it.
func (c *Conn) noteComplete() {
	if c.peerClosed && !c.in.complete && (c.closed || c.in.received == c.in.end) {
		c.in.complete = true
		c.announce()
	}
}

// CloseWrite ends the stream in one direction: the peer reads what was written,
// then io.EOF. A Write in progress is cut short.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return net.ErrClosed
	}
	done, err := c.shutdown || c.peerClosed, c.err
	if c.shutdown = true; done {
		return nil
	}
	c.announce()
	c.wake()
	c.flush()
	return err
}

// Close ends the stream and returns once all that was written has reached the
// peer, or the peer has closed too. It takes at most the failure timeout.
func (c *Conn) Close() error {
	c.mu.Lock()
	if c.closed {
		c.mu.Unlock()
		return net.ErrClosed
	}
	c.shutdown = true
	c.markClosed()
	err := c.drain()
	harmless := err == nil || c.peerClosed || c.out.end == 0
	c.fail(net.ErrClosed)
	c.mu.Unlock()
	if c.workers.Wait(); harmless {
		return nil
	}
	return fmt.Errorf("written data may not have arrived: %w", err)
}

func (c *Conn) markClosed() {
	c.closed = true
	c.reader.Close((*waker)(c))
	c.writer.Close((*waker)(c))
	// Nothing more is read, and nothing more is counted as received.
	c.in.buffer.drop(c.in.read, false)
	c.in.read, c.in.ahead = c.in.received, nil
	c.wake()
}

// drain tells the peer that we have closed, and waits until it needs no more.
// Even a peer that has closed needs that: it may be waiting for the same.
func (c *Conn) drain() error {
	timeout := c.config.Timeout
	if c.peerClosed {
		timeout = min(timeout, progress.CloseGrace)
	}
	var limit progress.Deadline
	limit.Set((*waker)(c), time.Now().Add(timeout))
	defer limit.Set((*waker)(c), time.Time{})

	c.noteComplete()
	c.announce()
	for c.flush(); ; c.awaitAnswer(c.active) {
		switch {
		case c.peerDone:
			return nil
		case c.err != nil:
			return c.err
		case limit.Expired():
			return fmt.Errorf("%w: no acknowledgement within %v", verbs.ErrPeerLost, timeout)
		}
	}
}

// Abort ends the connection at once. The peer sees an error, not io.EOF.
func (c *Conn) Abort() {
	c.mu.Lock()
	c.fail(net.ErrClosed)
	c.markClosed()
	c.mu.Unlock()
	c.workers.Wait()
}

// fail ends the connection. What has arrived can still be read.
func (c *Conn) fail(err error) {
	if c.err != nil {
		return
	}
	c.err = err
	for p := range c.paths {
		_ = c.parse(p, true, time.Time{}) // it is too late for another cause
	}
	c.noteComplete()
	c.active, c.source = nil, nil
	c.cancel()
	if c.clock.timer != nil {
		c.clock.timer.Stop()
	}
	ending := c.endFlags()
	c.workers.Go(func() { c.depart(ending) })
	c.report()
	c.wake()
}

// depart frees the paths. It first tells the peer, if there is room, so that the
// peer does not wait for them to be dialed again.
func (c *Conn) depart(ending flags) {
	c.mu.Lock()
	for c.out.sending {
		c.awaitSender()
	}
	c.out.replay.drop(c.out.end, false)
	lastWords := make(map[link][]byte)
	for p := range c.paths {
		p.slot.path, lastWords[p.link] = nil, nil
		if c.started {
			h := c.nextHeader(p, c.out.end, 0, time.Now())
			h.flags = ending | flagReset
			lastWords[p.link] = h.append(p.pending)
		}
	}
	c.mu.Unlock()
	for l, words := range lastWords {
		l.TryWrite(words, nil)
	}
	for l := range lastWords {
		l.Abort()
	}
}
