package multipath

import "time"

// A meter estimates a subflow's round trip and rate from the acks that come on it.
type meter struct {
	// rtt is zero until it has been measured. It falls to a lower sample at once,
	// and rises slowly.
	rtt time.Duration
	// networkRTT is the shortest round trip that the transport had seen when rtt was
	// first measured, or zero if it does not know.
	networkRTT time.Duration
	// One frame at a time is timed.
	timedEnd int64 // the position after that frame, or zero if there is none
	timedAt  time.Time
	// timedUndelayed means that the frame is a probe with no data ahead of it, so
	// that neither a queue nor a delayed ack adds to its time.
	timedUndelayed bool
	// queueing means that the last frame to be timed took clearly longer than rtt.
	queueing bool

	// These are the longest and a typical time that the subflow was silent while it
	// owed an ack.
	peakSilence  peak
	usualSilence time.Duration
	// peakLag is the longest that its answer to a cross-check came after another subflow's.
	peakLag peak

	// The rate is busyBytes delivered in busyTime.
	busyBytes float64
	busyTime  time.Duration
	busySince time.Time // the start of the time that busyTime does not include yet
	lastData  time.Time // when the subflow was last given data
}

// recordSend records a frame that asks for an ack. The frame has n bytes of data,
// ends at the position end, and is sent behind inFlight other bytes.
func (m *meter) recordSend(inFlight, end, n int64, undelayed bool, now time.Time) {
	if m.timedEnd == 0 {
		m.timedEnd = end
		m.timedAt = now
		m.timedUndelayed = undelayed
	}
	if inFlight < minBusy {
		m.busySince = now
	}
	if n > 0 {
		m.lastData = now
	}
}

// updateRTT takes a sample if acked covers the timed frame. When the sample raises
// the estimate, it counts as at most ceiling.
func (m *meter) updateRTT(acked int64, ceiling time.Duration, now time.Time) {
	if m.timedEnd == 0 || acked < m.timedEnd {
		return
	}
	m.timedEnd = 0
	sample := max(now.Sub(m.timedAt), 1)
	if m.rtt == 0 || sample < m.rtt {
		m.rtt = sample
	} else if m.timedUndelayed {
		m.rtt += max(min(sample, ceiling)-m.rtt, 0) / 4
	}
	m.queueing = sample > m.rtt+m.rtt/4
}

// recordDelivery records that n of the bytes in flight have been acknowledged.
func (m *meter) recordDelivery(n, inFlight int64, now time.Time) {
	if inFlight >= minBusy {
		m.busyBytes += float64(n)
		m.busyTime += max(now.Sub(m.busySince), 0)
		if m.busyTime > max(rateWindow, rateRoundTrips*m.rtt) {
			m.busyBytes /= 2
			m.busyTime /= 2
		}
	}
	m.busySince = now
}

// expireRate forgets the rate of a subflow that has long been given no data. Measuring
// it again holds up the reader, so the slower the subflow, the less often that is done.
func (m *meter) expireRate(now time.Time) {
	expiry := max(rateExpiry, 2*rateRoundTrips*m.rtt, min(slowFactor*m.sendTime(2*minRun), maxWait))
	if now.Sub(m.lastData) > expiry {
		m.busyBytes = 0
		m.busyTime = 0
	}
}

// tooSlowBeside reports whether the subflow would hold up the reader for long, and add
// next to nothing to the rate of fastest. A distant subflow whose windows are still
// growing also has a low rate, but it delivers a run in each round trip.
func (m *meter) tooSlowBeside(fastest *meter) bool {
	return m.rate()*slowFactor < fastest.rate() && m.sendTime(minRun) > 2*m.rtt+minAckTimeout
}

// rate returns bytes per second, or zero if that is not known.
func (m *meter) rate() float64 { return m.busyBytes / max(m.busyTime, time.Microsecond).Seconds() }

// frameLimit returns the most data to put in one frame, which is at least floor.
func (m *meter) frameLimit(floor int64) int64 {
	size := int64(min(m.rate()*frameTime.Seconds(), m.busyBytes, maxFrame))
	return max(floor, size&^(minRun-1))
}

// inFlightLimit returns how many bytes keep the subflow busy without filling the
// network's queues. A rate measured over few bytes may be that of a burst, so the
// limit is at most startGain times the bytes measured.
func (m *meter) inFlightLimit(now time.Time) int64 {
	// Silence adds little, because a long one may come from a loss, which more data in
	// flight would only repeat.
	work := 2*m.rtt + queueTime + min(m.longestSilence(now), queueTime)
	if !m.queueing {
		// The rate is only what this limit has allowed so far.
		work = max(work, 2*startGain*m.rtt)
	}
	return max(2*minRun, int64(min(m.rate()*work.Seconds(), startGain*m.busyBytes)))
}

// sendTime estimates how long n bytes occupy the path. It is zero if the rate is not known.
func (m *meter) sendTime(n int64) time.Duration {
	if m.busyBytes == 0 {
		return 0
	}
	return time.Duration(min(float64(n)/m.rate(), time.Hour.Seconds()) * float64(time.Second))
}

// deliveryTime estimates the time until n bytes have been acknowledged.
func (m *meter) deliveryTime(n int64) time.Duration { return m.rtt + m.sendTime(n) }

// longestSilence returns the longest recent wait for an ack.
func (m *meter) longestSilence(now time.Time) time.Duration {
	return m.peakSilence.value(silenceHalfLife, now)
}

func (m *meter) recordSilence(d time.Duration, now time.Time) {
	d = min(d, maxWait)
	m.peakSilence.record(d, silenceHalfLife, now)
	// Long waits weigh more, because the answers to cross-checks add short ones.
	if d > m.usualSilence {
		m.usualSilence += (d - m.usualSilence) / 8
	} else {
		m.usualSilence -= (m.usualSilence - d) / 32
	}
}

// promptRTT returns the round trip to a peer that answers at once. rtt can be longer by
// some milliseconds, because its first sample may have waited for the peer to poll.
func (m *meter) promptRTT() time.Duration {
	if m.networkRTT == 0 {
		return m.rtt
	}
	return min(m.rtt, max(m.networkRTT, m.rtt-maxAckDelay))
}

// unloadedSilence returns the longest wait for an ack when nothing queues.
func (m *meter) unloadedSilence() time.Duration { return maxAckDelay + 2*m.promptRTT() }

// loadMargin returns what is added to the times of a cross-check when waits are usually
// longer than that. A busy peer is then not probed for every frame.
func (m *meter) loadMargin() time.Duration {
	return loadFactor * max(m.usualSilence-m.unloadedSilence(), 0)
}

// expectedSilence returns how long a wait for an ack can be without being unusual.
func (m *meter) expectedSilence() time.Duration { return m.unloadedSilence() + m.loadMargin() }

// allowedLag returns how long after another subflow this one may answer a cross-check.
func (m *meter) allowedLag(now time.Time) time.Duration {
	smallDelivery := m.promptRTT() + m.sendTime(minBusy)
	return max(minAnswerLag, 2*smallDelivery, 2*m.peakLag.value(lagHalfLife, now), m.loadMargin())
}

// recordLag records that a cross-check was answered d later than on another subflow.
// A very long lag was an outage, and says nothing of the path while it works.
func (m *meter) recordLag(d time.Duration, now time.Time) {
	if d < falseAlarmFactor*minAckTimeout {
		m.peakLag.record(min(d, minAckTimeout), lagHalfLife, now)
	}
}

// A peak is the longest of some recent times. It halves after each half-life, or after
// a few times its own length if that is longer.
type peak struct {
	longest time.Duration
	at      time.Time
}

func (p *peak) value(halfLife time.Duration, now time.Time) time.Duration {
	d := p.longest
	for age := now.Sub(p.at); d > 0; d /= 2 {
		age -= max(halfLife, silenceHalfLives*d)
		if age < 0 {
			break
		}
	}
	return d
}

// record adds the time d. One that is nearly the longest keeps that from being halved,
// so that a steady pace never looks like a fault.
func (p *peak) record(d, halfLife time.Duration, now time.Time) {
	if longest := p.value(halfLife, now); d > longest/2 {
		*p = peak{longest: max(d, longest), at: now}
	}
}
