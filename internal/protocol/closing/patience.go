package closing

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/base/instant"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// cancelGrace is the silence after which a cancellation stops waiting, unless
	// graceRoundTrips round trips take longer.
	cancelGrace     = 250 * time.Millisecond
	graceRoundTrips = 4
	// lossGrace replaces cancelGrace if Close follows a write closely, because the
	// program is then more likely to exit than to have timed out. It outlasts three
	// of TCP's retransmission timeouts in a row.
	lossGrace = 2 * time.Second
	// closely is the most silence that such a Close can find.
	closely = 50 * time.Millisecond
	// maxGoodbye is the most unproven bytes that do not count as such a write. Many
	// protocols write a few as part of closing: crypto/tls's alert has 24 to 85.
	maxGoodbye = 128
	// maxAckDelay is how long a kernel may take to acknowledge what it has received.
	maxAckDelay = 100 * time.Millisecond

	// The status is read after firstCheck, and then at growing intervals.
	firstCheck = 2 * time.Millisecond
	// maxCheck is the longest interval, until the close is older than lossGrace.
	// After that, only timeouts of seconds are left, and slowCheck will do.
	maxCheck  = 20 * time.Millisecond
	slowCheck = 200 * time.Millisecond
	// maxLateness is how late a check can be before the process counts as not having run.
	maxLateness = 100 * time.Millisecond
)

// A patience follows the progress of one close, and decides when to stop waiting.
//
// There are two kinds of evidence. Status.Progress shows that the peer is alive, but
// can be rare on a slow link. The transport's acks are frequent, but on iWARP they also
// come from the kernel of a stopped process. They therefore count only while the
// transport has more to deliver, which is when the network is what Close waits for.
type patience struct {
	Options
	timeout time.Duration

	start, now time.Time
	first      Status // as it was at the start
	previous   Status
	// progressAt is when the timeout last began.
	progressAt time.Time
	// drained means that the transport has had nothing to deliver since the peer's
	// last progress. Its later acks are only for keepalives.
	drained bool
	// resumedAt is when the process last ran again after a pause.
	resumedAt time.Time
	// seriesStart, unless it is zero, is when the grace began for this close and others.
	seriesStart time.Time
}

func newPatience(now time.Time, s Status, timeout time.Duration, o Options) *patience {
	return &patience{Options: o, timeout: timeout, start: now, now: now, first: s, previous: s, progressAt: now}
}

// await waits until the close has finished, or until stop returns true.
func (p *patience) await(c Conn, s Status, stop func(Status) bool) Status {
	var interval time.Duration
	for !p.finished(s) && !stop(s) {
		interval = backoff.Next(interval, firstCheck, maxCheck)
		if p.now.Sub(p.start) > lossGrace {
			interval = slowCheck
		}
		limit := min(interval, p.deadline().Sub(p.now))
		s = c.Wait(limit)
		p.observe(time.Now(), limit, s)
	}
	return s
}

// observe records the status that a wait of at most limit has returned.
func (p *patience) observe(now time.Time, limit time.Duration, s Status) {
	late := now.Sub(p.now) - limit
	p.now = now
	if late > maxLateness {
		// Time in which this process did not run is not the peer's silence.
		p.progressAt = p.progressAt.Add(late)
		p.resumedAt = now
	}
	switch {
	case s.Progress != p.previous.Progress:
		p.progressAt = now
		p.drained = false
	case s.Delivery.Acked != p.previous.Delivery.Acked && !p.drained, s.Delivery.Starved:
		// A starved connection is losing packets, and its back end decides when to give up.
		p.progressAt = now
	}
	if !s.Delivery.Pending {
		p.drained = true
	}
	p.previous = s
}

// deadline returns when the close fails, unless there is progress first.
func (p *patience) deadline() time.Time {
	at := p.progressAt.Add(p.timeout)
	if p.Linger > 0 && p.Linger < at.Sub(p.start) {
		return p.start.Add(p.Linger)
	}
	return at
}

// finished reports whether there is nothing more to wait for, even in the background.
func (p *patience) finished(s Status) bool {
	return s.Done || s.Err != nil || !p.now.Before(p.deadline())
}

// result returns the error of a close that has finished.
func (p *patience) result(s Status) error {
	switch {
	case s.Unproven == 0:
		return nil
	case s.Err != nil:
		return MayBeLost(s.Err)
	case p.Linger > 0 && p.now.Sub(p.start) >= p.Linger:
		return MayBeLost(ErrLingerExpired)
	}
	return MayBeLost(fmt.Errorf("%w: no acknowledgement within %v", verbs.ErrPeerLost, p.timeout))
}

// callerMayLeave reports whether Close should return, and leave the rest to the background.
func (p *patience) callerMayLeave(s Status) bool {
	grace := max(cancelGrace, graceRoundTrips*s.Delivery.RoundTrip)
	switch {
	case s.Unproven == 0:
		// The end is just behind the data. Without it, the peer of a process that
		// exits now would get an error in place of io.EOF.
		return p.now.Sub(p.progressAt) >= max(grace, lossGrace)
	case p.Patient, p.now.Sub(p.resumedAt) < maxCheck:
		return false
	case !p.seriesStart.IsZero() && p.seriesStart.Before(p.start):
		return p.now.Sub(p.seriesStart) >= cancelGrace
	case p.InterruptedWrite:
		// The caller has cut its own data short, so it is not about to exit in good
		// order. Even a peer that is taking data gets no more than the grace.
		return p.now.Sub(instant.Earlier(s.Since, p.start)) >= grace
	case !p.InterruptedRead, p.peerIsTaking(s):
		return false
	}
	since := p.silentSince(s)
	if s.Unproven > maxGoodbye && p.start.Sub(since) < closely {
		grace = max(grace, lossGrace)
	}
	return p.now.Sub(since) >= grace
}

// peerIsTaking reports whether the peer has shown, since Close began, that it is alive.
func (p *patience) peerIsTaking(s Status) bool {
	return s.Progress != p.first.Progress || (s.Delivery.Pending && s.Delivery.Acked != p.first.Delivery.Acked)
}

// silentSince returns since when the unproven data has waited with no sign of progress.
func (p *patience) silentSince(s Status) time.Time {
	if s.Delivery.Acked == p.first.Delivery.Acked && !KnowsAckTime(s.Delivery) {
		return s.Since
	}
	ackedAt := p.now.Add(-s.Delivery.SinceAck)
	// An ack that comes soon after Close may be a stopped peer's, for the end.
	ackedBacklog := ackedAt.Sub(p.start) > s.Delivery.RoundTrip+maxAckDelay
	if (s.Delivery.Pending || ackedBacklog) && ackedAt.After(s.Since) {
		return ackedAt
	}
	return s.Since
}

// KnowsAckTime reports whether d.SinceAck can be believed at a first look. A back end that
// cannot time round trips cannot time acks either, and dates them to that look.
func KnowsAckTime(d verbs.Delivery) bool { return d.RoundTrip > 0 }
