package stream

import (
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A receiveQueue keeps receives posted for the peer's messages.
type receiveQueue struct {
	depth  int
	posted int
	next   int           // the ID of the next receive to post
	words  verbs.Segment // where Sends land, on a wire without immediate data
	data   uint16        // data messages received
}

// credits is how many data messages may be on their way.
func (q *receiveQueue) credits() uint16 { return uint16(q.depth - min(spareReceives, q.depth/2)) }

// limit is the credit limit to grant, once all receives are posted.
func (q *receiveQueue) limit() uint16 { return q.data + q.credits() }

func (q *receiveQueue) low() bool { return (q.depth-q.posted)*8 >= q.depth }

// A receiveBatch is scratch space, shared so that idle streams hold none.
type receiveBatch struct {
	requests [queueDepth]verbs.RecvWR
	segments [queueDepth]verbs.Segment
}

var receiveBatches = sync.Pool{New: func() any { return new(receiveBatch) }}

func (q *receiveQueue) repost(qp verbs.QP) error {
	n := q.depth - q.posted
	if n == 0 {
		return nil
	}
	b := receiveBatches.Get().(*receiveBatch)
	defer receiveBatches.Put(b)
	for i := range n {
		b.requests[i] = verbs.RecvWR{ID: uint64(q.next)}
		if len(q.words.Buf) > 0 {
			b.segments[i] = verbs.Segment{Buf: q.words.Buf[q.next*wordLen:][:wordLen], Key: q.words.Key}
			b.requests[i].Segments = b.segments[i : i+1]
		}
		if q.next++; q.next == q.depth {
			q.next = 0
		}
	}
	q.posted = q.depth
	return qp.PostRecv(b.requests[:n])
}

// receive acts on one message.
func (c *Conn) receive(done *verbs.Completion) error {
	c.receives.posted--
	var w word
	switch {
	case done.Op == verbs.OpRecvWriteImm:
		w = word(done.Imm)
	case done.Op == verbs.OpRecv && done.Len == wordLen:
		w = word(c.peer.byteOrder().Uint32(c.receives.words.Buf[done.ID*wordLen:]))
	default:
		return fmt.Errorf("%w: the peer sent a message of %d bytes that is not part of a stream", verbs.ErrProtocol, done.Len)
	}

	switch w.op() {
	case opData:
		return c.receiveData(int(w.value()))
	case opCredit:
		c.limit = uint16(w) - c.spare
		if w&creditAnnounces != 0 || !c.peer.Extended() {
			return c.receiveBuffer()
		}
	case opControl:
		c.receiveControl(control(w.value()))
	case opLocal, opIOMap:
	default:
		return fmt.Errorf("%w: the peer sent the unknown message %#08x", verbs.ErrProtocol, uint32(w))
	}
	return nil
}

func (c *Conn) receiveData(n int) error {
	c.receives.data++
	c.announcing = true
	if n == 0 {
		return nil
	}
	if c.peerDone {
		return fmt.Errorf("%w: the peer sent data after the end of its stream", verbs.ErrProtocol)
	}
	c.stats.BytesReceived += int64(n)
	return c.window.arrive(n)
}

// receiveBuffer takes the next buffer from our table, if the peer has put one there.
func (c *Conn) receiveBuffer() error {
	slot := c.window.base.region.Buf[c.slot*slotLen:][:slotLen]
	// A stock peer's slot may be arriving just now. Its length comes last, and so
	// has to be read first.
	if atomic.LoadUint32((*uint32)(unsafe.Pointer(&slot[slotLen-4]))) == 0 {
		return nil
	}
	target := parseRemoteBuffer(slot, ourOrder)
	if target.len == 0 {
		return fmt.Errorf("%w: the peer withdrew a buffer", verbs.ErrProtocol)
	}
	if len(c.targets) == tableSlots {
		return fmt.Errorf("%w: the peer announced more than %d buffers", verbs.ErrProtocol, tableSlots)
	}
	clear(slot)
	c.slot = (c.slot + 1) % tableSlots
	c.targets = append(c.targets, target)
	return nil
}

// receiveControl ignores what it does not know, as rsockets does.
func (c *Conn) receiveControl(ctl control) {
	if ctl >= controlCommit && !c.peer.Extended() {
		return
	}
	switch ctl {
	case controlDisconnect:
		c.peerDone, c.peerClosed = true, true
	case controlShutdown:
		c.peerDone = true
		c.proveEnd()
	case controlCommit:
		c.committed = true
	case controlReclaim:
		c.targets = c.targets[:0]
		c.controls.add(controlYield)
	case controlYield:
		if c.reclaiming {
			c.reclaiming = false
			c.window.retract()
		}
	}
}
