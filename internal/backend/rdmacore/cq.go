//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Deadlines for waking a goroutine that is parked on a file, and for undoing that.
var longAgo, never = time.Unix(1, 0), time.Time{}

// A completionQueue has a channel of its own, so that the goroutine that wants a
// completion is the one that Go's poller wakes. Its owner serialises its use.
type completionQueue struct {
	cq      uintptr
	channel *ibvCompChannel
	file    *os.File
	raw     syscall.RawConn

	// armed means that an event was asked for and has not been read.
	armed   bool
	unacked uintptr

	pollCall, armCall, eventCall hotCall
	eventOut                     [2]uintptr
	wcs                          [16]ibvWC
}

// queueMemory is a guess at what an adapter pins for each entry of a queue.
const queueMemory = 256

// newCompletionQueue is not inlined so that its result, which C writes to, is on
// the heap.
//
//go:noinline
func (d *device) newCompletionQueue(entries int) (*completionQueue, error) {
	channel, errno := c.createCompChannel.create(addressOf(d.ctx))
	if errno != 0 {
		return nil, d.shortage("completion channel", errno, 0)
	}
	q := &completionQueue{channel: at[ibvCompChannel](channel)}
	// Connections take turns with the device's interrupt vectors.
	vector := d.vector.Add(1) % uint32(max(d.ctx.compVectors, 1))
	if q.cq, errno = c.createCQ.create(addressOf(d.ctx), uintptr(entries), 0, channel, uintptr(vector)); errno != 0 {
		_ = c.destroyCompChannel.do(channel)
		return nil, d.shortage("completion queue", errno, int64(entries)*queueMemory)
	}
	_, err := unix.FcntlInt(uintptr(q.channel.fd), unix.F_SETFL, unix.O_NONBLOCK)
	q.file = os.NewFile(uintptr(q.channel.fd), "completion channel")
	if err == nil {
		q.raw, err = q.file.SyscallConn()
	}
	if err != nil {
		q.destroy()
		return nil, err
	}
	q.pollCall = hotCall{f: d.ctx.pollCQ, args: [3]uintptr{q.cq, uintptr(len(q.wcs)), addressOf(&q.wcs)}}
	q.armCall = hotCall{f: d.ctx.reqNotifyCQ, args: [3]uintptr{q.cq}}
	q.eventCall = hotCall{f: uintptr(c.getCQEvent), args: [3]uintptr{channel, addressOf(&q.eventOut[0]), addressOf(&q.eventOut[1])}}
	return q, nil
}

// poll returns completions, which last until the next call.
func (q *completionQueue) poll() []ibvWC { return q.wcs[:max(q.pollCall.call(), 0)] }

// arm makes sure that the next completion wakes the file. If it returns true, one
// may have slipped in before, so the caller polls once more.
//
// Each request yields at most one event. It is read here, on the way to sleep
// and not on waking, when there is work to do; and if there is none to read, the
// last request still stands.
func (q *completionQueue) arm() bool {
	if q.armed {
		if q.eventCall.call() != 0 {
			return false
		}
		if q.unacked++; q.unacked == 1<<30 {
			q.acknowledge()
		}
	}
	q.armed = q.armCall.call() == 0
	return true
}

func (q *completionQueue) acknowledge() {
	if q.unacked > 0 {
		c.ackCQEvents.direct(q.cq, q.unacked)
		q.unacked = 0
	}
}

// destroy frees the queue once those parked on it have left.
func (q *completionQueue) destroy() {
	_ = q.file.Close()
	q.channel.fd = -1 // the file has closed it
	q.acknowledge()
	_ = c.destroyCQ.do(q.cq)
	_ = c.destroyCompChannel.do(addressOf(q.channel))
}
