package rc

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file decides when a busy queue pair gives up on its peer.

// commonMTU fits every Ethernet, so the loss of such a packet is not blamed on its size.
const commonMTU = 1024

// giveUpAt returns when a busy queue pair fails, unless something more arrives.
//
// That is ProgressTimeout after its own last progress. It is later, up to StallTimeout,
// while the path shows that the peer is alive: by any answer, or by a flow of data, which
// the answers may be queued behind. Data counts for a shorter time, because it does not
// show that our packets arrive.
func (q *QP) giveUpAt() time.Duration {
	t := &q.params.Timers
	path := q.params.Path
	lastAnswer := max(path.lastAnswer, q.excusedAnswer)
	heardUntil := max(lastAnswer+t.ProgressTimeout, path.lastData+t.ProgressTimeout/4)
	return max(q.waitingSince+t.ProgressTimeout, min(heardUntil, q.waitingSince+t.StallTimeout))
}

// BackdateTimeout makes the ProgressTimeout of a busy queue pair count from since,
// unless it already counts from an earlier time.
func (q *QP) BackdateTimeout(since time.Duration) {
	q.waitingSince = min(q.waitingSince, since)
	q.host.Schedule(q.Deadline())
}

// ExcuseSilence tells the queue pair that its owner has just not run for d. It could
// neither retransmit nor receive, so that time is not counted against the peer.
func (q *QP) ExcuseSilence(now, d time.Duration) {
	if q.Busy() {
		q.sampler.end = 0 // Nor is it part of a round trip.
		q.waitingSince = max(q.waitingSince, min(q.waitingSince+d, now))
		q.excusedAnswer = min(max(q.excusedAnswer, q.params.Path.lastAnswer)+d, now)
	}
}

// peerLostError returns the error of a queue pair that gives up.
func (q *QP) peerLostError(now time.Duration) error {
	waited := (now - q.waitingSince).Round(time.Millisecond)
	err := fmt.Errorf("%w: no acknowledgement for %v", verbs.ErrPeerLost, waited)
	if q.params.StallTimeout > 0 && now >= q.waitingSince+q.params.StallTimeout {
		err = fmt.Errorf("%w on this connection, although the peer was heard from", err)
	}
	if size := q.sends.At(0).maxPayload(q.params.MTU); size > max(q.largestPayload, commonMTU) {
		return fmt.Errorf("%w; no packet of %d bytes has crossed yet, so the path may be too narrow for the MTU of %d",
			err, size, q.params.MTU)
	}
	return err
}
