package rc

import "time"

const (
	// minRTTMaxAge is how long the least round trip is kept before a longer one may
	// replace it, as when the route has changed.
	minRTTMaxAge = 10 * time.Second
	// A round trip shows a queue if it exceeds the least one by a sixteenth, and by
	// queueMargin, which allows for delayed ACKs and for scheduling.
	queueMargin = 2 * time.Millisecond
	// queueSamples such round trips in a row are needed, since a busy host delays some.
	queueSamples = 3
)

// An rttEstimator smooths round-trip times as RFC 6298 does, and keeps the least.
type rttEstimator struct {
	mean      time.Duration // zero until the first sample
	deviation time.Duration
	latest    time.Duration

	min    time.Duration // zero until it is known
	minAt  time.Duration // when min was measured
	queued int           // how many samples in a row have shown a queue, up to queueSamples
}

// addSample adds a round trip to the mean.
func (e *rttEstimator) addSample(rtt time.Duration) {
	rtt = max(rtt, 1)
	e.latest = rtt
	if e.mean == 0 {
		e.mean = rtt
		e.deviation = rtt / 2
		return
	}
	e.deviation += ((e.mean - rtt).Abs() - e.deviation) / 4
	e.mean += (rtt - e.mean) / 8
}

// lowerMin notes that the least round trip is no longer than rtt.
func (e *rttEstimator) lowerMin(now, rtt time.Duration) {
	if e.min == 0 || rtt <= e.min {
		e.min = max(rtt, 1)
		e.minAt = now
	}
}

// recent returns the round trip to expect now. It forgets one slow answer as soon as a
// quick one follows.
func (e *rttEstimator) recent() time.Duration {
	return max(min(e.mean, e.latest), e.min)
}

// showsQueue reports whether packets have lately waited in a queue.
func (e *rttEstimator) showsQueue() bool { return e.queued == queueSamples }

// An rttSampler holds the round trips that one queue pair is measuring.
type rttSampler struct {
	// The measurement that began at startedAt ends when everything before end is
	// acknowledged. end is 0 if none is running.
	end       uint64
	startedAt time.Duration
	pathIdle  bool // nothing else was in flight when it began

	// timerStartedAt is when the wait for the next ACK began.
	timerStartedAt time.Duration
	// The first ACK after a timeout may answer either copy of the packet, so its round
	// trip counts only if a second ACK follows. That first ACK acknowledged everything
	// before ambiguousEnd, and took ambiguousRTT. ambiguousEnd is 0 if there is none.
	ambiguousEnd uint64
	ambiguousRTT time.Duration
}

// finishSample ends the measurement that is running.
func (q *QP) finishSample(now time.Duration) {
	e := &q.params.Path.rtt
	rtt := now - q.sampler.startedAt
	q.sampler.end = 0
	e.addSample(rtt)
	// A packet that waited behind others of the path says nothing about a longer route.
	if q.sampler.pathIdle && now-e.minAt > minRTTMaxAge {
		e.min = 0
	}
	e.lowerMin(now, rtt)
	e.queued = min(e.queued+1, queueSamples)
	if rtt <= e.min+e.min/16+queueMargin {
		e.queued = 0
	}
}
