package softiwarp

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A schedule says how a connection notices a dead peer.
type schedule struct {
	// inspect means that TCP can be asked how long the peer has been silent.
	inspect bool
	// keepalive is the silence after which the peer is probed, or zero for never.
	keepalive time.Duration
	// If interval is not zero, TCP sends the probes: count of them, that far
	// apart. Otherwise they are empty Writes.
	interval time.Duration
	count    int
	// retransmit is the limit that TCP is given for unacknowledged data.
	retransmit time.Duration
	// limit is the silence within which the peer is given up.
	limit time.Duration
}

// These are below every system's limits on its keepalive.
const (
	maxTCPKeepalive = 2 * time.Hour
	maxTCPProbes    = 100
)

// newSchedule plans for o. TCP starts its limit for data afresh when a write
// finds the peer already silent, so the two limits add up, unless inspect says
// that the watchdog can ask TCP how long the silence has lasted.
func newSchedule(o verbs.Options, inspect bool) schedule {
	timeout, asked := o.Timeout(), o.Timers.Keepalive
	patience := o.Timers.Patience(timeout)
	s := schedule{inspect: inspect, keepalive: max(o.Timers.Derive(timeout).Keepalive, 0), retransmit: timeout}
	s.limit = s.keepalive + patience
	if !inspect {
		s.retransmit = max(patience.Truncate(time.Second), time.Second)
		s.limit = s.keepalive + s.retransmit
	}

	// TCP's timers count whole seconds. They will do if, after an outage of a
	// quarter of the timeout, there is time for one more probe.
	interval := min(max((timeout/10).Truncate(time.Second), time.Second), maxTCPKeepalive)
	idleLimit, retransmit := timeout, timeout-interval*5/4
	if !inspect {
		retransmit = (timeout * 2 / 5).Truncate(time.Second)
		idleLimit -= retransmit
	}
	latest := min(timeout*2/5, idleLimit-timeout/4-interval*5/2, maxTCPKeepalive).Truncate(time.Second)
	if asked == 0 {
		asked = latest
	}
	count := int((idleLimit - asked) / interval)
	if asked <= 0 || asked > latest || asked%time.Second != 0 || count > maxTCPProbes {
		return s
	}
	return schedule{inspect: inspect, keepalive: asked, interval: interval, count: count, retransmit: retransmit, limit: timeout}
}

// A watchdog holds a connection's timers.
type watchdog struct {
	schedule
	timer *time.Timer
	// asleep means that nothing is in flight and that probing is left to TCP,
	// so the timer waits for the next write.
	asleep bool
	// since is when something was last sent with nothing in flight before it.
	since time.Time
	// due is when the timer should fire.
	due time.Time
	// seen is the sender's count of bytes when the timer last fired.
	seen uint64

	startup  *time.Timer // for the quirks of a connection's first moments
	flush    *time.Timer // looks whether TCP has delivered a flush
	backoff  time.Duration
	flushDue bool
}

func (w *watchdog) stop() {
	w.asleep = false
	for _, t := range [...]*time.Timer{w.timer, w.startup, w.flush} {
		if t != nil {
			t.Stop()
		}
	}
}

// locked returns f as a timer's function: it runs under tx.mu, and only while
// the connection lives.
func (q *qp) locked(f func()) func() {
	return func() {
		q.tx.mu.Lock()
		defer q.tx.mu.Unlock()
		if !q.tx.stopped {
			f()
		}
	}
}

func (q *qp) startWatchdog() {
	switch w := &q.watch; {
	case w.keepalive > 0 && w.interval == 0:
		w.due = time.Now().Add(w.keepalive / 2)
		w.timer = time.AfterFunc(w.keepalive/2, q.locked(q.patrol))
	case w.inspect:
		w.asleep = true
	}
}

// grain is how soon after a write the watchdog looks, and so how much earlier
// than the limit it gives up.
func (w *watchdog) grain() time.Duration { return w.limit / 16 }

// rouse starts the watchdog after a write.
func (q *qp) rouse() {
	w := &q.watch
	w.asleep, w.since = false, time.Now()
	if w.timer == nil {
		w.timer = time.AfterFunc(w.grain(), q.locked(q.patrol))
	}
	w.lookIn(w.grain())
}

// patrol probes a silent peer, and gives up on one that has not answered.
func (q *qp) patrol() {
	w := &q.watch
	if !w.inspect {
		// Keep TCP's limit for unacknowledged data running.
		if w.seen == q.tx.written {
			q.probe()
		}
		w.seen = q.tx.written
		w.timer.Reset(w.keepalive / 2)
		return
	}
	silence, inFlight, err := q.sock.inspect()
	if err != nil {
		q.stop(socketError(err))
		return
	}
	probing := w.keepalive > 0 && w.interval == 0
	switch {
	case !inFlight && !probing:
		w.asleep = true
		return
	case !inFlight && silence < w.keepalive:
		w.lookIn(w.keepalive - silence)
		return
	case !inFlight:
		w.since = time.Now()
		q.probe()
	case time.Since(w.due) > w.limit/4:
		w.since = time.Now() // this process has been held up
	}
	left := w.limit - w.grain() - silence
	switch {
	case w.keepalive == 0:
		// The silence before the write proves nothing.
		left = max(left, w.limit-w.grain()-time.Since(w.since))
	case probing:
		// Nor is it the peer's fault if this process was late with its probe.
		left = max(left, w.limit-w.grain()-w.keepalive-time.Since(w.since))
	}
	if left <= 0 {
		q.stop(fmt.Errorf("%w: no acknowledgement for %v", verbs.ErrPeerLost, silence))
		return
	}
	if probing {
		left = min(left, w.keepalive)
	}
	w.lookIn(min(left, w.limit/4))
}

func (w *watchdog) lookIn(d time.Duration) {
	w.due = time.Now().Add(d)
	w.timer.Reset(d)
}

// probe sends an empty Write, which the peer's TCP has to acknowledge.
func (q *qp) probe() {
	q.tx.probeDue = true
	q.pump()
}

// delivered reports whether the peer's TCP has the first n bytes, and if it has
// not, arranges to look again. Where TCP does not tell, written is delivered.
func (q *qp) delivered(n uint64) bool {
	t, w := &q.tx, &q.watch
	if t.acked < n {
		// The flusher may have written more than it has counted, which only
		// makes this an underestimate.
		unacked, _ := q.sock.unacknowledged()
		t.acked = max(t.acked, t.written-min(uint64(unacked), t.written))
	}
	if t.acked >= n {
		w.backoff = 0
		return true
	}
	if w.flushDue {
		return false
	}
	w.flushDue, w.backoff = true, min(max(2*w.backoff, 100*time.Microsecond), 10*time.Millisecond)
	if w.flush == nil {
		w.flush = time.AfterFunc(w.backoff, q.locked(func() {
			w.flushDue = false
			q.retire()
		}))
	} else {
		w.flush.Reset(w.backoff)
	}
	return false
}

const (
	// gateTime is how long a responder without a ready-to-receive message holds
	// its output for an initiator that does not speak first. siw fails the
	// handshake if anything is queued behind the Reply when it reads that.
	gateTime = 500 * time.Millisecond
	// The first and last waits between nudges.
	firstNudge, lastNudge = 10 * time.Millisecond, 3 * time.Second
)

// nudge sends empty Writes at growing intervals, the last of them after the
// peer has been heard. siw overlooks what arrives while it is finishing the
// handshake, until more arrives.
func (q *qp) nudge(after time.Duration) {
	q.watch.startup = time.AfterFunc(after, q.locked(func() {
		q.probe()
		if !q.heard.Load() && after < lastNudge {
			q.nudge(4 * after)
		}
	}))
}

// holdOutput keeps a responder quiet until the first FPDU, or for gateTime.
func (q *qp) holdOutput() {
	q.tx.gated = true
	q.watch.startup = time.AfterFunc(min(gateTime, q.options.Timeout()/4), q.locked(func() {
		if q.tx.gated {
			q.tx.gated = false
			q.pump()
			q.nudge(firstNudge)
		}
	}))
}
