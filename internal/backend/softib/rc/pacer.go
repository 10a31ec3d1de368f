package rc

import "time"

// This file spreads a window's packets over the round trip.
//
// A whole window in one burst would overrun the receive buffer on a distant path, and
// the queue on a congested one. That is most likely just after a loss, when the packets
// that followed the lost one are still in the queue but no longer count as in flight.
// A short path with no queue is not paced, because timers would only slow it.

const (
	// A paced burst has the bytes of about paceInterval, so that timers stay few. A late
	// timer may make up for one more interval.
	paceInterval = time.Millisecond
	// minBurstPackets is the shortest paced burst, unless there is less to send.
	minBurstPackets = 2
	// The rate is one window in each round trip, times a gain that leaves room for the
	// window to grow.
	slowStartGain = 1.5
	steadyGain    = 1.2
)

// A pacer is a token bucket.
type pacer struct {
	tokens   float64 // the bytes that may be sent now, or a debt if it is negative
	rate     float64 // in bytes per nanosecond
	filledAt time.Duration
}

func (q *QP) isPaced() bool {
	path := q.params.Path
	if q.takesTurns() {
		return false
	}
	return path.IsDistant() || (path.cwnd.congestedAt > 0 && path.rtt.recent() > 2*paceInterval)
}

// takesTurns reports whether the peer times each burst itself, by withholding ACKs. Such a
// peer is busy, which lengthens every round trip, so it counts as near unless it is far.
func (q *QP) takesTurns() bool {
	return q.params.Peer.scheduled && q.params.Path.rtt.min < MaxAckWithhold/2
}

// fillPacer adds the tokens that are due, for sending to a receive buffer of the given
// size. It returns how many packets are worth waiting for.
func (p *Path) fillPacer(now time.Duration, buffer, mtu int) (burst int) {
	gain := steadyGain
	if p.cwnd.inSlowStart() {
		gain = slowStartGain
	}
	b := &p.pacer
	rtt := float64(p.rtt.recent())
	// The rate goes beyond what the receiver is expected to take only in small steps.
	bufferRate := max(float64(buffer)/float64(drainInterval), steadyGain*float64(p.cwnd.peak)/rtt)
	bufferRate = min(bufferRate, float64(buffer)/float64(minDrainInterval))
	b.rate = min(gain*float64(p.congestionLimit(mtu))/rtt, bufferRate)

	burstBytes := max(int(b.rate*float64(paceInterval)), minBurstPackets*mtu)
	depth := 2 * burstBytes
	if p.cwnd.epoch == 0 {
		// Until something is lost, a message that fits the first window is not delayed.
		depth = max(depth, initialWindow(mtu))
	}
	depth = min(depth, buffer)
	b.tokens = min(b.tokens+b.rate*float64(now-b.filledAt), float64(depth))
	b.filledAt = now
	return min(burstBytes, depth) / mtu
}

// wait returns how long it takes until n bytes may be sent.
func (b *pacer) wait(n int) time.Duration {
	if b.tokens >= float64(n) {
		return 0
	}
	return time.Duration((float64(n)-b.tokens)/b.rate) + 1
}

// restart leaves only enough tokens for the shortest burst.
func (b *pacer) restart(now time.Duration, mtu int) {
	*b = pacer{tokens: float64(minBurstPackets * mtu), filledAt: now}
}
