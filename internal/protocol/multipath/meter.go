package multipath

import "time"

// A meter measures a path from the answers that come on it.
type meter struct {
	// rtt leans to the least round trip seen, and is zero at first.
	rtt time.Duration
	// One frame at a time is timed. If it is clean, nothing delays its answer.
	timedEnd int64
	timedAt  time.Time
	clean    bool

	// peak is the longest that the path was silent while it owed an answer.
	peak   time.Duration
	peakAt time.Time

	// The path delivered bytes in busy.
	bytes     float64
	busy      time.Duration
	busySince time.Time
	used      time.Time // when it was last given data
}

// sent notes a frame that ends at end and has n bytes of data, behind ahead more.
func (m *meter) sent(ahead, end, n int64, clean bool, now time.Time) {
	if m.timedEnd == 0 {
		m.timedEnd, m.timedAt, m.clean = end, now, clean
	}
	if ahead < minBusy {
		m.busySince = now
	}
	if n > 0 {
		m.used = now
	}
}

// roundTrip takes an answer up to acked. It believes in no rise beyond ceiling.
func (m *meter) roundTrip(acked int64, ceiling time.Duration, now time.Time) {
	if m.timedEnd == 0 || acked < m.timedEnd {
		return
	}
	m.timedEnd = 0
	if d := max(now.Sub(m.timedAt), 1); m.rtt == 0 || d < m.rtt {
		m.rtt = d
	} else if m.clean {
		m.rtt += max(min(d, ceiling)-m.rtt, 0) / 4
	}
}

// delivered notes that n of the bytes in flight have arrived.
func (m *meter) delivered(n, inFlight int64, now time.Time) {
	if inFlight >= minBusy {
		m.bytes += float64(n)
		m.busy += max(now.Sub(m.busySince), 0)
		if m.busy > rateMemory {
			m.bytes, m.busy = m.bytes/2, m.busy/2
		}
	}
	m.busySince = now
}

// forget discards the rate.
func (m *meter) forget() { m.bytes, m.busy = 0, 0 }

// rate is in bytes a second, or zero if it is not known.
func (m *meter) rate() float64 { return m.bytes / max(m.busy, time.Microsecond).Seconds() }

// frame returns the most data to put in one frame.
func (m *meter) frame(least int64) int64 {
	return max(least, int64(min(m.rate()*frameTime.Seconds(), m.bytes, maxFrame))&^(minRun-1))
}

// capacity is how much keeps the path busy without filling queues on the way. A
// rate from a few bytes may be that of a burst, so it is acted on by degrees.
func (m *meter) capacity(now time.Time) int64 {
	worth := m.rate() * (2*m.rtt + queueTime + m.silence(now)).Seconds()
	return max(2*minRun, int64(min(worth, 2*m.bytes)))
}

// delivery estimates the time until n bytes have been acknowledged.
func (m *meter) delivery(n int64) time.Duration {
	if m.bytes == 0 {
		return m.rtt
	}
	return m.rtt + time.Duration(float64(n)/m.rate()*float64(time.Second))
}

// silence returns the longest recent wait for an answer.
func (m *meter) silence(now time.Time) time.Duration {
	return m.peak >> min(max(now.Sub(m.peakAt), 0)/peakHalfLife, 63)
}

func (m *meter) waited(d time.Duration, now time.Time) {
	if d > m.silence(now) {
		m.peak, m.peakAt = d, now
	}
}
