package stream

import "io"

// Read is as for net.Conn.
func (c *Conn) Read(p []byte) (n int, err error) {
	c.driver.Lock()
	if err = c.driver.Enter(&c.reader); err == nil {
		n, err = c.read(p)
		c.leaveReader()
	}
	c.driver.Unlock()
	return n, err
}

func (c *Conn) read(p []byte) (n int, err error) {
	if len(p) == 0 {
		if c.closed {
			return 0, c.reader.Err()
		}
		return 0, nil
	}
	c.hungry = true
	n, err = c.awaitData(p)
	if c.hungry = false; err != nil {
		return 0, err
	}
	for n < len(p) && c.window.unread > 0 && !c.closed {
		data := c.window.peek()
		data = data[:min(len(data), len(p)-n)]
		if len(data) <= lockedCopy {
			copy(p[n:], data)
		} else {
			c.lend()
			copy(p[n:], data)
			c.takeBack()
		}
		c.window.consume(len(data))
		n += len(data)
	}
	return n, nil
}

// CopyTo writes the stream to w, straight from the memory where it arrives,
// until the peer ends it. An error of w's comes back as writeErr.
func (c *Conn) CopyTo(w io.Writer) (total int64, readErr, writeErr error) {
	c.driver.Lock()
	defer c.driver.Unlock()
	if err := c.driver.Enter(&c.reader); err != nil {
		return 0, err, nil
	}
	defer c.leaveReader()
	for {
		if _, err := c.awaitData(nil); err == io.EOF {
			return total, nil, nil
		} else if err != nil {
			return total, err, nil
		}
		data := c.window.peek()
		n, err := c.writeLent(w, data)
		if n < 0 || n > len(data) {
			n = 0
		}
		if err == nil && n < len(data) {
			err = io.ErrShortWrite
		}
		c.window.consume(n)
		if total += int64(n); err != nil {
			return total, nil, err
		}
		if c.err != nil {
			c.release()
		}
		c.update()
	}
}

func (c *Conn) writeLent(w io.Writer, data []byte) (int, error) {
	c.lend()
	defer c.takeBack() // w may panic
	return w.Write(data)
}

// lend unlocks the stream, and keeps the window's memory where it is.
func (c *Conn) lend() {
	c.lent = true
	c.driver.Unlock()
}

func (c *Conn) takeBack() {
	c.driver.Lock()
	c.lent = false
}

// leaveReader ends a turn at reading, and offers the peer the room that it made.
func (c *Conn) leaveReader() {
	c.neglected, c.absorbing = false, false
	c.leave(&c.reader)
	// If the window is still full, or the peer is done, no completion will come
	// to set these alarms.
	c.watchNeglect()
	c.watchIdle()
	c.update()
}

// awaitData waits for something to read. It may read some of it into p.
func (c *Conn) awaitData(p []byte) (int, error) {
	for {
		switch err := c.reader.Err(); {
		case err != nil:
			return 0, err
		case c.window.unread > 0:
			return 0, nil
		case c.peerDone:
			return 0, io.EOF
		case c.err != nil:
			return 0, c.err
		}
		if n := c.waitInto(p); n > 0 {
			return n, nil
		}
	}
}
