package stream

import (
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A flushState tracks the request that proves delivery for Close.
type flushState struct {
	wanted, posted, delivered bool
	// local means that it is enough for the last message to have left.
	local bool
	at    mark
}

func (f *flushState) complete(m mark) {
	if f.posted && m == f.at {
		f.delivered = true
	}
}

// update sends whatever the peer is owed. It unlocks the stream meanwhile.
func (c *Conn) update() {
	if c.receives.low() || c.owes() {
		c.settle()
	}
}

func (c *Conn) settle() {
	if c.receives.low() && c.err == nil {
		// An error here is the queue pair's, and polling reports it.
		_ = c.receives.repost(c.qp)
	}
	// Whoever is posting comes back here afterwards.
	for !c.posting && c.err == nil && c.owes() {
		if c.addOwed(false); len(c.sends.batch) == 0 {
			return // the send queue is full, and a completion is on its way
		}
		c.post(nil)
	}
}

func (c *Conn) owes() bool {
	return c.controls != 0 || c.flush.wanted || c.owesBuffer() || c.owesCredit(2)
}

// listening reports whether the peer has any use for buffers and credits.
func (c *Conn) listening() bool { return !c.peerDone && !c.closed }

func (c *Conn) owesBuffer() bool {
	return c.window.canAnnounce() && c.announcing && !c.reclaiming && c.listening()
}

// owesCredit reports whether the peer has used 1/n of its credits.
func (c *Conn) owesCredit(n uint16) bool {
	return (c.receives.limit()-c.granted)*n >= c.receives.credits() && c.listening()
}

// addOwed adds control messages to the batch. If the batch is going anyway,
// credits ride along before they are due.
func (c *Conn) addOwed(riding bool) {
	q := &c.sends
	for c.owesBuffer() && q.freeSlots() >= 2 {
		cell := q.cell(slotLen)
		c.window.announce().put(cell.Buf, c.peer.byteOrder())
		q.add(verbs.OpWrite, cell, remoteBuffer{addr: c.peer.table.addr + uint64(c.peerSlot)*slotLen, key: c.peer.table.key})
		c.peerSlot = (c.peerSlot + 1) % c.peer.table.len
		if c.peer.Extended() {
			q.addWord(c.grant() | creditAnnounces)
		} else {
			q.addWord(c.grant())
		}
		c.watchIdle()
	}
	if (c.owesCredit(2) || riding && c.owesCredit(4)) && q.freeSlots() > 0 {
		q.addWord(c.grant())
	}
	if c.controls != 0 {
		for _, ctl := range controlOrder {
			if q.freeSlots() > 0 && c.controls.take(ctl) {
				q.addWord(opControl | word(ctl))
			}
		}
	}
	if c.flush.wanted && q.freeSlots() > 0 {
		if !c.flush.local || len(q.batch) == 0 {
			q.add(verbs.OpFlush, verbs.Segment{}, remoteBuffer{})
		}
		q.signal()
		c.flush = flushState{posted: true, at: q.posted}
		if c.shutdown && !c.end.posted {
			c.end = c.flush
		}
	}
}

// grant returns a credit message for all the receives that there are.
func (c *Conn) grant() word {
	_ = c.receives.repost(c.qp) // as in update
	c.granted = c.receives.limit()
	return opCredit | word(c.granted)
}

// post posts the batch, after copying the parts in staged to the start of its
// first request. It unlocks the stream meanwhile, so that a long write does not
// hold up the reader.
func (c *Conn) post(staged [][]byte) {
	batch := c.sends.seal()
	c.posting = true
	c.driver.Unlock()
	if len(staged) > 0 {
		dst := batch[0].Segments[0].Buf
		for _, part := range staged {
			dst = dst[copy(dst, part):]
		}
	}
	err := c.qp.PostSend(batch)
	c.driver.Lock()
	c.posting = false
	c.sends.reset()
	if err != nil {
		c.broken = true
	}
	if c.err != nil {
		c.release()
	}
	if c.blocked {
		c.blocked = false
		c.driver.Notify()
	}
}

// awaitPost waits for another goroutine's post to end.
func (c *Conn) awaitPost() {
	c.blocked = true
	c.driver.Sleep()
}

func (c *Conn) sendDone(m mark) {
	c.sends.done = m
	c.flush.complete(m)
	c.end.complete(m)
	c.stage.reap(&c.sends)
}
