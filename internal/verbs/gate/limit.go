package gate

import (
	"cmp"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// maxLimit keeps one process from overflowing a listener's default backlog.
	maxLimit = verbs.DefaultBacklog
	// startupGrowth is what a prompt answer adds to the window, until one has been late.
	startupGrowth = 8
	// jitter is the delay that says nothing about congestion.
	jitter = 10 * time.Millisecond
)

// A limit is how many handshakes one queue may have in progress. It is the lower of two
// figures, which protect the listener and the link.
type limit struct {
	// capacity is how many handshakes the listener answers in a quarter of the failure
	// timeout. It is zero until the first answer.
	capacity int
	// window grows with each prompt answer and shrinks with each late one. Without it a
	// congested link would be sent all that the listener could take, and drop most.
	window  int
	sawLate bool
	fastest time.Duration // the quickest handshake that connected
}

// A sample describes one handshake that was answered.
type sample struct {
	took time.Duration
	// answers counts those that the queue got meanwhile, with this one. Unlike took, their
	// rate changes little if this handshake alone was lost or held up.
	answers             int
	timeout             time.Duration
	refused, othersWait bool
}

func (l *limit) turns() int { return min(l.capacity, l.window) }

// restart sets the limit to n, until the next answer.
func (l *limit) restart(n int) {
	l.capacity = min(n, maxLimit)
	l.window = max(l.window, l.capacity)
}

func (l *limit) update(s sample) {
	fastest := min(cmp.Or(l.fastest, s.took), s.took)
	if !s.refused { // a refusal may be much quicker than any connection
		l.fastest = fastest
	}

	// A very distant listener is allowed longer, or its capacity could never grow.
	target := min(max(s.timeout/4, 2*fastest), s.timeout/2)
	rate := float64(s.answers) / s.took.Seconds()
	l.capacity = int(min(rate*target.Seconds(), maxLimit))

	switch {
	case s.took > fastest+fastest/4+jitter:
		l.sawLate = true
		l.window = max(l.window-1, initialTurns)
	case !s.othersWait: // the window is not what limits the dials
	case l.sawLate:
		l.window = min(l.window+1, maxLimit)
	default:
		l.window = min(l.window+startupGrowth, maxLimit)
	}
}
