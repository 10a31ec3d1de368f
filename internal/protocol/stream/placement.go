package stream

import "github.com/rdmaconn/rdmaconn/internal/verbs"

// This file implements direct placement. A back end that is a verbs.DirectPlacer
// can store arriving data straight into the buffer of a blocked reader, and not
// in the window. The window is larger than a processor's cache, so that saves
// cache misses as well as a copy.

// waitInto waits like the driver's Wait, for a reader that has read everything.
// It returns the number of bytes that were read into p by direct placement, which
// is always zero on a back end without it. It drops the lock.
func (c *Conn) waitInto(p []byte) int {
	unfilled := c.waitWithPlacement(0, p)
	if unfilled == nil {
		return 0
	}
	n := min(c.in.window.unread, c.in.placement.End)
	c.finishPlacement(unfilled, p, n)
	if n > 0 {
		c.in.window.consume(n)
	}
	return n
}

// waitWithPlacement waits like the driver's Wait, while p takes the place of the
// window's unfilled memory from skip bytes on. It returns that memory, including
// the skipped bytes, and the caller must then call finishPlacement. It returns
// nil if direct placement was not possible. It drops the lock.
func (c *Conn) waitWithPlacement(skip int, p []byte) (unfilled []byte) {
	in := &c.in
	if in.placer == nil || len(in.window.chunks) == 0 || !c.driver.CanPoll() {
		c.driver.Wait()
		return nil
	}
	next := &in.window.chunks[0]
	unfilled = next.buf[next.filled:]
	free := len(unfilled) - skip
	if free <= 0 {
		c.driver.Wait()
		return nil
	}
	ring := next.ring
	in.placement = verbs.Placement{
		Key:  ring.region.RemoteKey,
		Addr: ring.region.Addr + uint64(next.offset+next.filled+skip),
		Free: free,
		Buf:  p[:min(len(p), free)],
	}
	in.windowInUse = true // the window lacks the placed bytes until finishPlacement
	in.placer.SetPlacement(&in.placement)
	c.driver.Wait()
	in.placer.SetPlacement(nil)
	in.windowInUse = false
	in.placement.Buf = nil
	if ring.announced == 0 {
		return nil // the peer has given the ring back, so its memory may be unmapped
	}
	return unfilled
}

// finishPlacement moves bytes so that the first n are in p and the rest are in the
// window. Both moves can be needed: the first message may have begun to arrive in
// the window, and a later message may have begun to arrive in p.
func (c *Conn) finishPlacement(unfilled, p []byte, n int) {
	placed := &c.in.placement
	copy(p, unfilled[:min(n, placed.Start)])
	surplus := max(n, placed.Start)
	copy(unfilled[surplus:], p[surplus:placed.End])
}
