package rc

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// timerSlack allows for MaxAckDelay, and for timers that tick in milliseconds.
	timerSlack = 2 * time.Millisecond
	// initialTimeout is the retransmission timeout until a round trip has been measured.
	initialTimeout = 20 * time.Millisecond
	// maxBackoff is the most times that the retransmission timeout is doubled.
	maxBackoff = 16
	// commonMTU fits every Ethernet, so the loss of such a packet is not blamed on its size.
	commonMTU = 1024
)

// An rttEstimator smooths round-trip times as RFC 6298 does.
type rttEstimator struct {
	least     time.Duration
	mean      time.Duration // zero until the first sample
	deviation time.Duration
}

func (e *rttEstimator) addSample(rtt time.Duration) {
	rtt = max(rtt, 1)
	if e.least == 0 || rtt < e.least {
		e.least = rtt
	}
	if e.mean == 0 {
		e.mean = rtt
		e.deviation = rtt / 2
		return
	}
	e.deviation += ((e.mean - rtt).Abs() - e.deviation) / 4
	e.mean += (rtt - e.mean) / 8
}

// An rttSampler holds the round trips that are being measured.
type rttSampler struct {
	// The measurement that began at startedAt ends when everything before end is
	// acknowledged. end is 0 if none is running.
	end       uint64
	startedAt time.Duration

	// The first ACK after a timeout may answer either copy of the packet, so its round
	// trip counts only if a second ACK follows. That first ACK acknowledged everything
	// before ambiguousEnd, and took ambiguousRTT. ambiguousEnd is 0 if there is none.
	ambiguousEnd uint64
	ambiguousRTT time.Duration
}

// retransmitTimeout returns how long to wait for an ACK.
func (q *QP) retransmitTimeout() time.Duration {
	if q.params.FixedTimeout {
		return q.params.AckTimeout
	}
	// However slow the ACKs have been, enough retries must remain to outlast an outage.
	longest := q.params.ProgressTimeout / 4
	if q.rtt.mean == 0 {
		return min(initialTimeout<<q.backoff, longest)
	}
	base := min(q.rtt.mean+max(4*q.rtt.deviation, q.rtt.mean/4)+timerSlack, longest)
	return min(base<<q.backoff, max(q.params.AckTimeout, base))
}

// retransmitDeadline returns when to retransmit a packet that is sent now.
func (q *QP) retransmitDeadline(now time.Duration) time.Duration {
	at := now + q.retransmitTimeout()
	if q.params.FixedTimeout {
		return at
	}
	if q.share.signaledMore {
		at += MaxAckWithhold
	}
	// In the second half of ProgressTimeout, retry often however slow the ACKs have
	// been. Each retry costs one packet, and a few more losses would be fatal.
	halfway := q.waitingSince + q.params.ProgressTimeout/2
	return min(at, max(now, halfway)+q.params.ProgressTimeout/16)
}

func (q *QP) setRetransmitTimer(at time.Duration) {
	q.retransmitAt = at
	q.host.Schedule(q.Deadline())
}

// handleTimeout retransmits only the oldest packet. Whether the end of a burst, an
// ACK or a NAK was lost, the answer to that packet says where to continue.
func (q *QP) handleTimeout(now time.Duration) {
	switch {
	case q.state == stateRNRWait:
		q.state = stateRNRRetry
	case q.next > q.acked:
		q.stats.Timeouts++
		q.mtuProbe.timeouts++
		q.state = stateTimedOut
		q.backoff = min(q.backoff+1, maxBackoff)
		q.seek(q.acked)
	}
	q.transmit(now, afterTimeout)
}

// peerLostError returns the error of a queue pair whose ProgressTimeout has passed.
func (q *QP) peerLostError(now time.Duration) error {
	waited := (now - q.waitingSince).Round(time.Millisecond)
	err := fmt.Errorf("%w: no acknowledgement for %v", verbs.ErrPeerLost, waited)
	if size := q.sends.At(0).maxPayload(q.params.MTU); size > max(q.largestPayload, commonMTU) {
		return fmt.Errorf("%w; no packet of %d bytes has crossed yet, so the path may be too narrow for the MTU of %d",
			err, size, q.params.MTU)
	}
	return err
}
