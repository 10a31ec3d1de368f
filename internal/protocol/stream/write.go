package stream

import (
	"slices"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Write is as for net.Conn. It returns once the data is on its way.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.driver.Lock()
	if len(p) <= c.maxAtOnce && c.sendAtOnce(p) {
		n = len(p)
	} else if err = c.driver.Enter(&c.writer); err == nil {
		c.parts[0] = p
		n, err = c.send(c.parts[:1], len(p), nil)
		c.parts[0] = nil
		c.leave(&c.writer)
	}
	c.driver.Unlock()
	return n, err
}

// sendAtOnce sends a short p if nothing is in its way, and reports whether it did.
// An adapter takes it in less time than unlocking the stream would.
func (c *Conn) sendAtOnce(p []byte) bool {
	q := &c.sends
	if len(p) == 0 || c.writer.Taken() || c.posting || c.broken || c.writable() != nil ||
		len(c.targets) == 0 || c.sent == c.limit || uint32(len(p)) > c.targets[0].len ||
		q.freeSlots() <= 1+controlSlots || q.freeBytes() < len(p) {
		return false
	}
	q.addData(verbs.Segment{Buf: p}, c.targets[0])
	c.endMessage(len(p), false)
	c.broken = c.qp.PostSend(q.seal()) != nil
	q.reset()
	return true
}

// A scratch is a buffer for joining small writes, or for copying from a reader.
type scratch [64 << 10]byte

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// WriteBuffers writes bufs as one Write of their concatenation would, and
// leaves them as they are.
func (c *Conn) WriteBuffers(bufs [][]byte) (total int64, err error) {
	s := scratches.Get().(*scratch)
	defer scratches.Put(s)
	c.driver.Lock()
	defer c.driver.Unlock()
	if err := c.driver.Enter(&c.writer); err != nil {
		return 0, err
	}
	defer c.leave(&c.writer)
	defer clear(c.parts[:])
	for {
		var parts [][]byte
		parts, bufs = gather(c.parts[:0], bufs, s[:0])
		size := 0
		for _, part := range parts {
			size += len(part)
		}
		n, err := c.send(parts, size, nil)
		if total += int64(n); err != nil || len(bufs) == 0 {
			return total, err
		}
	}
}

// gather moves buffers from the front of bufs to parts while there is room,
// joining each run of small ones in spare.
func gather(parts, bufs [][]byte, spare []byte) (gathered, rest [][]byte) {
	for len(bufs) > 0 && len(parts) < cap(parts) {
		joined := spare
		for len(bufs) > 0 && len(bufs[0]) <= min(lockedCopy, cap(joined)-len(joined)) {
			joined, bufs = append(joined, bufs[0]...), bufs[1:]
		}
		if spare = joined[len(joined):]; len(joined) > 0 {
			parts = append(parts, joined)
		} else if len(bufs) > 0 {
			parts, bufs = append(parts, bufs[0]), bufs[1:]
		}
	}
	return parts, bufs
}

// send sends the size bytes in parts, which it uses up. They lie in region, if
// that is not nil, and then stay there until the send queue has reached them.
func (c *Conn) send(parts [][]byte, size int, region *verbs.Region) (sent int, err error) {
	if err := c.writable(); err != nil {
		return c.pardon.Apply(size, err)
	}
	for sent < size {
		n, err := c.awaitRoom(len(parts))
		if err != nil {
			if sent == 0 {
				return c.pardon.Apply(size, err)
			}
			return sent, err
		}
		n = c.sendMessage(parts, min(n, size-sent), region)
		sent += n
		for len(parts) > 1 && n >= len(parts[0]) {
			n, parts = n-len(parts[0]), parts[1:]
		}
		parts[0] = parts[0][n:]
		c.update()
	}
	return sent, nil
}

func (c *Conn) writable() error { return WriteError(&c.writer, c.shutdown, c.peerClosed, c.err) }

// awaitRoom waits until a message of so many parts can be sent, and returns the
// most bytes that it may have.
func (c *Conn) awaitRoom(parts int) (int, error) {
	for {
		if err := c.writable(); err != nil {
			return 0, err
		}
		q := &c.sends
		switch {
		case c.posting:
			c.awaitPost()
			continue
		case c.broken:
		case len(c.targets) == 0 || c.sent == c.limit:
			c.stats.WriteStalls++
		case q.freeSlots() <= parts+controlSlots:
		case q.freeBytes() > 0:
			return int(min(int64(q.freeBytes()), int64(c.targets[0].len))), nil
		case !c.direct:
			grew := c.stage.grow(q)
			if c.watchIdle(); grew {
				continue
			}
		}
		if c.owner.hasty {
			return 0, errNoRoom
		}
		c.driver.Wait()
	}
}

// sendMessage sends at most n bytes from the front of parts as one data message.
func (c *Conn) sendMessage(parts [][]byte, n int, region *verbs.Region) int {
	q, target := &c.sends, &c.targets[0]
	var staged [][]byte
	switch {
	case region != nil:
		q.addData(verbs.Segment{Buf: parts[0][:n], Key: region.LocalKey}, *target)
	case c.direct || n <= q.maxInline && len(parts) == 1:
		n = min(n, q.maxInline)
		to := *target
		for i, left := 0, n; left > 0; i++ {
			part := parts[i][:min(left, len(parts[i]))]
			q.addData(verbs.Segment{Buf: part}, to)
			to.addr += uint64(len(part))
			left -= len(part)
		}
	default:
		room := c.stage.room(q)
		n = min(n, len(room.Buf), maxStaged)
		room.Buf, staged = room.Buf[:n], parts
		q.addData(room, *target)
	}
	c.endMessage(n, region != nil)
	c.post(staged)
	return n
}

// endMessage ends a data message of n bytes, and lets credits ride along.
func (c *Conn) endMessage(n int, signaled bool) {
	if c.sends.addWord(opData | word(n)); signaled {
		c.sends.signal()
	}
	target := &c.targets[0]
	target.addr += uint64(n)
	if target.len -= uint32(n); target.len == 0 {
		c.targets = slices.Delete(c.targets, 0, 1)
	}
	c.sent++
	c.stats.BytesSent += int64(n)
	if c.owesCredit(4) {
		c.addOwed(true)
	}
}
