//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package adapters

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// A Call is one of the C functions that pass through the layer. What a test asks of
// it lasts until the test ends.
type Call struct {
	tb    testing.TB
	index int32
}

// CallOf returns the function with the given name, such as ibv_reg_mr, ibv_post_send
// or rdma_connect. layer/calls.h lists them.
func CallOf(tb testing.TB, name string) Call {
	tb.Helper()
	index := Function[func(string) int32](tb, "control_find_call")(name)
	require.GreaterOrEqual(tb, index, int32(0), "%s does not pass through the layer", name)
	return Call{tb, index}
}

// Count returns how many calls have begun since [Use].
func (c Call) Count() int { return int(Function[func(int32) int32](c.tb, "control_made")(c.index)) }

// Delay makes each call sleep for at least d before it does its work.
func (c Call) Delay(d time.Duration) {
	delay := Function[func(call, ms int32)](c.tb, "control_delay")
	delay(c.index, int32(d.Milliseconds()))
	c.tb.Cleanup(func() { delay(c.index, 0) })
}

// Block makes calls wait before they do their work, until release is called or for
// 20 s. A call that bypasses Go's scheduler keeps its processor while it waits.
func (c Call) Block() (release func()) {
	block := Function[func(call int32, blocked bool)](c.tb, "control_block")
	block(c.index, true)
	release = func() { block(c.index, false) }
	c.tb.Cleanup(release)
	return release
}

// AwaitWaiting returns when at least n calls are blocked or delayed.
func (c Call) AwaitWaiting(n int) {
	c.tb.Helper()
	waiting := Function[func(int32) int32](c.tb, "control_waiting")
	require.Eventually(c.tb, func() bool { return int(waiting(c.index)) >= n }, lab.Patience, 5*time.Millisecond)
}

// Fail makes the next calls, so many times, fail with errno in the function's own
// way. ibv_poll_cq returns its negative.
func (c Call) Fail(errno syscall.Errno, times int) {
	fail := Function[func(call, errno, times int32)](c.tb, "control_fail")
	fail(c.index, int32(errno), int32(times))
	c.tb.Cleanup(func() { fail(c.index, 0, 0) })
}
