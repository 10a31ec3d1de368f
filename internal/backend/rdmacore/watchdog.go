package rdmacore

import (
	"time"

	"github.com/rdmaconn/rdmaconn/qos"
)

// A request shows no progress until it completes. So the watchdog allows a large
// one the time that it would take at slowestRate, beyond its first promptBytes.
const (
	promptBytes = 1 << 20
	slowestRate = 4 << 20 // bytes a second
)

// A watchdog decides when to probe a peer and when to declare it dead. It checks a
// connection a few times in each failure timeout, so that the data path needs no
// clock and no timer.
type watchdog struct {
	// keepalive is how long the peer may be silent before it is probed.
	keepalive time.Duration
	// answerTimeout is how long an answer may take.
	answerTimeout time.Duration
	// period is the time between checks.
	period time.Duration

	// silence is a lower bound on the time since the last sign of life or probe.
	silence time.Duration
	// waitingSince is when an answer became due, or zero if none is.
	waitingSince time.Time
}

func newWatchdog(timers qos.Timers, failureTimeout time.Duration) watchdog {
	w := watchdog{
		keepalive:     timers.Keepalive,
		answerTimeout: timers.Patience(failureTimeout),
		period:        failureTimeout / 8,
	}
	// This leaves a margin, because timers fire late and never early.
	w.answerTimeout -= w.answerTimeout / 16
	if w.keepalive > 0 {
		w.period = min(w.period, w.keepalive/2)
	}
	w.period = max(w.period, time.Millisecond)
	return w
}

// activity is what a connection has done since the watchdog's last check.
type activity struct {
	// peerAlive means that something came from the peer.
	peerAlive bool
	// progressed means that a request finished. While a probe is outstanding, only
	// the requests ahead of it count.
	progressed bool
	// probing means that a probe is outstanding.
	probing bool
	// completionDue means that a signaled request of the owner's is outstanding.
	completionDue bool
	// suspended means that a live peer might not answer, so no timeout applies.
	suspended bool
	// bytes is how much must cross the wire before the next completion.
	bytes int64
}

// check says whether to send a probe, whether the peer is dead, and when to check again.
func (w *watchdog) check(now time.Time, a activity) (probe, dead bool, next time.Duration) {
	w.silence += w.period
	if a.peerAlive {
		w.silence = 0
	}
	probe = w.keepalive > 0 && !a.probing && !a.peerAlive && w.silence+w.period >= w.keepalive
	if probe {
		w.silence = 0
	}
	answerDue := probe || a.probing || a.completionDue
	if !answerDue || a.suspended {
		w.waitingSince = time.Time{}
		return probe, false, w.period
	}
	if w.waitingSince.IsZero() || a.peerAlive || a.progressed {
		w.waitingSince = now
	}
	transferTime := time.Duration(float64(max(a.bytes-promptBytes, 0)) / slowestRate * float64(time.Second))
	left := w.answerTimeout + transferTime - now.Sub(w.waitingSince)
	return probe, left <= 0, min(left, w.period)
}
