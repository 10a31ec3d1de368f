package stream

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// A Conn is a stream. It is safe for concurrent use.
type Conn struct {
	driver  progress.Driver // its lock guards every field that changes
	qp      verbs.QP
	peer    Hello
	timeout time.Duration // the failure timeout
	account account
	device  deviceCalls

	roundTrip roundTrip

	in      receiver
	out     sender
	closing closeState
	idle    idleCheck
	trim    trimCheck
	spill   spillCheck
	events  eventState
	stats   Stats

	// committed means that the dialer has chosen this one of its racing attempts.
	committed bool
	// err says why the queue pair is gone. It is set once, by fail.
	err error
	// qpClosed means that the queue pair touches no memory any more. It follows err.
	qpClosed bool
}

// Stats are a stream's counters.
type Stats struct {
	// BytesReceived counts the bytes that have arrived, and BytesSent those that
	// a write has accepted.
	BytesReceived, BytesSent int64
	// WriteStalls counts the waits for the peer's window or credits.
	WriteStalls int64
	// Window is the current size of the receive window.
	Window int
}

// SetReadDeadline is as for net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.in.turn.SetDeadline(&c.driver, t) }

// SetWriteDeadline is as for net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.out.turn.SetDeadline(&c.driver, t) }

// Peer returns what the peer said in the handshake.
func (c *Conn) Peer() Hello { return c.peer }

// Info describes the queue pair.
func (c *Conn) Info() verbs.Info { return c.qp.Info() }

// Delivery is the queue pair's, and counts held data as pending.
func (c *Conn) Delivery() verbs.Delivery {
	c.driver.Lock()
	defer c.driver.Unlock()
	return c.delivery()
}

func (c *Conn) delivery() verbs.Delivery {
	d := c.qp.Delivery()
	d.Pending = d.Pending || c.out.held.buf != nil
	return d
}

// PortClosed is as for verbs.PortWatcher. It is false if the queue pair is not one.
func (c *Conn) PortClosed() bool {
	watcher, ok := c.qp.(verbs.PortWatcher)
	return ok && watcher.PortClosed()
}

// Stats returns the counters.
func (c *Conn) Stats() Stats {
	c.driver.Lock()
	defer c.driver.Unlock()
	s := c.stats
	s.BytesSent = c.out.written()
	s.Window = c.in.window.current.size()
	return s
}

// leaveTurn ends a turn at reading or writing. If the stream has failed, this
// call may have been the last user of its memory, so leaveTurn frees that.
func (c *Conn) leaveTurn(t *progress.Turn) {
	c.driver.Leave(t)
	if c.err != nil {
		c.releaseMemory()
	}
}

// handler implements progress.Handler without adding exported methods to Conn.
type handler Conn

// Fail ends the stream because its queue pair has failed. It may drop the lock.
func (h *handler) Fail(err error) {
	c := (*Conn)(h)
	switch {
	case errors.Is(err, verbs.ErrDisconnected) && !c.closing.peerClosed():
		// A plain rsockets peer answers Close by closing, with no message. Its TCP FIN
		// can carry the ack, which some back ends do not report.
		if c.closing.disconnect == disconnectPosted && !c.peer.Extended() && c.qp.Caps().Quirks.HidesLastAck {
			c.out.proofs.proven = c.out.written()
		}
		err = fmt.Errorf("%w without closing the stream: %w", verbs.ErrPeerLost, err)
	case errors.Is(err, verbs.ErrAccess):
		// A stream uses only keys that it was given, so the fault is the peer's. A
		// peer that dies, or loses its device, may lose its memory before its
		// queue pair.
		err = fmt.Errorf("%w: it has lost the stream's memory, or misused ours: %w", verbs.ErrPeerLost, err)
	}
	c.fail(err)
	c.notifyObserverMayUnlock()
}

// Complete handles finished sends and the peer's messages. It may drop the lock.
func (h *handler) Complete(completions []verbs.Completion) {
	c := (*Conn)(h)
	for i := range completions {
		completion := &completions[i]
		if !completion.Op.IsRecv() {
			c.handleSendDone(c.out.queue.done.advance(completion.ID))
			continue
		}
		if err := c.handleMessage(completion); err != nil {
			c.fail(err)
			break
		}
	}
	// A blocked Read that now has data does this in finishReading, after its copy.
	if !c.in.readerBlocked || c.in.window.unread == 0 {
		c.spillIfNeeded()
		c.flushControlMayUnlock()
	}
	c.notifyObserverMayUnlock()
}

// fail ends the stream. Data that has arrived can still be read.
func (c *Conn) fail(err error) {
	if c.err != nil {
		return
	}
	c.err = err
	c.driver.Stop()
	for _, t := range c.timers() {
		t.stop()
	}
	c.device.release(c.qp.Close, func() {
		c.qpClosed = true
		c.releaseMemory()
	})
}

// releaseMemory frees the memory of a failed stream. It does nothing while the queue
// pair is open, or a call is using that memory without the lock. It is run again when
// either has ended.
func (c *Conn) releaseMemory() {
	if !c.qpClosed || c.in.windowInUse || c.out.posting() || c.in.window.base.region == nil {
		return
	}
	c.in.window.release(!c.closing.closed())
	q := &c.out.queue
	q.done = q.posted
	c.out.bounce.shrink(q)
	c.out.bounce.freeRetired(q)
	c.account.setActive(false)
}
