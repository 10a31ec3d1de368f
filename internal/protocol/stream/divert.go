package stream

import "github.com/rdmaconn/rdmaconn/internal/verbs"

// waitInto is the driver's Wait for a reader that has read everything. Where the
// back end can put what arrives straight into p, it reads that and returns its
// size. The window is larger than a processor's cache, so this saves more than
// the copy.
func (c *Conn) waitInto(p []byte) int {
	vacant := c.divert(0, p)
	if vacant == nil {
		return 0
	}
	n := min(c.window.unread, c.diversion.End)
	c.mend(vacant, p, n)
	if n > 0 {
		c.window.consume(n)
	}
	return n
}

// divert is the driver's Wait, with p standing in for the window from skip bytes
// on. It returns the window's vacant memory, which has to be mended, or nil if
// nothing could be diverted.
func (c *Conn) divert(skip int, p []byte) (vacant []byte) {
	if c.diverter == nil || len(c.window.chunks) == 0 || !c.driver.CanPoll() {
		c.driver.Wait()
		return nil
	}
	next, d := &c.window.chunks[0], &c.diversion
	vacant, ring := next.buf[next.filled:], next.ring
	if len(vacant) <= skip {
		c.driver.Wait()
		return nil
	}
	*d = verbs.Placement{
		Key: ring.region.RemoteKey, Addr: ring.region.Addr + uint64(next.offset+next.filled+skip),
		Free: len(vacant) - skip, Buf: p[:min(len(p), len(vacant)-skip)],
	}
	c.lent = true // the window has a hole until it is mended
	c.diverter.SetPlacement(d)
	c.driver.Wait()
	c.diverter.SetPlacement(nil)
	c.lent, d.Buf = false, nil
	if ring.out == 0 {
		return nil // the peer has yielded the ring, whose memory may be unmapped
	}
	return vacant
}

// mend leaves the first n bytes in p, and the rest in the window. A message may
// have begun in the window, and the next may have begun in p.
func (c *Conn) mend(vacant, p []byte, n int) {
	d := &c.diversion
	copy(p, vacant[:min(n, d.Start)])
	early := max(n, d.Start)
	copy(vacant[early:], p[early:d.End])
}
