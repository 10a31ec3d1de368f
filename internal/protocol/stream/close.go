package stream

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// CloseWrite ends the stream in one direction: the peer reads what was written,
// then io.EOF. A Write in progress is cut short.
func (c *Conn) CloseWrite() error {
	c.driver.Lock()
	defer c.driver.Unlock()
	switch {
	case c.closed:
		return net.ErrClosed
	case c.shutdown || c.peerClosed:
		c.shutdown = true
		return nil
	}
	c.shutdown = true
	c.controls.add(controlShutdown)
	c.proveEnd()
	c.wakeWriter()
	c.update()
	return c.err
}

// proveEnd asks for Close's proof while it can be had. Once both ends have shut
// down, rsockets closes without another word, which looks like a crash.
func (c *Conn) proveEnd() {
	if c.shutdown && c.peerDone && !c.closed && !c.end.posted && !c.peer.Extended() {
		c.flush.wanted = true
	}
}

func (c *Conn) wakeWriter() {
	if c.writer.Taken() {
		c.driver.Wake()
	}
}

// Close ends the stream and returns once all that was written has reached the
// peer, or the peer has closed too. It takes at most the failure timeout.
func (c *Conn) Close() error {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.closed {
		return net.ErrClosed
	}
	c.markClosed()
	err := c.drain()
	c.fail(net.ErrClosed)
	if err == nil || c.end.delivered || c.peerClosed || c.stats.BytesSent == 0 {
		return nil
	}
	return fmt.Errorf("written data may not have arrived: %w", err)
}

func (c *Conn) markClosed() {
	c.closed = true
	c.reader.Close(&c.driver)
	c.writer.Close(&c.driver)
	c.driver.Wake()
}

// drain tells the peer that we have closed, and waits for proof that it knows.
// Even a peer that has closed needs that: it may be waiting for the same.
func (c *Conn) drain() error {
	if c.err != nil {
		return c.err
	}
	timeout := c.timeout
	if c.peerClosed {
		timeout = min(timeout, progress.CloseGrace)
	}
	var limit progress.Deadline
	limit.Set(&c.driver, time.Now().Add(timeout))
	defer limit.Set(&c.driver, time.Time{})

	c.controls.add(controlDisconnect)
	// With no data at stake, a back end that lingers is left to deliver that.
	atStake := c.stats.BytesSent > 0 && !c.peerClosed
	c.flush = flushState{wanted: true, local: !atStake && c.peer.Extended() && c.qp.Info().Lingers}
	for c.update(); ; c.driver.Wait() {
		switch {
		case c.flush.delivered:
			return nil
		case errors.Is(c.err, verbs.ErrDisconnected) && !c.peer.Extended() && c.qp.Caps().Quirks.HidesLastAck:
			// rsockets answers our close by closing, without a word, and its
			// FIN can carry the acknowledgement.
			return nil
		case c.err != nil:
			return c.err
		case limit.Expired():
			return fmt.Errorf("%w: no acknowledgement within %v", verbs.ErrPeerLost, timeout)
		}
	}
}

// Abort ends the stream at once. A peer of ours sees an error, not io.EOF.
func (c *Conn) Abort() {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.peer.credits > 0 && !c.peer.Extended() && !c.closed {
		// A blocked rsockets call notices nothing else.
		c.controls.add(controlDisconnect)
		c.update()
	}
	c.markClosed()
	c.fail(net.ErrClosed)
}
