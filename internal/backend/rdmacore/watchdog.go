package rdmacore

import (
	"time"

	"github.com/rdmaconn/rdmaconn/qos"
)

// A request shows no progress until it completes, so the watchdog allows a large
// one the time that it would take at slowestRate, beyond its first promptBytes.
const (
	promptBytes = 1 << 20
	slowestRate = 4 << 20 // bytes a second
)

// A watchdog decides when to probe a peer and when to give it up. It looks at a
// connection a few times in each failure timeout, which spares the data path a
// clock and a timer.
type watchdog struct {
	keepalive, patience, period time.Duration

	quiet time.Duration // how long the peer has gone unheard, at least
	since time.Time     // when an answer became due, or zero
}

func newWatchdog(timers qos.Timers, failureTimeout time.Duration) watchdog {
	w := watchdog{keepalive: timers.Keepalive, patience: timers.Patience(failureTimeout), period: failureTimeout / 8}
	// Timers fire late, never early.
	w.patience -= w.patience / 16
	if w.keepalive > 0 {
		w.period = min(w.period, w.keepalive/2)
	}
	w.period = max(w.period, time.Millisecond)
	return w
}

// signs are what a connection has shown since the watchdog last looked.
type signs struct {
	// heard means that something came from the peer.
	heard bool
	// advanced means that work ahead of the probe, if there is one, finished.
	advanced bool
	// probing means that a probe is out, and due that the owner's work is.
	probing, due bool
	// excused means that the device knows better why nothing is answered.
	excused bool
	// bytes must cross the wire before there can be another sign.
	bytes int64
}

// look says whether to send a probe or give up, and when to look again.
func (w *watchdog) look(now time.Time, s signs) (probe, dead bool, next time.Duration) {
	if w.quiet += w.period; s.heard {
		w.quiet = 0
	}
	probe = w.keepalive > 0 && !s.probing && !s.heard && w.quiet+w.period >= w.keepalive
	if probe {
		w.quiet = 0
	}
	if !probe && !s.probing && !s.due || s.excused {
		w.since = time.Time{}
		return probe, false, w.period
	}
	if w.since.IsZero() || s.heard || s.advanced {
		w.since = now
	}
	allowance := time.Duration(float64(max(s.bytes-promptBytes, 0)) / slowestRate * float64(time.Second))
	left := w.patience + allowance - now.Sub(w.since)
	return probe, left <= 0, min(left, w.period)
}
