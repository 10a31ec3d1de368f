package multipath

import (
	"errors"
	"io"
	"math"
	"net"
	"time"
)

const noEnd = math.MaxInt64

// inbound is the receiving half of a connection.
type inbound struct {
	read, received int64 // all before these has been read, and has arrived
	ahead          spans // what has arrived beyond a gap
	promised       int64 // the furthest that a header has reached
	end            int64
	complete       bool // the peer has closed, and nothing more is needed of it
	buffer         buffer

	window, limit int64
	// The peer was last told these on a path that seemed to work.
	toldReceived, toldRead int64
	turnFrom               int64
	turnStart              time.Time

	// dst is what the Read in progress has yet to fill.
	dst     []byte
	landing landing
	// Data that is next to be read stays in its stream, which spares it a copy,
	// unless the reader is absent or other calls are waiting for what is behind it.
	absent    bool
	impatient int
}

// news reports whether a frame would tell the peer anything about the stream.
func (in *inbound) news() bool { return in.received != in.toldReceived || in.read != in.toldRead }

// arrive records that the n bytes at offset are here.
func (in *inbound) arrive(offset, n int64) {
	if offset > in.received {
		in.ahead.add(span{offset, offset + n})
		return
	}
	in.received = max(in.received, offset+n)
	for len(in.ahead) > 0 && in.ahead[0].start <= in.received {
		in.received = max(in.received, in.ahead[0].end)
		in.ahead = in.ahead[1:]
	}
}

// deliver fills dst from the buffer.
func (in *inbound) deliver() {
	for len(in.dst) > 0 && in.read < in.received {
		data := in.buffer.at(in.read)
		in.advance(copy(in.dst, data[:min(int64(len(data)), in.received-in.read)]))
	}
}

// advance moves past n bytes that have been put in dst.
func (in *inbound) advance(n int) {
	in.read, in.dst = in.read+int64(n), in.dst[n:]
	in.buffer.drop(in.read, in.read < in.received || len(in.ahead) > 0)
}

// Read is as for net.Conn.
func (c *Conn) Read(b []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return 0, net.ErrClosed
	}
	if len(b) == 0 {
		return 0, nil
	}
	if err := c.reader.Enter(&c.changed); err != nil {
		return 0, err
	}
	defer c.reader.Leave(&c.changed)

	in := &c.in
	in.dst, in.absent = b, false
	err := c.fill(len(b))
	n := len(b) - len(in.dst)
	in.dst = nil
	c.reopenWindow()
	c.flush()
	return n, err
}

// fill returns once dst is shorter than size, or with an error.
func (c *Conn) fill(size int) error {
	for in := &c.in; len(in.dst) == size; {
		if err := c.reader.Err(); err != nil {
			return err
		}
		in.deliver()
		switch progress := c.catchUp(); {
		case len(in.dst) < size:
		case in.read == in.end:
			return io.EOF
		case c.err != nil:
			return c.err
		case progress:
			c.flush()
		case c.source != nil && !c.stripe:
			c.awaitData(c.source)
		default:
			c.wait(c.active)
		}
	}
	return nil
}

// reopenWindow sees that the peer learns of the room that reading has made.
func (c *Conn) reopenWindow() {
	in := &c.in
	if in.window < c.maxWindow && in.read-in.turnFrom >= in.window {
		now := time.Now()
		if now.Sub(in.turnStart) < growPeriod {
			in.window = min(in.window*growth, c.maxWindow)
		}
		in.turnFrom, in.turnStart = in.read, now
	}
	if c.active != nil && in.read+in.window-in.limit >= in.window/4 {
		c.active.due = true
	} else if in.news() {
		c.tickSoon()
	}
}

// catchUp returns to the data that was left in streams, and reports whether
// that changed anything.
func (c *Conn) catchUp() (progress bool) {
	for p := range c.paths {
		if before := p.consumed; p.backlog {
			c.receive(p)
			progress = progress || p.consumed != before || p.gone()
		}
	}
	if progress {
		c.wake()
	}
	return progress
}

var (
	errFragmented = violation("left too many gaps in the stream")
	errPathEnded  = violation("ended one path's stream")
)

// receive takes in what has arrived on p.
func (c *Conn) receive(p *path) {
	if p.gone() || c.err != nil || p == c.in.landing.on {
		return
	}
	arrived, ended := p.link.Received()
	var now time.Time
	if arrived > p.arrived {
		now = time.Now()
		c.hear(p, now)
		p.arrived, p.owed = arrived, p.owed || p.left > 0
	}
	switch err := c.parse(p, ended != nil, now); {
	case errors.Is(err, errFragmented):
		c.lose(p, err)
	case err != nil:
		p.arrived = p.consumed // the rest cannot be trusted
		c.in.landing.data = 0
		c.fail(err)
	case ended == io.EOF:
		c.lose(p, errPathEnded)
	case ended != nil:
		c.lose(p, ended)
	default:
		if p.owed || p.backlog {
			c.tickSoon()
		}
	}
	c.noteComplete()
}

// parse goes through the frames that have arrived on p. Unless all is set, it may
// stop at data that nobody is ready for. now is the time, or zero.
func (c *Conn) parse(p *path, all bool, now time.Time) error {
	p.backlog = false
	for p.consumed < p.arrived {
		switch {
		case p.left > 0:
			if err := c.takeData(p, all); err != nil || p.backlog {
				return err
			}
		case p.arrived-p.consumed < headerLen:
			return nil
		default:
			if now.IsZero() {
				now = time.Now()
			}
			if l := &c.in.landing; l.head {
				l.head, p.consumed = false, p.consumed+headerLen
			} else if err := p.take(p.head[:]); err != nil {
				return err
			}
			if err := c.apply(p, parseHeader(&p.head), now); err != nil {
				return err
			}
		}
		p.owed = p.owed || p.asks&flagAnswer != 0
		p.due = p.due || p.asks&flagUrgent != 0 && p.left == 0
	}
	return nil
}

// take reads bytes that have arrived.
func (p *path) take(b []byte) error {
	n, err := io.ReadFull(p.link, b)
	p.consumed += int64(n)
	return err
}

// takeData takes some of the current frame's data, or sets p.backlog.
func (c *Conn) takeData(p *path, all bool) (err error) {
	in := &c.in
	landed := in.landing.data
	if landed == 0 {
		in.deliver()
	}
	n := min(p.left, p.arrived-p.consumed)
	switch {
	case landed > 0:
		n, in.landing.data = landed, 0
		if p.consumed += n; !c.closed {
			in.arrive(p.at, n)
			in.advance(int(n))
			in.deliver()
		}
	case c.closed || p.at < in.received:
		if !c.closed {
			n = min(n, in.received-p.at)
		}
		n = min(n, pageSize)
		waste := pages.Get().(*page)
		err = p.take(waste[:n])
		pages.Put(waste)
	case p.at == in.read && len(in.dst) > 0:
		n = min(n, int64(len(in.dst)))
		if err = p.take(in.dst[:n]); err == nil {
			in.arrive(p.at, n)
			in.advance(int(n))
			in.deliver()
		}
	case p.at == in.received && !all && !in.absent && !c.peerClosed && (in.impatient == 0 || c.reader.Taken()):
		p.backlog = true
		return nil
	case p.at > in.received && int64(len(in.ahead)) > in.window/smallFrame:
		return errFragmented
	default:
		room := in.buffer.at(p.at)
		n = min(n, int64(len(room)))
		if err = p.take(room[:n]); err == nil {
			in.arrive(p.at, n)
			in.deliver()
		}
	}
	p.at, p.left = p.at+n, p.left-n
	p.slot.BytesReceived += n
	return err
}

// check reports what is impossible about a header that came on p.
func (c *Conn) check(p *path, h *header) error {
	in := &c.in
	switch limit := uint64(min(in.limit, in.end)); {
	case h.offset > limit || uint64(h.length) > limit-h.offset:
		return violation("sent %d bytes at offset %d, past the limit of %d", h.length, h.offset, limit)
	case h.received > uint64(c.out.end):
		return violation("acknowledged %d bytes of %d", h.received, c.out.end)
	case int64(h.seen-uint32(p.acked)) > p.inFlight():
		return violation("acknowledged more than was sent on a path")
	case h.flags&flagEnd == 0 && h.flags&flagClosed != 0:
		return violation("closed without ending its stream")
	case h.flags&flagEnd != 0 && (h.length != 0 || int64(h.offset) < in.promised || in.end != noEnd && int64(h.offset) != in.end):
		return violation("ended its stream at offset %d, which contradicts what it sent", h.offset)
	}
	return nil
}

// apply acts on a header that came on p.
func (c *Conn) apply(p *path, h header, now time.Time) error {
	if err := c.check(p, &h); err != nil {
		return err
	}
	if !c.started {
		c.start()
	}
	p.at, p.left, p.asks = int64(h.offset), int64(h.length), h.flags
	if n := int64(h.seen - uint32(p.acked)); n > 0 {
		c.acknowledge(p, n, now)
	}
	if h.length > 0 {
		c.in.promised = max(c.in.promised, p.at+p.left)
		if c.clock.worked = now; !p.suspect.raised {
			c.source = p
		}
	}
	out := &c.out
	out.acked = max(out.acked, int64(h.received))
	out.limit = max(out.limit, int64(h.received)+int64(h.window))
	out.window = max(out.window, min(int64(h.window), c.maxWindow))

	if h.flags&flagEnd != 0 {
		c.in.end = int64(h.offset)
	}
	c.peerClosed = c.peerClosed || h.flags&flagClosed != 0
	c.peerDone = c.peerDone || h.flags&flagDone != 0 && c.closed
	if h.flags&flagReset != 0 {
		return errReset
	}
	if h.doubts != 0 {
		for other := range c.paths {
			if other != p && h.doubts&(1<<other.slot.index) != 0 {
				c.doubt(other, errPeerDoubts)
			}
		}
	}
	return nil
}
