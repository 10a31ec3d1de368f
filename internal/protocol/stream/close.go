package stream

import (
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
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

// A disconnectState is the progress of this end's controlDisconnect, and of the proof
// that follows it.
//
//	disconnectNone -> disconnectWanted -> disconnectPosted -> disconnectDelivered
type disconnectState uint8

const (
	disconnectNone   disconnectState = iota
	disconnectWanted                 // it goes into the next batch that has room
	disconnectPosted
	disconnectDelivered
)

// closeState is the part of a Conn that ends it in good order.
type closeState struct {
	local, peer endState

	// deferred has the messages that end the stream, while they wait for a proof of the data.
	deferred      controlSet
	disconnect    disconnectState
	disconnectPos queuePos // where its proof was posted
	// leftToBackEnd means that it is enough for the message to have left this process.
	leftToBackEnd bool
	// progress counts the signs that the peer is taking data.
	progress uint64
	// mostCredits is the most credits that this end has had since it closed.
	mostCredits uint16

	postCloseWrite PostCloseWrite
}

func (s *closeState) closed() bool          { return s.local == endClosed }
func (s *closeState) doneWriting() bool     { return s.local != endOpen }
func (s *closeState) peerClosed() bool      { return s.peer == endClosed }
func (s *closeState) peerDoneWriting() bool { return s.peer != endOpen }

// countCredits counts returned credits as progress. Only a new maximum counts, so that
// a peer cannot keep a close going for ever.
func (s *closeState) countCredits(credits uint16) {
	if credits > s.mostCredits {
		s.mostCredits = credits
		s.progress++
	}
}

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
	c.queueEnd(controlShutdown)
	c.requestShutdownProof()
	if c.out.turn.Taken() {
		c.driver.Wake()
	}
	c.flushControlMayUnlock()
	return c.err
}

// queueEnd has controlShutdown or controlDisconnect sent behind the data.
//
// A plain rsockets peer may answer either by closing its queue pair, which then completes
// no proof. It is therefore told only once the data has been proven.
func (c *Conn) queueEnd(end control) {
	c.closing.deferred.add(end)
	provesFirst := !c.peer.Extended() && !c.qp.Caps().Quirks.HidesLastAck && c.canProve()
	if provesFirst && c.unproven() > 0 {
		c.requestProof(time.Now())
		return
	}
	c.queueDeferred()
}

// queueDeferred moves the deferred messages to those that are sent next.
func (c *Conn) queueDeferred() {
	s := &c.closing
	c.out.controls |= s.deferred
	if s.deferred.has(controlDisconnect) {
		s.disconnect = disconnectWanted
		c.requestProof(time.Now())
	}
	s.deferred = 0
}

// requestShutdownProof asks early for the proof of delivery that Close will need.
// Once both ends have shut down, a plain rsockets peer closes without sending
// anything more. That looks like a crash, and no proof can be had after it.
func (c *Conn) requestShutdownProof() {
	s := &c.closing
	bothShutDown := s.local == endWriteShutdown && s.peerDoneWriting()
	if bothShutDown && !c.peer.Extended() && c.unproven() > 0 {
		c.requestProof(time.Now())
	}
}

// Close is CloseWith for an owner whose own calls may be blocked, so that interrupting
// them is no cancellation.
func (c *Conn) Close() error { return c.CloseWith(closing.Options{Patient: true}) }

// CloseWith ends the stream. It returns nil only if all that was written has reached
// the peer, or the peer has closed too. Package closing decides how long it waits.
func (c *Conn) CloseWith(o closing.Options) error {
	c.driver.Lock()
	if c.closing.closed() {
		c.driver.Unlock()
		return net.ErrClosed
	}
	o.InterruptedRead = o.InterruptedRead || c.in.turn.Taken()
	o.InterruptedWrite = o.InterruptedWrite || c.out.turn.Taken()
	timeout := c.timeout
	if c.closing.peerClosed() {
		timeout = min(timeout, max(progress.CloseGrace, graceRoundTrips*c.roundTrip.current()))
	}
	c.markClosed()
	c.disconnectMayUnlock()
	c.driver.Unlock()
	return closing.Finish((*closer)(c), timeout, o)
}

// markClosed makes all reads and writes fail, including those that are blocked.
func (c *Conn) markClosed() {
	c.closing.local = endClosed
	c.in.turn.Close(&c.driver)
	c.out.turn.Close(&c.driver)
	c.account.setActive(false)
	c.driver.Wake()
}

// disconnectMayUnlock tells the peer that this end has closed. Even a peer that has
// closed needs to be told, because it may be waiting for proof of its data.
func (c *Conn) disconnectMayUnlock() {
	if c.unproven() > 0 {
		c.driver.Poll() // a proof may have arrived
	}
	if c.err != nil {
		return
	}
	s := &c.closing
	// A back end that lingers goes on sending after it is closed. If no data can
	// be lost, it is left to deliver the message by itself.
	s.leftToBackEnd = c.unproven() == 0 && c.peer.Extended() && c.qp.Info().Lingers
	c.queueEnd(controlDisconnect)
	c.flushControlMayUnlock()
	s.mostCredits = c.out.credits()
	if s.leftToBackEnd {
		// The completion is nearly always there already. Taking it now frees the
		// stream before Close returns.
		c.awaitDisconnect(localCompletionWait)
	}
}

// awaitDisconnect waits until the disconnection has been delivered or the stream has
// failed, for at most limit. It may drop the lock.
func (c *Conn) awaitDisconnect(limit time.Duration) {
	waiting := func() bool { return c.closing.disconnect != disconnectDelivered && c.err == nil }
	if waiting() {
		c.driver.Poll()
	}
	if !waiting() || limit <= 0 {
		return
	}
	var deadline progress.Deadline
	deadline.Set(&c.driver, time.Now().Add(limit))
	defer deadline.Set(&c.driver, time.Time{})
	for waiting() && !deadline.Expired() {
		c.driver.Wait()
	}
}

// closer implements closing.Conn without adding exported methods to Conn.
type closer Conn

func (cl *closer) Wait(limit time.Duration) closing.Status {
	c := (*Conn)(cl)
	c.driver.Lock()
	defer c.driver.Unlock()
	c.awaitDisconnect(limit)
	s := closing.Status{
		Unproven: c.unproven(),
		Done:     c.closing.disconnect == disconnectDelivered,
		Err:      c.err,
		Since:    c.out.proofs.waitingSince,
		Progress: c.closing.progress,
	}
	if !s.Done && s.Err == nil {
		s.Delivery = c.delivery()
	}
	return s
}

func (cl *closer) Release() {
	c := (*Conn)(cl)
	c.driver.Lock()
	defer c.driver.Unlock()
	c.fail(net.ErrClosed)
	c.awaitRelease()
}

// Abort ends the stream at once. Another rdmaconn peer sees an error, not io.EOF.
func (c *Conn) Abort() {
	c.driver.Lock()
	defer c.driver.Unlock()
	connected := c.peer.credits > 0
	if connected && !c.closing.closed() {
		if !c.peer.Extended() {
			// A blocked rsockets call notices nothing but this message.
			c.out.controls.add(controlDisconnect)
		}
		c.markHeldOverdue()
		c.flushControlMayUnlock()
	}
	c.markClosed()
	c.fail(net.ErrClosed)
	c.awaitRelease()
}
