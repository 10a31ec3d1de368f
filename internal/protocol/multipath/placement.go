package multipath

import "github.com/rdmaconn/rdmaconn/internal/protocol/stream"

// A placement lends a Read's buffer to a subflow whose back end can store arriving
// data straight into it. That saves a copy, as it does on a connection over one path.
type placement struct {
	stream.DirectRead
	subflow *subflow // the subflow that has the buffer, and must not be read meanwhile
	offset  int64    // the offset of the data that the buffer is for
	// frameLeft is what remains of the frame at offset, or zero if a header comes first.
	frameLeft int64

	// These say what the wait has read from the stream, until parseFrames counts it.
	gotHeader bool
	gotData   int64
}

// bodyLen implements DirectRead.BodyLen. The stream calls it without Conn.mu.
func (p *placement) bodyLen(head []byte) int {
	n := p.frameLeft
	if len(head) > 0 {
		if h := parseHeader((*[headerLen]byte)(head)); h.offset == uint64(p.offset) {
			n = int64(h.length)
		}
	}
	return int(min(n, int64(len(p.Body))))
}

// canPlace reports whether it is worth lending the Read's buffer to sf: the buffer
// is large, and the next data to arrive on sf may be the next to be read.
func (c *Conn) canPlace(sf *subflow) bool {
	if c.polled != nil || !sf.placesDirectly || len(c.in.dst) <= smallFrame {
		return false
	}
	return sf.consumed >= sf.arrived && (sf.frameLeft == 0 || sf.frameOffset == c.in.read)
}

// awaitDataMayUnlock is waitMayUnlock for the Read in progress, which has no data
// yet. It uses direct placement if it can.
func (c *Conn) awaitDataMayUnlock(sf *subflow) {
	if !c.canPlace(sf) {
		c.waitMayUnlock(sf)
		return
	}
	in := &c.in
	p := &in.placement
	if p.BodyLen == nil {
		p.BodyLen = p.bodyLen // a method value allocates, so it is made once
	}
	p.subflow = sf
	p.offset = in.read
	p.frameLeft = sf.frameLeft
	p.Head = nil
	if sf.frameLeft == 0 {
		p.Head = sf.headerBuf[:]
	}
	// While the stream has the buffer, no other subflow may write to it.
	p.Body, in.dst = in.dst, nil
	n := c.pollMayUnlock(sf, &p.DirectRead)
	in.dst, p.Body = p.Body, nil
	p.subflow = nil

	p.gotHeader = n > 0 && p.Head != nil
	p.gotData = int64(n)
	c.receive(sf)
	p.gotHeader = false
	p.gotData = 0
	c.afterReceiveMayUnlock()
}
