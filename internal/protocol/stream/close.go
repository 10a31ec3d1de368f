package stream

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// An endState says how far one end has closed. It only moves forward, and may
// skip a step:
//
//	endOpen -> endWriteShutdown -> endClosed
//
// This end moves with CloseWrite, and with Close or Abort. The peer moves when its
// controlShutdown and controlDisconnect arrive. Failure is separate: Conn.err can
// be set in any state.
type endState uint8

const (
	endOpen          endState = iota
	endWriteShutdown          // the end writes no more, but still reads
	endClosed                 // the end neither writes nor reads
)

// closeState is the part of a Conn that ends it in good order.
type closeState struct {
	local, peer endState
	// shutdownProof is a copy of the first proof that was posted after this end
	// stopped writing, which therefore covers all of the data.
	shutdownProof  proof
	postCloseWrite PostCloseWrite
}

func (s *closeState) closed() bool          { return s.local == endClosed }
func (s *closeState) doneWriting() bool     { return s.local != endOpen }
func (s *closeState) peerClosed() bool      { return s.peer == endClosed }
func (s *closeState) peerDoneWriting() bool { return s.peer != endOpen }

// CloseWrite ends the stream in one direction: the peer reads what was written,
// then io.EOF. A Write in progress is cut short.
func (c *Conn) CloseWrite() error {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.closing.closed() {
		return net.ErrClosed
	}
	needless := c.closing.doneWriting() || c.closing.peerClosed()
	c.closing.local = endWriteShutdown
	if needless {
		return nil
	}
	c.out.controls.add(controlShutdown)
	c.requestShutdownProof()
	if c.out.turn.Taken() {
		c.driver.Wake()
	}
	c.flushControlMayUnlock()
	return c.err
}

// requestShutdownProof asks early for the proof of delivery that Close will need.
// Once both ends have shut down, a plain rsockets peer closes without sending
// anything more. That looks like a crash, and no proof can be had after it.
func (c *Conn) requestShutdownProof() {
	s := &c.closing
	bothShutDown := s.local == endWriteShutdown && s.peerDoneWriting()
	if bothShutDown && s.shutdownProof.state == proofNone && !c.peer.Extended() {
		c.out.proof.state = proofWanted
	}
}

// Close ends the stream and returns once all that was written has reached the
// peer, or the peer has closed too. It takes at most the failure timeout.
func (c *Conn) Close() error {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.closing.closed() {
		return net.ErrClosed
	}
	c.markClosed()
	err := c.disconnectMayUnlock()
	c.fail(net.ErrClosed)
	delivered := err == nil || c.closing.shutdownProof.state == proofDelivered
	if delivered || c.closing.peerClosed() || c.stats.BytesSent == 0 {
		return nil
	}
	return fmt.Errorf("written data may not have arrived: %w", err)
}

// markClosed makes all reads and writes fail, including those that are blocked.
func (c *Conn) markClosed() {
	c.closing.local = endClosed
	c.in.turn.Close(&c.driver)
	c.out.turn.Close(&c.driver)
	c.driver.Wake()
}

// disconnectMayUnlock tells the peer that this end has closed, and waits for proof
// that the message arrived. Even a peer that has closed needs to be told, because
// it may be waiting in the same way.
func (c *Conn) disconnectMayUnlock() error {
	if c.err != nil {
		return c.err
	}
	timeout := c.timeout
	if c.closing.peerClosed() {
		timeout = min(timeout, progress.CloseGrace)
	}
	var deadline progress.Deadline
	deadline.Set(&c.driver, time.Now().Add(timeout))
	defer deadline.Set(&c.driver, time.Time{})

	c.out.controls.add(controlDisconnect)
	// A back end that lingers goes on sending after it is closed. If no data can
	// be lost, it is left to deliver the message by itself.
	dataAtRisk := c.stats.BytesSent > 0 && !c.closing.peerClosed()
	c.out.proof = proof{state: proofWanted, localOnly: !dataAtRisk && c.peer.Extended() && c.qp.Info().Lingers}
	c.flushControlMayUnlock()
	for {
		switch {
		case c.out.proof.state == proofDelivered:
			return nil
		case errors.Is(c.err, verbs.ErrDisconnected) && !c.peer.Extended() && c.qp.Caps().Quirks.HidesLastAck:
			// A plain rsockets peer answers by closing, with no message. Its TCP
			// FIN can carry the ack, which this back end does not report.
			return nil
		case c.err != nil:
			return c.err
		case deadline.Expired():
			return fmt.Errorf("%w: no acknowledgement within %v", verbs.ErrPeerLost, timeout)
		}
		c.driver.Wait()
	}
}

// Abort ends the stream at once. Another rdmaconn peer sees an error, not io.EOF.
func (c *Conn) Abort() {
	c.driver.Lock()
	defer c.driver.Unlock()
	connected := c.peer.credits > 0
	if connected && !c.peer.Extended() && !c.closing.closed() {
		// A blocked rsockets call notices nothing but this message.
		c.out.controls.add(controlDisconnect)
		c.flushControlMayUnlock()
	}
	c.markClosed()
	c.fail(net.ErrClosed)
}
