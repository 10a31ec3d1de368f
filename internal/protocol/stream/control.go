package stream

import "github.com/rdmaconn/rdmaconn/internal/verbs"

// This file sends everything that no write is waiting to send: buffer announcements,
// credits, control messages, proofs of delivery, and held data that is due.

// Credits are sent by themselves once the peer has used half of them, and are
// piggybacked on a data message once it has used a quarter.
const (
	creditDueDivisor       = 2
	creditPiggybackDivisor = 4
)

// flushControlMayUnlock reposts receives, and sends whatever the peer is owed. It
// is only the test for work, so that the hot paths pay little when there is none.
func (c *Conn) flushControlMayUnlock() {
	if c.in.queue.low() || c.owesControl() {
		c.sendControlMayUnlock()
	}
}

func (c *Conn) sendControlMayUnlock() {
	if c.in.queue.low() && c.err == nil {
		_ = c.in.queue.repost(c.qp) // polling reports the queue pair's errors
	}
	// A goroutine that is posting flushes again afterwards, so the work is left to it.
	for !c.out.posting() && c.err == nil && c.owesControl() {
		if c.out.heldDue() && c.out.queue.freeSlots() >= messageSlots {
			c.sendHeldMayUnlock()
			continue
		}
		c.addControl(false)
		if len(c.out.queue.batch) == 0 {
			return // the send queue is full, and its next completion flushes again
		}
		c.postMayUnlock(nil)
	}
}

func (c *Conn) owesControl() bool {
	return c.out.owesOrdered() || c.out.heldDue() || c.owesBuffer() || c.owesCredit(creditDueDivisor)
}

// owesOrdered reports whether a control message or a proof waits to be sent. Both
// follow all the data that has been written.
func (s *sender) owesOrdered() bool { return s.controls != 0 || s.proofs.wanted }

// expectsData reports whether the peer has any use for buffers and credits.
func (c *Conn) expectsData() bool { return c.closing.peer == endOpen && c.closing.local != endClosed }

// owesBuffer reports whether a chunk of the window should be announced.
func (c *Conn) owesBuffer() bool {
	return c.in.window.canAnnounce() && !c.in.reclaiming && c.expectsData()
}

// owesCredit reports whether the peer has used 1/divisor of its credits.
func (c *Conn) owesCredit(divisor uint16) bool {
	return (c.in.queue.creditLimit()-c.in.granted)*divisor >= c.in.queue.credits && c.expectsData()
}

// piggybackControl adds credits to a short batch of data, if the peer could use them.
func (c *Conn) piggybackControl() {
	if c.owesCredit(creditPiggybackDivisor) && len(c.out.queue.batch) <= maxParts+1 {
		c.addControl(true)
	}
}

// addControl adds to the batch as much of what the peer is owed as fits. With
// piggyback, the batch is being sent anyway, so credits go before they are due.
func (c *Conn) addControl(piggyback bool) {
	q := &c.out.queue
	for c.owesBuffer() && q.freeSlots() >= 2 {
		c.addAnnouncement()
	}
	creditWanted := c.owesCredit(creditDueDivisor) || (piggyback && c.owesCredit(creditPiggybackDivisor))
	if creditWanted && q.freeSlots() > 0 {
		q.addWord(c.grantCredit())
	}
	if c.out.held.buf != nil {
		return
	}
	if c.out.controls != 0 {
		c.addControlMessages()
	}
	if c.out.proofs.wanted && q.freeSlots() > 0 {
		c.addProof()
	}
}

// addAnnouncement adds a Write of the next chunk's address into the peer's table,
// and the credit message that makes the peer look there.
func (c *Conn) addAnnouncement() {
	q, table := &c.out.queue, c.peer.table
	entry := q.controlBuf(slotLen)
	c.in.window.announce().put(entry.Buf, c.peer.byteOrder())
	slot := remoteBuffer{addr: table.addr + uint64(c.in.peerSlot)*slotLen, key: table.key}
	q.add(verbs.OpWrite, entry.Buf, entry.Key, slot)
	c.in.peerSlot = (c.in.peerSlot + 1) % table.len

	credit := c.grantCredit()
	if c.peer.Extended() {
		credit |= creditAnnounces
	}
	q.addWord(credit)
	c.scheduleIdleCheck()
}

func (c *Conn) addControlMessages() {
	q := &c.out.queue
	for _, ctl := range controlOrder {
		if q.freeSlots() > 0 && c.out.controls.has(ctl) {
			c.out.controls.remove(ctl)
			q.addWord(opControl | word(ctl))
			if ctl == controlYield {
				c.out.targets = c.out.targets[:0]
			}
		}
	}
}

// grantCredit reposts all receives, and returns a credit message for them.
func (c *Conn) grantCredit() word {
	_ = c.in.queue.repost(c.qp) // polling reports the queue pair's errors
	c.in.granted = c.in.queue.creditLimit()
	return opCredit | word(c.in.granted)
}

// controlOrder is the order in which pending control messages are sent.
var controlOrder = [...]control{controlCommit, controlYield, controlReclaim, controlShutdown, controlDisconnect}

// A controlSet has a bit for each control message that waits to be sent.
type controlSet uint32

func (s *controlSet) add(c control)      { *s |= 1 << c }
func (s *controlSet) remove(c control)   { *s &^= 1 << c }
func (s *controlSet) has(c control) bool { return *s&(1<<c) != 0 }
