package rc

import "time"

const (
	// timerSlack allows for MaxAckDelay, and for timers that tick in milliseconds.
	timerSlack = 2 * time.Millisecond
	// initialTimeout is the least retransmission timeout until a round trip has been measured.
	initialTimeout = 20 * time.Millisecond
	// maxBackoff is the most times that the retransmission timeout is doubled.
	maxBackoff = 16
)

// retransmitTimeout returns how long to wait for an ACK.
func (q *QP) retransmitTimeout() time.Duration {
	if q.params.FixedTimeout {
		return q.params.AckTimeout
	}
	// However slow the ACKs have been, enough retries must remain to outlast an outage.
	longest := q.params.ProgressTimeout / 4
	rtt := &q.params.Path.rtt
	if rtt.mean == 0 {
		// The handshake may have been slow for other reasons than distance.
		first := max(initialTimeout, min(2*rtt.min, q.params.AckTimeout))
		return min(first<<q.backoff, longest)
	}
	base := min(rtt.mean+max(4*rtt.deviation, rtt.mean/4)+timerSlack, longest)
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
	halfway := q.giveUpAt() - q.params.ProgressTimeout/2
	return min(at, max(now, halfway)+q.params.ProgressTimeout/16)
}

func (q *QP) setRetransmitTimer(at time.Duration) {
	q.retransmitAt = at
	q.host.Schedule(q.Deadline())
}

// turnTimeout returns how long a queue pair waits for its turn on a silent path, before it
// sends one packet out of turn to learn whether the peer is alive.
func (q *QP) turnTimeout() time.Duration { return min(q.params.AckTimeout, q.params.ProgressTimeout/4) }

// handleTimeout retransmits only the oldest packet. Whether the end of a burst, an
// ACK or a NAK was lost, the answer to that packet says where to continue.
func (q *QP) handleTimeout(now time.Duration) {
	path := q.params.Path
	switch {
	case q.state == stateRNRWait:
		q.state = stateRNRRetry
	case q.next > q.acked:
		if q.state == stateSending {
			q.recovery.timeoutCause = lostInNetwork
			if path.lastAnswer <= q.sampler.timerStartedAt {
				q.recovery.timeoutCause = lostInSilence
				path.silent = true
			}
		}
		q.stats.Timeouts++
		q.mtuProbe.timeouts++
		q.state = stateTimedOut
		q.backoff = min(q.backoff+1, maxBackoff)
		q.seek(q.acked)
	case !q.params.FixedTimeout && now < path.lastAnswer+q.turnTimeout():
		// The queue pair waits behind others that are being answered.
		if q.acked == q.sentEnd {
			q.waitingSince = max(q.waitingSince, path.lastAnswer)
		}
		q.setRetransmitTimer(path.lastAnswer + q.turnTimeout())
		return
	}
	q.transmit(now, afterTimeout)
}
