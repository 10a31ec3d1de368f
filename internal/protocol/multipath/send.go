package multipath

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

// outbound is the sending half of a connection.
type outbound struct {
	acked, end int64 // all before these has reached the peer, and was written
	limit      int64
	window     int64 // the largest that the peer has offered
	resend     spans
	stalls     int64

	// last has carried the last run bytes of data.
	last *path
	run  int64

	// One goroutine at a time is the sender, and unlocks c while it sends. Others
	// leave their work to it by setting again. The buffers are its alone.
	sending, again bool
	queued         int // goroutines that wait for it to finish
	replay         buffer
	scratch        []byte
}

// Write is as for net.Conn. It returns once the data is on its way.
func (c *Conn) Write(b []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.writer.Enter(&c.changed); err != nil {
		return 0, err
	}
	defer c.writer.Leave(&c.changed)
	return c.write(b)
}

// WriteBuffers writes bufs as one Write of their concatenation would, and leaves
// them as they are.
func (c *Conn) WriteBuffers(bufs [][]byte) (total int64, err error) {
	joined := pages.Get().(*page)
	defer pages.Put(joined)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.writer.Enter(&c.changed); err != nil {
		return 0, err
	}
	defer c.writer.Leave(&c.changed)
	for {
		b := joined[:0]
		for len(bufs) > 0 && len(bufs[0]) <= min(minRun, cap(b)-len(b)) {
			b, bufs = append(b, bufs[0]...), bufs[1:]
		}
		if len(b) == 0 && len(bufs) > 0 {
			b, bufs = bufs[0], bufs[1:]
		}
		n, err := c.write(b)
		if total += int64(n); err != nil || len(bufs) == 0 {
			return total, err
		}
	}
}

func (c *Conn) write(b []byte) (sent int, err error) {
	for out := &c.out; ; {
		if err := stream.WriteError(&c.writer, c.shutdown, c.peerClosed, c.err); err != nil && sent == 0 {
			return c.pardon.Result(len(b), err)
		} else if err != nil || len(b) == 0 {
			return sent, err
		}
		if out.sending {
			c.awaitSender()
			continue
		}
		// Only what the peer is bound to take is accepted, so that Close never
		// depends on its reading.
		room := min(out.limit, out.acked+c.maxWindow) - out.end
		now := time.Now()
		var p *path
		var n int64
		if room > 0 && len(out.resend) == 0 {
			p, n = c.place(min(int64(len(b)-sent), room), now)
		}
		if room <= 0 && c.stripe && c.overtake() {
			c.flush()
			continue
		}
		if p == nil {
			out.stalls++
			c.awaitAnswer(c.active)
			continue
		}
		out.sending = true
		offset := out.end
		out.end += n
		c.sendFrame(p, offset, b[sent:][:n], true, now)
		c.finishSending()
		if sent += int(n); sent == len(b) {
			return sent, nil
		}
	}
}

func (c *Conn) awaitSender() {
	c.out.queued++
	c.changed.Wait()
	c.out.queued--
}

// flush sends all that is owed and fits. It unlocks c meanwhile.
func (c *Conn) flush() {
	if c.out.again = true; !c.out.sending {
		c.out.sending = true
		c.finishSending()
	}
}

// finishSending does what others have left to the sender, and steps down.
func (c *Conn) finishSending() {
	out := &c.out
	for out.again && c.err == nil {
		out.again = false
		out.replay.drop(out.acked, out.acked < out.end)
		for p := range c.paths {
			if len(p.pending) > 0 {
				c.sendPending(p)
			}
		}
		c.sendAgain()
		for p := range c.paths {
			if p.due && len(p.pending) == 0 && c.err == nil {
				c.sendFrame(p, out.end, nil, false, time.Now())
			}
		}
	}
	if out.sending = false; out.queued > 0 {
		c.changed.Broadcast()
	}
}

func (c *Conn) sendPending(p *path) {
	rest := p.pending
	c.mu.Unlock()
	n := p.link.TryWrite(rest, nil)
	c.mu.Lock()
	if p.pending = rest[n:]; n == len(rest) {
		p.pending = nil
		c.wakeWriter()
	}
}

// wakeWriter is for the sender, when it has cleared the way for new data.
func (c *Conn) wakeWriter() {
	if c.writer.Taken() {
		c.wake()
	}
}

// sendAgain sends the data that was on paths no longer trusted.
func (c *Conn) sendAgain() {
	out := &c.out
	if len(out.resend) == 0 {
		return
	}
	for c.err == nil {
		if out.resend.drop(out.acked); len(out.resend) == 0 {
			c.wakeWriter()
			return
		}
		next, now := out.resend[0], time.Now()
		data := out.replay.at(next.start)
		p, n := c.place(min(int64(len(data)), next.end-next.start), now)
		if p == nil {
			return
		}
		out.resend.drop(next.start + n)
		p.slot.BytesResent += n
		c.sendFrame(p, next.start, data[:n], false, now)
	}
}

// requeue has what p carried sent again.
func (c *Conn) requeue(p *path) {
	p.carried.drop(c.out.acked)
	for _, s := range p.carried {
		c.out.resend.add(s)
	}
	p.carried = nil
}

// sendFrame sends data, which may be empty, on p, which has nothing pending. If
// keep is set it also saves the data for replay. It unlocks c meanwhile.
func (c *Conn) sendFrame(p *path, offset int64, data []byte, keep bool, now time.Time) {
	out := &c.out
	h := c.nextHeader(p, offset, int64(len(data)), now)
	head, body := h.append(out.scratch[:0]), data
	if len(body) <= smallFrame {
		head, body = append(head, body...), nil
	}
	out.scratch = head

	c.mu.Unlock()
	var rest []byte
	if n := p.link.TryWrite(head, body); n < len(head)+len(body) {
		rest = append(append(rest, head[min(n, len(head)):]...), body[max(n-len(head), 0):]...)
	}
	// Copying afterwards keeps it out of the round trip.
	if keep {
		out.replay.write(offset, data)
	}
	c.mu.Lock()
	p.pending = rest
}

// nextHeader returns the header for n bytes at offset, and counts them as sent.
func (c *Conn) nextHeader(p *path, offset, n int64, now time.Time) header {
	in, out := &c.in, &c.out
	in.limit = in.read + in.window
	h := header{
		doubts: p.doubts, length: uint32(n), offset: uint64(offset),
		received: uint64(in.received), window: uint32(in.limit - in.received), seen: uint32(p.arrived),
	}
	// News wants an answer too: nothing else would show that it has been lost.
	if n > 0 || in.news() && !p.suspect.raised {
		h.flags |= flagAnswer
		in.toldReceived, in.toldRead = in.received, in.read
	}
	end := p.written + headerLen + n
	if p.probing || n > 0 && end-max(p.urged, p.acked) >= c.urgeEvery(p) {
		h.flags |= flagAnswer | flagUrgent
		p.urged = end
	}
	if n == 0 {
		h.flags |= c.endFlags()
	} else {
		p.carried.drop(out.acked)
		p.carried.add(span{offset, offset + n})
		p.slot.BytesSent += n
		if out.last != p {
			out.last, out.run = p, 0
		}
		out.run += n
	}
	if h.flags&flagAnswer != 0 {
		p.meter.sent(p.inFlight(), end, n, p.probing && p.inFlight() <= headerLen, now)
		c.expect(p, end, now)
	}
	// Only a frame without data can say that the stream has ended.
	mustRepeat := n > 0 && p.probing && c.endFlags() != 0
	p.written, p.owed, p.due, p.probing, p.doubts = end, false, mustRepeat, mustRepeat, 0
	return h
}
