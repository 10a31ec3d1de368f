package stream

import (
	"io"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// copyBuffers is the number of buffers that copyThroughRegion uses in turn, so
	// that it can fill one while the device sends from the others.
	copyBuffers   = 4
	copyBufferLen = 128 << 10
	// minRegisteredWrite is the shortest read that is worth one of those buffers.
	minRegisteredWrite = 16 << 10
	// A wait for one of them is long from longCopyWait. If it is long more than once,
	// and for more than one in longCopyWaitShare, the buffers cannot fill the link.
	longCopyWait      = time.Millisecond
	longCopyWaitShare = 16
)

// CopyFrom sends what r gives until io.EOF. An error from r is returned as
// readErr. Once a copy has been long enough to repay the cost of registering
// memory, r reads straight into memory that the device sends from.
func (c *Conn) CopyFrom(r io.Reader) (total int64, readErr, writeErr error) {
	scratch := bufpool.Get(scratchLen)
	defer scratch.Release()
	mayRegister := !c.out.direct
	var request *regionRequest
	defer func() { c.abandon(request) }()
	for {
		if mayRegister && total >= guaranteedBuffer {
			mayRegister = false
			request = c.requestCopyRegion()
		}
		if request != nil {
			if region := request.region.Swap(nil); region != nil {
				n, readErr, writeErr := c.copyThroughRegion(region, r)
				total += n
				if readErr != nil || writeErr != nil {
					return total, unlessEOF(readErr), writeErr
				}
			}
		}
		n, err := r.Read(scratch.Bytes)
		if n > 0 {
			n, writeErr = c.Write(scratch.Bytes[:n])
			total += int64(n)
		}
		if err != nil || writeErr != nil {
			return total, unlessEOF(err), writeErr
		}
	}
}

func unlessEOF(err error) error {
	if err == io.EOF {
		return nil
	}
	return err
}

// A regionRequest is for the memory of copyThroughRegion. The copy goes on without
// that memory while it is being registered.
type regionRequest struct {
	region    atomic.Pointer[verbs.Region] // nil until it is ready, and once it is taken
	abandoned bool                         // the stream's lock guards it
}

// requestCopyRegion starts to register memory for copyThroughRegion. It takes the lock.
func (c *Conn) requestCopyRegion() *regionRequest {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.err != nil {
		return nil
	}
	defer c.scheduleIdleCheck()
	r := new(regionRequest)
	c.account.alloc(copyBuffers*copyBufferLen, 0, func(region *verbs.Region) {
		if r.abandoned && region != nil {
			c.account.free(region)
			return
		}
		r.region.Store(region)
	})
	return r
}

// abandon frees the memory of r unless it has been taken. r may be nil. It takes the lock.
func (c *Conn) abandon(r *regionRequest) {
	if r == nil {
		return
	}
	c.driver.Lock()
	defer c.driver.Unlock()
	r.abandoned = true
	if region := r.region.Swap(nil); region != nil {
		c.account.free(region)
	}
}

// copyThroughRegion copies from r through region, and then frees region. It is
// called without the lock, and other writes may come between its reads. It returns
// no error, not even io.EOF, if it gives up because the peer is too far away.
func (c *Conn) copyThroughRegion(region *verbs.Region, r io.Reader) (total int64, readErr, writeErr error) {
	defer func() {
		c.driver.Lock()
		defer c.driver.Unlock()
		c.out.bounce.retire(region, c.out.queue.signaled, &c.out.queue)
	}()
	// Buffer i is in use until the send queue has reached busyUntil[i].
	var busyUntil [copyBuffers]queuePos
	writes, longWaits := 0, 0
	for longWaits <= max(1, writes/longCopyWaitShare) {
		i := writes % copyBuffers
		buf := region.Buf[i*copyBufferLen:][:copyBufferLen]
		n, err := r.Read(buf)
		switch {
		case n >= minRegisteredWrite:
			writes++
			var waited time.Duration
			n, waited, writeErr = c.writeRegistered(region, buf[:n], &busyUntil[i], busyUntil[writes%copyBuffers])
			if waited >= longCopyWait {
				longWaits++
			}
		case n > 0:
			n, writeErr = c.Write(buf[:n])
		}
		total += int64(n)
		if err != nil || writeErr != nil {
			return total, err, writeErr
		}
	}
	return total, nil, nil
}

// writeRegistered sends p, which lies in region, and sets *busyUntil to the
// position at which p may be reused. It returns when the send queue has reached
// waitFor, and says how long that took. It takes the lock.
func (c *Conn) writeRegistered(
	region *verbs.Region, p []byte, busyUntil *queuePos, waitFor queuePos,
) (n int, waited time.Duration, err error) {
	c.driver.Lock()
	defer c.driver.Unlock()
	out := &c.out
	if err := c.driver.Enter(&out.turn); err != nil {
		return 0, 0, err
	}
	defer c.leaveTurn(&out.turn)
	n, err = c.sendMayUnlock(append(out.roomForParts(1), p), len(p), region)
	*busyUntil = out.queue.signaled
	start := time.Now()
	for err == nil && !out.queue.reached(waitFor) {
		err = c.writeError()
		if err == nil {
			c.driver.Wait()
		}
	}
	return n, time.Since(start), err
}
