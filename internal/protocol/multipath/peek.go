package multipath

import (
	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

// Peek is as for stream.Conn.
func (c *Conn) Peek(atLeast int, f stream.PeekFunc) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	in := &c.in
	if err := in.turn.Enter(&c.changed); err != nil {
		return err
	}
	defer in.turn.Leave(&c.changed)

	in.readerAbsent = true // so that data moves from the streams to the buffer
	c.catchUpMayUnlock()
	for in.turn.Err() == nil && in.received-in.read < int64(atLeast) && c.endAfter(in.received) == nil {
		c.waitMayUnlock(c.active)
	}
	if err := in.turn.Err(); err != nil {
		return err
	}

	shown := bufpool.Get(int(min(in.received-in.read, stream.MaxPeek)))
	defer shown.Release()
	for n := 0; n < len(shown.Bytes); {
		n += copy(shown.Bytes[n:], in.buffer.at(in.read+int64(n)))
	}
	var end error
	if in.read+int64(len(shown.Bytes)) == in.received {
		end = c.endAfter(in.received)
	}
	consumed := f.CallUnlocked(&c.mu, shown.Bytes, end)
	if consumed > 0 && !c.closing.closed() {
		in.skip(consumed)
		c.updateWindow()
		c.flushMayUnlock()
	}
	return nil
}

// catchUpMayUnlock handles the frames that the back end has received on any subflow.
func (c *Conn) catchUpMayUnlock() {
	for sf := range c.subflows {
		c.mu.Unlock() // the stream calls its observer, which takes c.mu
		sf.stream.CatchUp()
		c.mu.Lock()
		c.serveMayUnlock(sf)
	}
}
