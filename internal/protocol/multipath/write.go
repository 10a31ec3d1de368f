package multipath

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

// Write is as for net.Conn. It returns once the data has been given to a subflow,
// or has been joined to other small writes that have to wait.
func (c *Conn) Write(b []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.out.turn.Enter(&c.changed); err != nil {
		return 0, err
	}
	defer c.out.turn.Leave(&c.changed)
	return c.writeMayUnlock(b)
}

// WriteBuffers writes bufs as one Write of their concatenation would. It does not
// modify bufs.
func (c *Conn) WriteBuffers(bufs [][]byte) (total int64, err error) {
	scratch := bufpool.Get(pageSize)
	defer scratch.Release()
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.out.turn.Enter(&c.changed); err != nil {
		return 0, err
	}
	defer c.out.turn.Leave(&c.changed)
	for {
		// A run of small buffers is joined, and a large one is written as it is.
		b := scratch.Bytes[:0]
		for len(bufs) > 0 && len(bufs[0]) <= min(minRun, cap(b)-len(b)) {
			b = append(b, bufs[0]...)
			bufs = bufs[1:]
		}
		if len(b) == 0 && len(bufs) > 0 {
			b = bufs[0]
			bufs = bufs[1:]
		}
		n, err := c.writeMayUnlock(b)
		total += int64(n)
		if err != nil || len(bufs) == 0 {
			return total, err
		}
	}
}

// writeMayUnlock sends b in frames. The caller has the turn at writing.
func (c *Conn) writeMayUnlock(b []byte) (sent int, err error) {
	out := &c.out
	for {
		err := stream.WriteError(&out.turn, c.closing.doneWriting(), c.closing.peerClosed(), c.err)
		if err != nil && sent == 0 {
			return c.closing.postCloseWrite.Result(len(b), err)
		}
		if err != nil || len(b) == 0 {
			return sent, err
		}
		if out.state != senderIdle {
			c.awaitSenderMayUnlock()
			continue
		}
		// Only data within the peer's window is accepted. The peer must take that in,
		// so Close never depends on whether its application reads.
		room := min(out.limit, out.acked+c.maxWindow) - out.end
		now := time.Now()
		if rest := b[sent:]; c.shouldJoin(int64(len(rest)), room) {
			c.joinMayUnlock(rest, now)
			return len(b), nil
		}
		if out.joining {
			c.flushMayUnlock()
			continue
		}
		var sf *subflow
		var n int64
		if room > 0 && len(out.queued) == 0 {
			sf, n = c.schedule(min(int64(len(b)-sent), room), now)
		}
		if room <= 0 && c.stripe {
			queued := c.retransmitOnFaster()
			if queued {
				c.flushMayUnlock()
				continue
			}
		}
		if sf == nil {
			out.stalls++
			c.awaitAckMayUnlock(c.active)
			continue
		}
		out.state = senderBusy
		offset := out.accept(n, now)
		c.sendFrameMayUnlock(sf, offset, b[sent:][:n], true, now)
		c.finishSendingMayUnlock()
		sent += int(n)
		if sent == len(b) {
			return sent, nil
		}
	}
}

// shouldJoin reports whether a write of size bytes should be queued, to share a frame
// with others. That is so while the active subflow would hold it back anyway, to share
// a message. It is also so while no path works, because crypto/tls writes a few bytes
// before it closes, and must not block there.
func (c *Conn) shouldJoin(size, room int64) bool {
	out := &c.out
	if size > min(smallFrame, room) {
		return false
	}
	return out.joining || c.active == nil || (len(out.queued) == 0 && c.active.stream.Joining())
}

// joinMayUnlock queues a small write. It goes with the next flush, which any event or
// tick brings about. No goroutine may be sending.
func (c *Conn) joinMayUnlock(b []byte, now time.Time) {
	out := &c.out
	offset := out.accept(int64(len(b)), now)
	out.buffer.write(offset, b)
	out.queued.add(span{offset, out.end})
	out.joining = true
	if out.end-out.sent >= joinedFrame {
		c.flushMayUnlock()
	} else {
		c.tickSoon()
	}
}
