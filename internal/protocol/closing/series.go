package closing

import "time"

// Under TLS no connection is idle when it is closed, because crypto/tls has just written
// an alert. http.Server.Shutdown closes its connections one after another, and would wait
// a round trip for each, or the whole grace for each stopped peer. So the closes of such a
// series share one grace. Losing the alert is no worse than losing the end behind it.

const (
	// maxAlert is the most unproven bytes that can only be an alert, which has 23 to 31
	// with today's ciphers. With a record of data before it, there are at least 45.
	maxAlert = 40
	// maxSeriesGap is the longest time between two closes of a series.
	maxSeriesGap = 10 * time.Millisecond
)

// A series is a run of cancellations that each had only an alert to deliver.
type series struct{ start, end time.Time }

// isOnlyAlert reports whether a close that begins with the status s can be part of a series.
func isOnlyAlert(s Status, o Options) bool {
	return o.InterruptedRead && o.DeadlineExpired && !o.Patient && s.Unproven > 0 && s.Unproven <= maxAlert
}

// joinSeries returns the start of the series that a close which begins now belongs to.
func (s *set) joinSeries(now time.Time) time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	// The gap is negative if the last close ran in another testing/synctest bubble.
	if gap := now.Sub(s.series.end); gap < 0 || gap > maxSeriesGap {
		s.series.start = now
	}
	return s.series.start
}

// extendSeries records that a close of the series has returned.
func (s *set) extendSeries() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.series.end = time.Now()
}
