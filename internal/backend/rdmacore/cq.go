//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
)

// Setting pastDeadline on a file wakes the goroutine that is parked on it, and
// setting noDeadline undoes that.
var pastDeadline, noDeadline = time.Unix(1, 0), time.Time{}

// maxUnackedEvents keeps the library's 32-bit count of events from overflowing.
const maxUnackedEvents = 1 << 30

// A completionQueue has a channel of its own, so that the goroutine that wants a
// completion is the one that Go's poller wakes. Its owner serialises its use.
type completionQueue struct {
	cq      uintptr
	channel *ffi.CompChannel
	file    *os.File
	raw     syscall.RawConn

	// armed means that an event was requested and has not been read.
	armed bool
	// unacked counts the events that have been read and not acknowledged.
	unacked uintptr
	// err is set once polling or arming has failed. Completions may have been lost, so
	// the owner must end its queue pair.
	err error

	pollCall, armCall, eventCall ffi.HotCall
	// C writes to these.
	eventOut [2]uintptr
	wcs      [16]ffi.WC
}

// newCompletionQueue is not inlined, so that its result is on the heap, where the
// addresses that C writes to cannot change.
//
//go:noinline
func (d *device) newCompletionQueue(entries int) (*completionQueue, error) {
	channel, errno := ffi.CreateCompChannel(d.ctx)
	if errno != 0 {
		return nil, d.creationError("completion channel", errno, 0)
	}
	// Queues use the device's interrupt vectors in turn.
	vector := d.cqCount.Add(1) % uint32(max(d.ctx.CompVectors, 1))
	cq, errno := ffi.CreateCQ(d.ctx, entries, channel, vector)
	if errno != 0 && vector != 0 {
		// mlx5 sets up a vector on its first use, and the host may have no interrupt left for it.
		cq, errno = ffi.CreateCQ(d.ctx, entries, channel, 0)
	}
	if errno != 0 {
		ffi.DestroyCompChannel(channel)
		return nil, d.queueError("completion queue", errno, d.quirks.queueLayout.completionQueueMemory(entries))
	}
	q := &completionQueue{cq: cq, channel: channel}
	_, err := unix.FcntlInt(uintptr(channel.FD), unix.F_SETFL, unix.O_NONBLOCK)
	q.file = os.NewFile(uintptr(channel.FD), "completion channel")
	if err == nil {
		q.raw, err = q.file.SyscallConn()
	}
	if err != nil {
		q.destroy()
		return nil, err
	}
	q.pollCall = d.hotCall(ffi.PollCQCall(d.ctx, cq, q.wcs[:]))
	q.armCall = d.hotCall(ffi.ReqNotifyCQCall(d.ctx, cq))
	q.eventCall = d.hotCall(ffi.GetCQEventCall(channel, &q.eventOut))
	return q, nil
}

// hotCall returns call, made to go through Go's scheduler unless the driver is known not to wait.
func (d *device) hotCall(call ffi.HotCall) ffi.HotCall {
	call.MayWait = !d.quirks.neverWaits
	return call
}

// poll returns completions, which are valid until the next call. If there are none, the
// caller checks q.err.
func (q *completionQueue) poll() []ffi.WC {
	n := q.pollCall.Call()
	if n < 0 { // drivers do not agree on what the number means
		q.err = &deviceError{fmt.Sprintf("ibv_poll_cq failed with code %d", n)}
		return nil
	}
	return q.wcs[:n]
}

// arm makes sure that the next completion makes the file readable. If it returns
// true, a completion may have arrived just before, so the caller must poll again.
//
// Each request for an event yields at most one. The event is read here, before
// sleeping, and not after waking, when there is work to do. If there is no event
// to read, the last request is still in force.
func (q *completionQueue) arm() bool {
	if q.armed {
		if q.eventCall.Call() != 0 {
			return false
		}
		q.unacked++
		if q.unacked == maxUnackedEvents {
			q.ackEvents()
		}
	}
	r := q.armCall.Call()
	q.armed = r == 0
	if !q.armed {
		q.err = &deviceError{callError("ibv_req_notify_cq", ffi.Errno(r)).Error()}
	}
	return true
}

func (q *completionQueue) ackEvents() {
	if q.unacked > 0 {
		ffi.AckCQEvents(q.cq, q.unacked)
		q.unacked = 0
	}
}

// destroy waits for the goroutines that are parked on the queue to leave, and frees it.
func (q *completionQueue) destroy() {
	_ = q.file.Close()
	q.channel.FD = -1 // so that the library does not close the descriptor again
	q.ackEvents()
	ffi.DestroyCQ(q.cq)
	ffi.DestroyCompChannel(q.channel)
}
