package stream

import (
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file cuts data into messages, and adds them to the batch.

// postDataMayUnlock posts one or more messages from the front of the size bytes in
// parts. It returns how many bytes it posted, and the parts that remain. There must
// be room for a message. region is as for sendMayUnlock.
func (c *Conn) postDataMayUnlock(parts [][]byte, size int, region *verbs.Region) (sent int, rest [][]byte) {
	out := &c.out
	bounces := !out.direct && region == nil
	for {
		n := out.messageLen(size - sent)
		toCopy := c.addMessage(parts, n, region)
		sent += n
		// The bounce buffer takes one message at a time, so that the device starts early.
		if bounces || sent == size || !out.batchHasRoom(len(parts)) {
			if region != nil || (sent == size && out.wantsCompletion()) {
				out.queue.signal()
			}
			c.piggybackControl()
			c.postMayUnlock(toCopy)
			return sent, skipBytes(parts, n)
		}
		out.queue.signalIfDue()
		parts = skipBytes(parts, n)
	}
}

// wantsCompletion reports whether the end of a write should ask for a completion.
// After a pause, that proves the write without any message more.
func (s *sender) wantsCompletion() bool { return s.proofs.unwatched() && s.proofs.byCompletion }

// skipBytes returns parts without their first n bytes. It modifies their elements.
func skipBytes(parts [][]byte, n int) [][]byte {
	for len(parts) > 1 && n >= len(parts[0]) {
		n -= len(parts[0])
		parts = parts[1:]
	}
	parts[0] = parts[0][n:]
	return parts
}

// batchHasRoom reports whether another message, with the given number of parts, can
// join the batch.
func (s *sender) batchHasRoom(parts int) bool {
	q := &s.queue
	if len(s.targets) == 0 || s.credits() == 0 || q.freeBytes() <= 0 {
		return false
	}
	return q.freeSlots() > parts+controlSlots && len(q.batch)+parts < maxBatch
}

// messageRoom returns the most bytes that the next message can have. The peer must
// have announced a buffer.
func (s *sender) messageRoom() int {
	q := &s.queue
	room := int(min(int64(q.freeBytes()), int64(s.targets[0].len)))
	if s.direct {
		return min(room, q.maxInline)
	}
	return min(room, len(s.bounce.next(q).Buf))
}

// messageLen returns the length of the next message, when size bytes are left to
// send. The peer can read nothing of a message until all of it has arrived, so a
// long write is cut into pieces even if the link has been fast so far.
func (s *sender) messageLen(size int) int {
	n := min(size, s.messageRoom())
	piece := s.pieceLen
	switch {
	case s.creditsScarce() || (!s.direct && s.messagesScarce()):
		// A full send queue is no reason in software, where polling often empties it.
		piece = s.joinedLen
	case s.queue.posted.bytes == 0:
		// A new connection may send little in its first round trip. This piece fits
		// in that, and makes the peer grow its window.
		piece = baseChunk
	}
	if n <= piece+min(piece, s.pieceLen)/3 {
		return n // a short remainder is not worth a message of its own
	}
	return piece
}

// addMessage adds a message with the first n bytes of parts to the batch. If they go
// through the bounce buffer, it returns the parts for postMayUnlock to copy there.
func (c *Conn) addMessage(parts [][]byte, n int, region *verbs.Region) (toCopy [][]byte) {
	out := &c.out
	q := &out.queue
	target := out.targets[0]
	switch {
	case region != nil: // the data is already in registered memory
		q.addData(parts[0][:n], region.LocalKey, target)
	case out.direct || (n <= q.maxInline && len(parts) == 1): // the data goes inline
		left := n
		for i := 0; left > 0; i++ {
			part := parts[i][:min(left, len(parts[i]))]
			q.addData(part, 0, target)
			target.addr += uint64(len(part))
			left -= len(part)
		}
	default: // the data goes through the bounce buffer
		seg := out.bounce.next(q)
		q.addData(seg.Buf[:n], seg.Key, target)
		toCopy = parts
	}
	c.endMessage(n)
	return toCopy
}

// endMessage adds the word that ends a data message of n bytes, and charges the
// message to the peer's buffer and credits.
func (c *Conn) endMessage(n int) {
	out := &c.out
	out.queue.addWord(opData | word(n))
	target := &out.targets[0]
	target.addr += uint64(n)
	target.len -= uint32(n)
	if target.len == 0 {
		out.targets = slices.Delete(out.targets, 0, 1)
	}
	out.messages++
}
