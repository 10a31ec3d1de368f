// Package stream is a byte stream over one queue pair. On the wire it is
// librdmacm's rsockets, with the extensions that docs/wire.md describes.
//
// The sender writes into buffers that the receiver has announced, and follows
// each piece with a one-word message. Errors are bare: package conn wraps them.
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
	driver  progress.Driver // its lock guards all that changes
	qp      verbs.QP
	peer    Hello
	timeout time.Duration
	account account

	// Receiving.
	reader     progress.Turn
	window     window
	lent       bool // the reader is using window memory without the lock
	hungry     bool // a Read is waiting, and will return as soon as there is data
	receives   receiveQueue
	granted    uint16 // the credit limit that the peer was last sent
	peerSlot   uint32 // where in the peer's table the next announcement goes
	announcing bool   // the window is offered beyond the handshake's chunk
	reclaiming bool
	diverter   verbs.DirectPlacer // the queue pair, if it is one
	diversion  verbs.Placement

	// Sending.
	writer    progress.Turn
	sends     sendQueue
	stage     stage
	direct    bool // the back end takes data straight from the caller
	maxAtOnce int  // the longest write that is posted under the lock
	posting   bool // a goroutine is posting the batch without the lock
	blocked   bool // another is waiting for that to end
	broken    bool // posting failed, and polling is about to say why
	controls  controlSet
	flush     flushState
	end       flushState     // the first flush after CloseWrite
	targets   []remoteBuffer // the peer's buffers, oldest first
	slot      int            // where in our table the next one appears
	sent      uint16         // data messages
	limit     uint16         // the peer's credit limit, less what we leave spare
	spare     uint16
	parts     [maxParts][]byte // the writer's, kept here to spare an allocation

	idle      alarm
	idleStats Stats // as they were when idle was set
	neglect   alarm
	neglected bool // nothing has been read since neglect was set
	absorbing bool // nor by the time that it rang
	stats     Stats
	owner     owner

	committed  bool
	shutdown   bool // CloseWrite was called
	closed     bool
	peerDone   bool // the peer writes no more
	peerClosed bool // nor does it read
	pardon     Pardon
	err        error // why the queue pair is gone
}

// Stats are a stream's counters.
type Stats struct {
	// BytesReceived have arrived, and BytesSent were accepted by a write.
	BytesReceived, BytesSent int64
	// WriteStalls counts the waits for the peer's window or credits.
	WriteStalls int64
	// Window is the size of the receive window now.
	Window int
}

// leave ends a turn, and with the last of them a stream that has failed.
func (c *Conn) leave(t *progress.Turn) {
	if c.driver.Leave(t); c.err != nil {
		c.release()
	}
}

// SetReadDeadline is as for net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.reader.SetDeadline(&c.driver, t) }

// SetWriteDeadline is as for net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.writer.SetDeadline(&c.driver, t) }

// Peer returns what the peer said in the handshake.
func (c *Conn) Peer() Hello { return c.peer }

// Info describes the queue pair.
func (c *Conn) Info() verbs.Info { return c.qp.Info() }

// Stats returns the counters.
func (c *Conn) Stats() Stats {
	c.driver.Lock()
	defer c.driver.Unlock()
	s := c.stats
	s.Window = c.window.current.size()
	return s
}

// handler is the Conn as its driver sees it.
type handler Conn

func (h *handler) Fail(err error) {
	switch {
	case errors.Is(err, verbs.ErrDisconnected) && !h.peerClosed:
		err = fmt.Errorf("%w without closing the stream: %w", verbs.ErrPeerLost, err)
	case errors.Is(err, verbs.ErrAccess):
		// A stream uses only keys that it was given. A peer that dies, or loses its
		// device, may lose its memory before its queue pair.
		err = fmt.Errorf("%w: it has lost the stream's memory, or misused ours: %w", verbs.ErrPeerLost, err)
	}
	(*Conn)(h).fail(err)
	(*Conn)(h).tellOwner()
}

func (h *handler) Complete(cs []verbs.Completion) {
	c := (*Conn)(h)
	for i := range cs {
		if !cs[i].Op.IsRecv() {
			c.sendDone(c.sends.done.advance(cs[i].ID))
		} else if err := c.receive(&cs[i]); err != nil {
			c.fail(err)
			break
		}
	}
	if !c.hungry || c.window.unread == 0 { // or else the Read does this as it leaves
		c.watchNeglect()
		c.update()
	}
	c.tellOwner()
}

// fail ends the stream. What has arrived can still be read.
func (c *Conn) fail(err error) {
	if c.err != nil {
		return
	}
	c.err = err
	c.driver.Stop()
	c.qp.Close()
	c.idle.stop()
	c.neglect.stop()
	c.release()
}

// release frees the memory of a failed stream, unless a call is still using it
// without the lock, in which case that call does.
func (c *Conn) release() {
	if c.lent || c.posting || c.window.base.region == nil {
		return
	}
	c.window.release(!c.closed)
	c.sends.done = c.sends.posted
	c.stage.shrink(&c.sends)
	c.stage.reap(&c.sends)
	c.account.leave()
}
