package transfer

import (
	"cmp"
	"time"

	"github.com/rdmaconn/rdmaconn/provider"
)

// A meter estimates a rail's rate and round trip from the completions of its slices.
type meter struct {
	// rate is in bytes a second. It is the path's, or a guess, until measured is set.
	rate     float64
	measured bool
	// roundTrip is the shortest that is known, or zero.
	roundTrip time.Duration
	// delivered counts the bytes that have completed.
	delivered int64
	// heardAt is when a slice last completed, or the rail became busy if that is later.
	heardAt time.Time
}

// A sample is the state of a meter when a slice was posted.
type sample struct {
	postedAt, heardAt time.Time
	delivered         int64
}

func (m *meter) init(path provider.Path, roundTrip time.Duration) {
	m.rate = cmp.Or(float64(path.Bandwidth.Value)/8, assumedRate)
	m.roundTrip = cmp.Or(path.Latency.Value, roundTrip)
}

func (m *meter) post(wasIdle bool, now time.Time) sample {
	if wasIdle {
		m.heardAt = now
	}
	return sample{postedAt: now, heardAt: m.heardAt, delivered: m.delivered}
}

// complete records that a slice of the given size has arrived. All that has arrived since it was
// posted gives a rate. A rail that had little to send shows only that it can do at least that.
func (m *meter) complete(s sample, bytes int, now time.Time) {
	m.delivered += int64(bytes)
	m.heardAt = now
	took := max(now.Sub(s.postedAt), time.Microsecond)
	m.roundTrip = min(cmp.Or(m.roundTrip, took), took)

	arrived := m.delivered - s.delivered
	rate := float64(arrived) / max(now.Sub(s.heardAt), took).Seconds()
	wasBusy := arrived >= minWindow/2
	switch {
	case (wasBusy && !m.measured) || (m.measured && rate > m.rate):
		m.rate, m.measured = rate, true
	case wasBusy:
		m.rate += (rate - m.rate) / 8
	}
}

// window returns how many bytes the rail should have in flight. Until a queue forms, that doubles in
// each round trip.
func (m *meter) window() int {
	if !m.measured {
		return minWindow
	}
	return int(min(max(m.rate*(2*m.roundTrip+queueTime).Seconds(), minWindow), maxWindow))
}
