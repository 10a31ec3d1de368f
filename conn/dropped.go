package conn

import (
	"runtime"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
)

// A connection that the program drops without Close is closed by the garbage collector,
// as a socket is. Its goroutines, timers and record therefore point only to the engine
// inside it, and each call that can block keeps the wrapper alive until it returns.

// whenDropped calls closeEngine in a new goroutine once wrapper is unreachable, unless
// the result has been stopped. closeEngine must not refer to wrapper.
func whenDropped[T any](wrapper *T, closeEngine func()) runtime.Cleanup {
	// A cleanup runs outside any testing/synctest bubble, where it would be fatal to use
	// the timers and channels of a connection inside one.
	if closing.InVirtualTime() {
		return runtime.Cleanup{}
	}
	return runtime.AddCleanup(wrapper, func(f func()) { go f() }, closeEngine)
}

// The methods below ignore the error of Close, because nobody is left to tell.

func (c *Conn) closeWhenDropped() {
	transport, record := c.transport, c.record
	c.cleanup = whenDropped(c, func() {
		_ = transport.CloseWith(closing.Options{})
		process.remove(record)
	})
}

func (e *Endpoint) closeWhenDropped() {
	engine, record := e.engine, e.record
	e.cleanup = whenDropped(e, func() {
		engine.AwaitUnused()
		_ = engine.Close()
		process.remove(record)
	})
}

func (c *PacketConn) closeWhenDropped() {
	table, unbind, record := c.table, c.unbind, c.record
	c.cleanup = whenDropped(c, func() {
		_ = table.Close(unbind)
		process.remove(record)
	})
}
