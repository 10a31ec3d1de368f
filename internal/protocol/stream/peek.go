package stream

import (
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
)

// MaxPeek is the most bytes that a PeekFunc is shown.
const MaxPeek = 64 << 10

// A PeekFunc is shown a copy of the next bytes that Read would return, which it may
// overwrite. If Read would return an error right after them, that is end. The result
// says how many of the bytes count as read.
type PeekFunc func(data []byte, end error) (consumed int)

// Peek calls f once, with no lock held and while no Read can run. It first waits, as
// Read does, until atLeast bytes are unread or no more will come. With an atLeast of
// zero it does not wait for the peer, but f still sees all that the back end has received.
func (c *Conn) Peek(atLeast int, f PeekFunc) error {
	c.driver.Lock()
	defer c.driver.Unlock()
	in := &c.in
	if err := c.driver.Enter(&in.turn); err != nil {
		return err
	}
	defer c.finishReading()
	c.driver.CatchUp()
	for in.turn.Err() == nil && in.window.unread < atLeast && c.endOfInput() == nil {
		c.driver.Wait()
	}
	if err := in.turn.Err(); err != nil {
		return err
	}

	shown := bufpool.Get(min(in.window.unread, MaxPeek))
	defer shown.Release()
	in.window.copyUnread(shown.Bytes)
	var end error
	if len(shown.Bytes) == in.window.unread {
		end = c.endOfInput()
	}
	consumed := f.CallUnlocked(&c.driver, shown.Bytes, end)
	for consumed > 0 && !c.closing.closed() {
		n := min(consumed, len(in.window.peek()))
		in.window.consume(n)
		consumed -= n
	}
	return nil
}

// CallUnlocked calls f while held is unlocked, and locks that again even if f panics.
func (f PeekFunc) CallUnlocked(held sync.Locker, data []byte, end error) (consumed int) {
	held.Unlock()
	defer held.Lock()
	return f(data, end)
}

// CatchUp handles the events that the back end has received, without waiting for more.
func (c *Conn) CatchUp() {
	c.driver.Lock()
	defer c.driver.Unlock()
	c.driver.CatchUp()
}
