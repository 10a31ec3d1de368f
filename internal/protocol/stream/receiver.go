package stream

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// A receiver is the receiving half of a Conn.
type receiver struct {
	turn   progress.Turn // lets one read run at a time, and holds the read deadline
	window window
	// windowInUse means that the reader is using window memory without the lock.
	windowInUse bool
	// readerBlocked means that a Read is waiting, and will return as soon as there is data.
	readerBlocked bool
	// shutdown means that CloseRead has been called.
	shutdown bool

	queue    recvQueue
	granted  uint16 // the credit limit that the peer was last sent
	peerSlot uint32 // where in the peer's table the next announcement goes
	// reclaiming means that the peer has been sent controlReclaim. Nothing is announced
	// until its controlYield arrives.
	reclaiming bool

	placer    verbs.DirectPlacer // the queue pair, or nil if it has no direct placement
	placement verbs.Placement
}

// handleMessage acts on one word from the peer. An error ends the stream.
func (c *Conn) handleMessage(done *verbs.Completion) error {
	c.in.queue.posted--
	var w word
	switch {
	case done.Op == verbs.OpRecvWriteImm:
		w = word(done.Imm)
	case done.Op == verbs.OpRecv && done.Len == wordLen:
		w = word(c.peer.byteOrder().Uint32(c.in.queue.words.Buf[done.ID*wordLen:]))
	default:
		return fmt.Errorf("%w: the peer sent a message of %d bytes that is not part of a stream",
			verbs.ErrProtocol, done.Len)
	}

	switch w.op() {
	case opData:
		return c.handleData(int(w.value()))
	case opCredit:
		c.out.creditLimit = uint16(w) - c.out.spareCredits
		if c.closing.closed() {
			c.closing.countCredits(min(c.out.credits(), c.peer.credits))
		}
		if w&creditAnnounces != 0 || !c.peer.Extended() {
			return c.takeAnnouncement()
		}
	case opControl:
		c.handleControl(control(w.value()))
	case opLocal, opIOMap:
		// rsockets may send these, and a stream has no use for them.
	default:
		return fmt.Errorf("%w: the peer sent the unknown message %#08x", verbs.ErrProtocol, uint32(w))
	}
	return nil
}

// handleData records that the peer has written n bytes into the window.
func (c *Conn) handleData(n int) error {
	c.in.queue.dataMessages++
	if n == 0 {
		return nil
	}
	if c.closing.peerDoneWriting() {
		return fmt.Errorf("%w: the peer sent data after the end of its stream", verbs.ErrProtocol)
	}
	c.stats.BytesReceived += int64(n)
	c.scheduleTrim()
	return c.in.window.markFilled(n)
}

// takeAnnouncement takes the next buffer from this end's table, if the peer has
// written one there.
func (c *Conn) takeAnnouncement() error {
	out := &c.out
	slot := c.in.window.base.region.Buf[out.nextSlot*slotLen:][:slotLen]
	// A plain rsockets peer's Write of this slot may be arriving right now. The
	// length is the last field to arrive, so it has to be the first that is read.
	length := (*uint32)(unsafe.Pointer(&slot[slotLen-4]))
	if atomic.LoadUint32(length) == 0 {
		return nil
	}
	target := parseRemoteBuffer(slot, localByteOrder)
	if target.len == 0 {
		return fmt.Errorf("%w: the peer withdrew a buffer", verbs.ErrProtocol)
	}
	if len(out.targets) == tableSlots {
		return fmt.Errorf("%w: the peer announced more than %d buffers", verbs.ErrProtocol, tableSlots)
	}
	clear(slot)
	out.nextSlot = (out.nextSlot + 1) % tableSlots
	out.targets = append(out.targets, target)
	return nil
}

// handleControl acts on a control message. Like rsockets, it ignores unknown ones.
func (c *Conn) handleControl(ctl control) {
	if ctl >= controlCommit && !c.peer.Extended() {
		return
	}
	switch ctl {
	case controlDisconnect:
		c.closing.peer = endClosed
	case controlShutdown:
		if !c.closing.peerDoneWriting() {
			c.closing.peer = endWriteShutdown
			c.requestShutdownProof()
		}
	case controlCommit:
		c.committed = true
	case controlReclaim:
		c.out.controls.add(controlYield)
	case controlYield:
		if c.in.reclaiming {
			c.in.reclaiming = false
			c.in.window.dropUnfilled()
		}
	}
}
