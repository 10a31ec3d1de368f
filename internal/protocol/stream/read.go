package stream

import (
	"io"
	"net"
)

// Read is as for net.Conn.
func (c *Conn) Read(p []byte) (n int, err error) {
	c.driver.Lock()
	err = c.driver.Enter(&c.in.turn)
	if err == nil {
		n, err = c.readMayUnlock(p)
		c.finishReading()
	}
	c.driver.Unlock()
	return n, err
}

// readMayUnlock waits for data, and then copies as much as has arrived into p.
func (c *Conn) readMayUnlock(p []byte) (n int, err error) {
	in := &c.in
	if len(p) == 0 {
		if c.closing.closed() {
			return 0, in.turn.Err()
		}
		return 0, nil
	}
	in.readerBlocked = true
	n, err = c.awaitData(p)
	in.readerBlocked = false
	if err != nil {
		return 0, err
	}
	for n < len(p) && in.window.unread > 0 && !c.closing.closed() {
		data := in.window.peek()
		data = data[:min(len(data), len(p)-n)]
		if len(data) <= maxLockedCopy {
			copy(p[n:], data)
		} else {
			c.unlockKeepingWindow()
			copy(p[n:], data)
			c.relockAfterWindowUse()
		}
		in.window.consume(len(data))
		n += len(data)
	}
	return n, nil
}

// CopyTo writes the stream to w, straight from the memory where it arrives,
// until the peer ends it. An error from w is returned as writeErr.
func (c *Conn) CopyTo(w io.Writer) (total int64, readErr, writeErr error) {
	c.driver.Lock()
	defer c.driver.Unlock()
	if err := c.driver.Enter(&c.in.turn); err != nil {
		return 0, err, nil
	}
	defer c.finishReading()
	for {
		if _, err := c.awaitData(nil); err != nil {
			return total, unlessEOF(err), nil
		}
		data := c.in.window.peek()
		n, err := c.writeFromWindowMayUnlock(w, data)
		if n < 0 || n > len(data) {
			n = 0
		}
		if err == nil && n < len(data) {
			err = io.ErrShortWrite
		}
		c.in.window.consume(n)
		total += int64(n)
		if err != nil {
			return total, nil, err
		}
		if c.err != nil {
			c.releaseMemory()
		}
		c.flushControlMayUnlock()
	}
}

func (c *Conn) writeFromWindowMayUnlock(w io.Writer, data []byte) (int, error) {
	c.unlockKeepingWindow()
	defer c.relockAfterWindowUse() // deferred because w may panic
	return w.Write(data)
}

// unlockKeepingWindow drops the lock, and keeps the window's memory from being
// spilled or freed until relockAfterWindowUse.
func (c *Conn) unlockKeepingWindow() {
	c.in.windowInUse = true
	c.driver.Unlock()
}

func (c *Conn) relockAfterWindowUse() {
	c.driver.Lock()
	c.in.windowInUse = false
}

// finishReading ends a turn at reading, and announces to the peer the room that
// reading has made. It may drop the lock.
func (c *Conn) finishReading() {
	c.spill.state = spillOff
	c.leaveTurn(&c.in.turn)
	// If the window is still full, or the peer has stopped writing, no completion
	// will come to start these timers.
	c.spillIfNeeded()
	c.scheduleIdleCheck()
	c.flushControlMayUnlock()
}

// awaitData waits until there is something to read. It returns the number of bytes
// that direct placement has already read into p. It may drop the lock.
func (c *Conn) awaitData(p []byte) (int, error) {
	for {
		switch err := c.in.turn.Err(); {
		case err != nil:
			return 0, err
		case c.in.window.unread > 0:
			return 0, nil
		case c.endOfInput() != nil:
			return 0, c.endOfInput()
		}
		n := c.waitInto(p)
		if n > 0 {
			return n, nil
		}
	}
}

// endOfInput returns the error that Read gives once it has no data, or nil if it waits.
func (c *Conn) endOfInput() error {
	switch {
	case c.closing.peerDoneWriting():
		return io.EOF
	case c.err == nil && c.in.shutdown:
		return io.EOF
	}
	return c.err
}

// CloseRead makes Read return io.EOF where it would wait. The peer is not told.
func (c *Conn) CloseRead() error {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.closing.closed() {
		return net.ErrClosed
	}
	c.in.shutdown = true
	c.driver.Wake()
	return nil
}
