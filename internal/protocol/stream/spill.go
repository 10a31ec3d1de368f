package stream

// A spillCheck is the part of a Conn that keeps a promise: the peer can write
// guaranteedBuffer bytes before any is read, however small the window is. It does
// so by copying full chunks to the heap. It first waits for spillDelay, so that a
// reader who is merely slow does not pay for the extra copy.
type spillCheck struct {
	timer checkTimer
	state spillState
}

// A spillState says whether full chunks are copied to the heap. The end of any
// read returns it to spillOff.
//
//	spillOff -> spillWaiting -> spillOn
type spillState uint8

const (
	spillOff     spillState = iota
	spillWaiting            // the window is full, and nothing has been read since the timer started
	spillOn                 // nothing was read for spillDelay, so chunks spill when the window fills
)

// spillIfNeeded spills a full window, or starts the timer that leads to that.
func (c *Conn) spillIfNeeded() {
	if !c.in.window.needsSpill() || c.err != nil {
		return
	}
	switch {
	case c.spill.state == spillOn && !c.in.windowInUse:
		c.in.window.spillFullChunks()
		c.in.window.growForSpill()
		c.scheduleIdleCheck()
	case !c.spill.timer.pending && !c.in.turn.Taken():
		c.spill.state = spillWaiting
		c.spill.timer.start(spillDelay, c, (*Conn).checkSpill)
	}
}

func (c *Conn) checkSpill() {
	if c.spill.state == spillWaiting {
		c.spill.state = spillOn
	}
	c.spillIfNeeded()
}
