package multipath

import "github.com/rdmaconn/rdmaconn/internal/protocol/stream"

// A landing lends a Read's buffer to a path whose back end can put data straight
// into it, as it does for a connection over one path.
type landing struct {
	stream.DirectRead
	on *path // which is not to be read meanwhile
	// next is the offset that the buffer is for, and left what remains of a frame
	// that is at that offset.
	next, left int64
	// What has been read from the path already, for parse to account for.
	head bool
	data int64
}

func (l *landing) fits(head []byte) int {
	n := l.left
	if len(head) > 0 {
		if h := parseHeader((*[headerLen]byte)(head)); h.offset == uint64(l.next) {
			n = int64(h.length)
		}
	}
	return int(min(n, int64(len(l.Body))))
}

// awaitData is wait for the Read in progress, which has nothing yet.
func (c *Conn) awaitData(p *path) {
	in, l := &c.in, &c.in.landing
	if p == nil || c.polled != nil || !p.diverts || len(in.dst) <= smallFrame ||
		p.consumed < p.arrived || p.left > 0 && p.at != in.read {
		c.wait(p)
		return
	}
	if l.BodyLen == nil {
		l.BodyLen = l.fits
	}
	l.on, l.next, l.left = p, in.read, p.left
	if l.Head, l.Body, in.dst = nil, in.dst, nil; p.left == 0 {
		l.Head = p.head[:]
	}
	n := c.poll(p, &l.DirectRead)
	l.on, l.Body, in.dst = nil, nil, l.Body
	l.head, l.data = n > 0 && l.Head != nil, int64(n)
	c.receive(p)
	l.head, l.data = false, 0
	c.follow()
}
