package stream

import (
	"slices"
	"time"
)

// This file makes a stream small once it has been idle for a while. It gives back what the stream
// can get again without asking its peer: scratch space, timers, and in software the pages of the
// base window. The peer may write to those at any time, so only pages of zeros go, and data is
// zeroed once it has been read.

// A trimCheck is the part of a Conn that waits for that idleness.
type trimCheck struct {
	timer checkTimer
	// moved counts the bytes that had been received and sent when the timer started.
	moved int64
	// trimmed means that the stream has been trimmed before.
	trimmed bool
}

// scheduleTrim starts the timer, unless it is running.
func (c *Conn) scheduleTrim() {
	if !c.trim.timer.pending {
		c.startTrimTimer()
	}
}

func (c *Conn) startTrimTimer() {
	if c.err == nil {
		c.trim.moved = c.bytesMoved()
		c.trim.timer.start(c.trim.delay(), c, (*Conn).checkTrim)
	}
}

func (t *trimCheck) delay() time.Duration {
	if t.trimmed {
		return laterTrimDelay
	}
	return firstTrimDelay
}

func (c *Conn) bytesMoved() int64 { return c.stats.BytesReceived + c.out.written() }

func (c *Conn) checkTrim() {
	if c.bytesMoved() != c.trim.moved || c.out.posting() {
		c.startTrimTimer()
		return
	}
	c.trim.trimmed = true
	c.in.window.trim()
	c.out.queue.batch = nil
	c.out.queue.segments = nil
	for _, t := range c.timers() {
		t.free()
	}
}

// trim gives back the memory that holds no unread data, if the back end can do without it.
func (w *window) trim() {
	w.chunks = slices.Clone(w.chunks)
	if w.trimBase == nil {
		return
	}
	if len(w.chunks) > 0 {
		w.zeroIfTrimmed(&w.chunks[0])
	}
	w.trimBase()
}

// zeroIfTrimmed zeroes what has been read of c, if its pages can be trimmed.
func (w *window) zeroIfTrimmed(c *chunk) {
	if w.trimBase != nil && c.ring == &w.base {
		clear(c.buf[:c.read])
	}
}
