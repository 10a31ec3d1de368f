package stream

import "github.com/rdmaconn/rdmaconn/internal/verbs/progress"

// A sender is the sending half of a Conn. Its queue carries this end's data, and
// also the credits and announcements of the receiving half.
type sender struct {
	turn   progress.Turn // lets one write run at a time, and holds the write deadline
	queue  sendQueue
	bounce bounceBuffer
	held   heldData
	// pieceLen and joinedLen are the constants of those names, scaled to the largest window.
	pieceLen, joinedLen int
	// direct means that the back end takes data straight from the caller's
	// memory, so there is no bounce buffer.
	direct bool
	// maxLockedWrite is the longest write that is posted without dropping the lock.
	maxLockedWrite int
	// nonblocking makes the write in progress return, and not wait for room.
	nonblocking bool

	post postState
	// postFailed means that the queue pair refused a batch. Polling is about to
	// report the reason.
	postFailed bool

	controls controlSet // control messages that wait to be sent
	proofs   proofState

	// The peer's flow control.
	targets      []remoteBuffer // the unfilled buffers that it has announced, oldest first
	nextSlot     int            // where in this end's table its next announcement appears
	messages     uint16         // data messages sent, modulo 65536
	creditLimit  uint16         // the value of messages at which sending must stop
	spareCredits uint16         // credits that are left unused; creditLimit excludes them
	// scarceCredits is the number of credits from which small writes are joined.
	scarceCredits uint16

	// parts has room for the pieces of the write in progress. It is here to save an
	// allocation.
	parts [][]byte
}

// roomForParts returns an empty slice with room for n pieces of the write in progress. The
// caller clears them afterwards.
func (s *sender) roomForParts(n int) [][]byte {
	if len(s.parts) < n {
		s.parts = make([][]byte, n)
	}
	return s.parts[:0:n]
}

// A postState says whether a goroutine is posting the batch without the lock. No
// other goroutine may add to the batch meanwhile.
//
//	postIdle -> postBusy -> (postAwaited) -> postIdle
type postState uint8

const (
	postIdle    postState = iota
	postBusy              // a goroutine is in postMayUnlock
	postAwaited           // as postBusy, and another goroutine waits in awaitPost
)

func (s *sender) posting() bool   { return s.post != postIdle }
func (s *sender) credits() uint16 { return s.creditLimit - s.messages }

// written returns how many bytes writes have accepted.
func (s *sender) written() int64 { return s.queue.posted.bytes + int64(s.held.len()) }

// postMayUnlock posts the batch. If there are parts in toCopy, it first copies them
// into the memory of the first request, which is in the bounce buffer. It drops
// the lock for both steps, so that a long write does not hold up the reader.
func (c *Conn) postMayUnlock(toCopy [][]byte) {
	out := &c.out
	batch := out.queue.seal()
	out.post = postBusy
	c.driver.Unlock()
	if len(toCopy) > 0 {
		dst := batch[0].Segments[0].Buf
		for _, part := range toCopy {
			n := copy(dst, part)
			dst = dst[n:]
		}
	}
	err := c.qp.PostSend(batch)
	c.driver.Lock()
	awaited := out.post == postAwaited
	out.post = postIdle
	out.queue.reset()
	if err != nil {
		out.postFailed = true
	}
	if c.err != nil {
		c.releaseMemory()
	}
	if awaited {
		c.driver.Notify()
	}
}

// awaitPost waits for the post that another goroutine has in progress. It drops
// the lock.
func (c *Conn) awaitPost() {
	c.out.post = postAwaited
	c.driver.Sleep()
}

// handleSendDone records that all requests up to pos have completed.
func (c *Conn) handleSendDone(pos queuePos) {
	c.out.queue.done = pos
	c.completeProofs()
	c.out.bounce.freeRetired(&c.out.queue)
}
