package stream

import (
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// scratchLen is the size of a buffer for joining small writes, or for copying from
// a reader.
const scratchLen = 64 << 10

// Write is as for net.Conn. It returns once the data has been posted.
func (c *Conn) Write(p []byte) (n int, err error) {
	out := &c.out
	c.driver.Lock()
	if len(p) <= out.maxLockedWrite && c.trySendInline(p) {
		c.driver.Unlock()
		return len(p), nil
	}
	err = c.driver.Enter(&out.turn)
	if err == nil {
		out.parts[0] = p
		n, err = c.sendMayUnlock(out.parts[:1], len(p), nil)
		out.parts[0] = nil
		c.leaveTurn(&out.turn)
	}
	c.driver.Unlock()
	return n, err
}

// trySendInline is the fast path for a short write. It sends p if that needs no
// wait, and reports whether it did. It keeps the lock, because an adapter takes
// the request in less time than unlocking would cost.
func (c *Conn) trySendInline(p []byte) bool {
	out := &c.out
	q := &out.queue
	if len(p) == 0 || out.turn.Taken() || out.posting() || out.postFailed || c.writeError() != nil {
		return false
	}
	if len(out.targets) == 0 || out.outOfCredit() || uint32(len(p)) > out.targets[0].len {
		return false
	}
	if q.freeSlots() <= 1+controlSlots || q.freeBytes() < len(p) {
		return false
	}
	q.addData(verbs.Segment{Buf: p}, out.targets[0])
	c.endMessage(len(p), false)
	err := c.qp.PostSend(q.seal())
	out.postFailed = err != nil
	q.reset()
	return true
}

// WriteBuffers writes bufs as one Write of their concatenation would. It does not
// modify bufs.
func (c *Conn) WriteBuffers(bufs [][]byte) (total int64, err error) {
	scratch := bufpool.Get(scratchLen)
	defer scratch.Release()
	c.driver.Lock()
	defer c.driver.Unlock()
	out := &c.out
	if err := c.driver.Enter(&out.turn); err != nil {
		return 0, err
	}
	defer c.leaveTurn(&out.turn)
	defer clear(out.parts[:])
	for {
		var parts [][]byte
		parts, bufs = gather(out.parts[:0], bufs, scratch.Bytes[:0])
		size := 0
		for _, part := range parts {
			size += len(part)
		}
		n, err := c.sendMayUnlock(parts, size, nil)
		total += int64(n)
		if err != nil || len(bufs) == 0 {
			return total, err
		}
	}
}

// gather moves buffers from the front of bufs to parts, up to the capacity of
// parts. It joins each run of small buffers into one, in the capacity of scratch.
func gather(parts, bufs [][]byte, scratch []byte) (gathered, rest [][]byte) {
	for len(bufs) > 0 && len(parts) < cap(parts) {
		joined := scratch
		for len(bufs) > 0 && len(bufs[0]) <= min(maxLockedCopy, cap(joined)-len(joined)) {
			joined, bufs = append(joined, bufs[0]...), bufs[1:]
		}
		scratch = joined[len(joined):]
		if len(joined) > 0 {
			parts = append(parts, joined)
		} else if len(bufs) > 0 {
			parts, bufs = append(parts, bufs[0]), bufs[1:]
		}
	}
	return parts, bufs
}

// sendMayUnlock sends the size bytes in parts, and modifies the elements of parts
// as it goes. If region is not nil, the bytes lie in it and are sent without a
// copy, so they must not change until their requests have completed.
func (c *Conn) sendMayUnlock(parts [][]byte, size int, region *verbs.Region) (sent int, err error) {
	if err := c.writeError(); err != nil {
		return c.closing.postCloseWrite.Result(size, err)
	}
	for sent < size {
		n, err := c.awaitRoom(len(parts))
		if err != nil {
			if sent == 0 {
				return c.closing.postCloseWrite.Result(size, err)
			}
			return sent, err
		}
		n = c.sendMessageMayUnlock(parts, min(n, size-sent), region)
		sent += n
		for len(parts) > 1 && n >= len(parts[0]) {
			n -= len(parts[0])
			parts = parts[1:]
		}
		parts[0] = parts[0][n:]
		c.flushControlMayUnlock()
	}
	return sent, nil
}

// writeError returns why the stream accepts no write now, or nil if it does.
func (c *Conn) writeError() error {
	return WriteError(&c.out.turn, c.closing.local != endOpen, c.closing.peer == endClosed, c.err)
}

// awaitRoom waits until a message with the given number of parts can be sent, and
// returns the most bytes that it may have. It may drop the lock.
func (c *Conn) awaitRoom(parts int) (int, error) {
	out := &c.out
	q := &out.queue
	for {
		if err := c.writeError(); err != nil {
			return 0, err
		}
		switch {
		case out.posting():
			c.awaitPost()
			continue
		case out.postFailed:
			// Polling is about to fail the stream.
		case len(out.targets) == 0 || out.outOfCredit():
			c.stats.WriteStalls++
		case q.freeSlots() <= parts+controlSlots:
			// The send queue is full until a completion comes.
		case q.freeBytes() > 0:
			return int(min(int64(q.freeBytes()), int64(out.targets[0].len))), nil
		case !out.direct:
			grew := out.bounce.grow(q)
			c.scheduleIdleCheck()
			if grew {
				continue
			}
		}
		if out.nonblocking {
			return 0, errNoRoom
		}
		c.driver.Wait()
	}
}

// sendMessageMayUnlock sends at most n bytes from the front of parts as one data
// message, and returns how many it sent.
func (c *Conn) sendMessageMayUnlock(parts [][]byte, n int, region *verbs.Region) int {
	out := &c.out
	q := &out.queue
	target := out.targets[0]
	var toCopy [][]byte
	switch {
	case region != nil: // the data is already in registered memory
		q.addData(verbs.Segment{Buf: parts[0][:n], Key: region.LocalKey}, target)
	case out.direct || (n <= q.maxInline && len(parts) == 1): // the data goes inline
		n = min(n, q.maxInline)
		left := n
		for i := 0; left > 0; i++ {
			part := parts[i][:min(left, len(parts[i]))]
			q.addData(verbs.Segment{Buf: part}, target)
			target.addr += uint64(len(part))
			left -= len(part)
		}
	default: // the data goes through the bounce buffer
		seg := out.bounce.next(q)
		n = min(n, len(seg.Buf), maxBounceCopy)
		seg.Buf = seg.Buf[:n]
		q.addData(seg, target)
		toCopy = parts
	}
	c.endMessage(n, region != nil)
	c.postMayUnlock(toCopy)
	return n
}

// endMessage adds the word that ends a data message of n bytes, charges the message
// to the peer's buffer and credits, and piggybacks credits for the peer.
func (c *Conn) endMessage(n int, signaled bool) {
	out := &c.out
	out.queue.addWord(opData | word(n))
	if signaled {
		out.queue.signal()
	}
	target := &out.targets[0]
	target.addr += uint64(n)
	target.len -= uint32(n)
	if target.len == 0 {
		out.targets = slices.Delete(out.targets, 0, 1)
	}
	out.messages++
	c.stats.BytesSent += int64(n)
	if c.owesCredit(creditPiggybackDivisor) {
		c.addControl(true)
	}
}
