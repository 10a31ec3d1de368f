//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
)

// Setting pastDeadline on a file wakes the goroutine that is parked on it, and
// setting noDeadline undoes that.
var pastDeadline, noDeadline = time.Unix(1, 0), time.Time{}

const (
	// pinnedPerEntry is an estimate of the bytes that an adapter pins for each
	// entry of a queue.
	pinnedPerEntry = 256
	// maxUnackedEvents keeps the library's 32-bit count of events from overflowing.
	maxUnackedEvents = 1 << 30
)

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
	if errno != 0 {
		ffi.DestroyCompChannel(channel)
		return nil, d.creationError("completion queue", errno, int64(entries)*pinnedPerEntry)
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
	q.pollCall = ffi.PollCQCall(d.ctx, cq, q.wcs[:])
	q.armCall = ffi.ReqNotifyCQCall(d.ctx, cq)
	q.eventCall = ffi.GetCQEventCall(channel, &q.eventOut)
	return q, nil
}

// poll returns completions, which are valid until the next call.
func (q *completionQueue) poll() []ffi.WC { return q.wcs[:max(q.pollCall.Call(), 0)] }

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
	q.armed = q.armCall.Call() == 0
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
