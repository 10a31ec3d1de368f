package stream

import (
	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// scratchLen is the size of a buffer for joining small writes, or for copying from
// a reader.
const scratchLen = 64 << 10

// Write is as for net.Conn. It returns once the data has been posted, or
// is held to be sent with the writes that follow.
func (c *Conn) Write(p []byte) (n int, err error) {
	out := &c.out
	c.driver.Lock()
	if len(p) <= out.maxLockedWrite && c.trySendInline(p) {
		c.driver.Unlock()
		return len(p), nil
	}
	err = c.driver.Enter(&out.turn)
	if err == nil {
		n, err = c.sendMayUnlock(append(out.roomForParts(1), p), len(p), nil)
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
	if out.held.buf != nil || out.messagesScarce() {
		return false
	}
	if len(out.targets) == 0 || uint32(len(p)) > out.targets[0].len || q.freeBytes() < len(p) {
		return false
	}
	q.addData(p, 0, out.targets[0])
	c.endMessage(len(p))
	if out.wantsCompletion() {
		q.signal()
	}
	c.piggybackControl()
	err := c.qp.PostSend(q.seal())
	out.postFailed = err != nil
	q.reset()
	c.scheduleProof()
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
	room := out.roomForParts(maxParts)
	defer clear(out.parts)
	for {
		var parts [][]byte
		parts, bufs = gather(room, bufs, scratch.Bytes[:0])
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
		if c.out.messagesScarce() {
			c.pollBeforeHolding(size - sent)
		}
		if err := c.awaitRoom(len(parts)); err != nil {
			if sent == 0 {
				return c.closing.postCloseWrite.Result(size, err)
			}
			return sent, err
		}
		var n int
		if c.shouldHold(size - sent) {
			n = c.hold(parts)
			parts = skipBytes(parts, n)
		} else {
			n, parts = c.postDataMayUnlock(parts, size-sent, region)
		}
		sent += n
		c.scheduleProof()
		c.flushControlMayUnlock()
	}
	return sent, nil
}

// writeError returns why the stream accepts no write now, or nil if it does.
func (c *Conn) writeError() error {
	return WriteError(&c.out.turn, c.closing.local != endOpen, c.closing.peer == endClosed, c.err)
}

// awaitRoom waits until more bytes can join the held ones, or else until a message
// with the given number of parts can be sent. It may drop the lock.
func (c *Conn) awaitRoom(parts int) error {
	out := &c.out
	q := &out.queue
	for {
		if err := c.writeError(); err != nil {
			return err
		}
		switch {
		case out.held.space() > 0:
			return nil
		case out.posting():
			c.awaitPost()
			continue
		case out.postFailed:
			// Polling is about to fail the stream.
		case len(out.targets) == 0 || out.credits() == 0:
			c.stats.WriteStalls++
		case q.freeSlots() <= parts+controlSlots:
			// The send queue is full until a completion comes.
		case out.held.buf != nil:
			c.sendControlMayUnlock()
			continue
		case q.freeBytes() > 0:
			return nil
		case !out.direct:
			out.bounce.grow(q)
			c.scheduleIdleCheck()
			if q.freeBytes() > 0 {
				continue
			}
		}
		if out.nonblocking {
			return errNoRoom
		}
		c.driver.Wait()
	}
}
