package conn

import (
	"runtime"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
)

// A connection that the program drops without Close is closed by the garbage collector,
// as a socket is. Its goroutines, timers and counters therefore point only to the engine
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
	transport, counters := c.transport, c.counters()
	c.cleanup = whenDropped(c, func() {
		_ = transport.CloseWith(closing.Options{})
		process.closed(counters)
	})
}

func (e *Endpoint) closeWhenDropped() {
	engine, counters := e.engine, e.counters()
	e.cleanup = whenDropped(e, func() {
		engine.AwaitUnused()
		_ = engine.Close()
		process.closed(counters)
	})
}

func (c *PacketConn) closeWhenDropped() {
	table, unbind := c.table, c.unbind
	c.cleanup = whenDropped(c, func() { _ = table.Close(unbind) })
}
