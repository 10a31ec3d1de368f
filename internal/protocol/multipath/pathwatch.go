package multipath

import (
	"runtime"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
)

// This file probes a shared path, and decides when it has failed and when it is back.
//
// One subflow's silence proves little: a NAT may have lost its entry, or a switch may
// hash it to a dead link. So it only starts a doubt, in which a sample of the others is
// probed. The path has failed if they are silent too. Its idle subflows then become
// suspect without sending anything.
//
// An ack on any subflow from before the failure shows that the network has kept its
// state, and restores them all. If only new subflows work, the old ones are replaced.

const (
	// sampleSize is how many subflows are probed on behalf of all. If half of a path's
	// subflows are dead, one sample in 256 has only those.
	sampleSize = 8
	// A doubt is checked every doubtPeriod. The first check probes the sample. The path has
	// failed after doubtChecks, once minSuspects have become suspect since the first.
	doubtPeriod = 30 * time.Millisecond
	doubtChecks = 4
	minSuspects = 3
	// Once a new subflow works, a sample of the old ones has retestRoundTrips to answer, and
	// at least initialAckTimeout.
	retestRoundTrips = 4
)

// A doubt begins when a subflow becomes suspect, and ends when the path is heard or fails.
type doubt struct {
	since     time.Time // zero if there is no doubt
	checkAt   time.Time
	checks    int
	suspects  int
	roundTrip time.Duration // the longest of those subflows'
}

// A pathFailure is the state of a path's latest failure.
type pathFailure struct {
	failures          int // counts them
	began, restoredAt time.Time
	// retestUntil is zero until a dial is answered. The untested subflows are to be replaced
	// if the path is not restored by then.
	retestUntil      time.Time
	sampled, expired bool
}

// tickByLocked makes the timer fire no later than at.
func (p *sharedPath) tickByLocked(at time.Time) {
	if p.slots.Load() > 0 && (p.timerAt.IsZero() || at.Before(p.timerAt)) {
		p.timerAt = at
		p.timer.Reset(time.Until(at))
	}
}

// tick runs on the path's timer. It decides under p.mu, and then acts under each
// connection's own lock.
func (p *sharedPath) tick() {
	// A timer's goroutine runs ahead of those that are waiting for a processor, and they may
	// have acks to deliver. Going behind them also shows an overload as lateness.
	runtime.Gosched()
	now := time.Now()
	p.mu.Lock()
	if workedAt, paused := p.workedAtLocked(now); paused {
		p.excusedUntil = workedAt
		p.restartWaitsLocked(now)
	}
	p.timerAt = time.Time{}
	doubtSample, failed := p.checkDoubtLocked(now)
	retestSample, changed := p.checkFailureLocked(now)
	var routine []*subflow
	if !now.Before(p.probeAt) {
		routine = append(takeNext(&p.trusted, 1), takeNext(&p.untested, 1)...)
		p.probedAt = now
		p.probeAt = now.Add(p.probeInterval)
	}
	p.tickByLocked(p.probeAt)
	p.mu.Unlock()

	for _, sf := range append(doubtSample, retestSample...) {
		sf.member.conn.probeForPath(sf, now)
	}
	for _, sf := range routine {
		if workedAt, needless := sf.member.conn.probeForPath(sf, now.Add(-p.probeInterval)); needless {
			p.probeBy(instant.Later(workedAt, p.heardAt()).Add(p.probeInterval))
		}
	}
	for _, sf := range append(failed, changed...) {
		sf.member.conn.followPath(sf)
	}
}

// probeBy brings the next routine probe forward to at, but keeps it apart from the last.
func (p *sharedPath) probeBy(at time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.probeAt = instant.Earlier(p.probeAt, instant.Later(at, p.probedAt.Add(p.doubtPeriod())))
	p.tickByLocked(p.probeAt)
}

// workedAt returns when the path last showed that it works, moved later by the time since
// then in which this process did not run.
func (p *sharedPath) workedAt(now time.Time) time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	at, _ := p.workedAtLocked(now)
	return at
}

// workedAtLocked is workedAt. It also reports whether the timer is so late as to show a pause.
func (p *sharedPath) workedAtLocked(now time.Time) (at time.Time, paused bool) {
	at = instant.Later(p.heardAt(), p.excusedUntil)
	late := now.Sub(p.timerAt)
	if p.timerAt.IsZero() || late <= maxLateness {
		return at, false
	}
	return instant.Earlier(at.Add(late), now), true
}

// restartWaitsLocked follows a pause of this process, after which acks may be waiting unseen.
func (p *sharedPath) restartWaitsLocked(now time.Time) {
	if !p.doubt.since.IsZero() {
		p.doubt.checks = 0
		p.doubt.checkAt = now.Add(p.doubtPeriod())
	}
	if o := &p.failure; !o.retestUntil.IsZero() {
		o.retestUntil = instant.Later(o.retestUntil, now.Add(initialAckTimeout))
	}
}

func (p *sharedPath) doubtPeriod() time.Duration { return min(doubtPeriod, p.probeInterval/4) }

// recordSuspect records that a subflow has been lost, or has become suspect by its own evidence.
func (p *sharedPath) recordSuspect(roundTrip time.Duration, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	d := &p.doubt
	if d.since.IsZero() || p.servedAtLocked().After(d.since) {
		*d = doubt{since: now, checkAt: now.Add(p.doubtPeriod())}
		p.tickByLocked(d.checkAt)
	}
	d.suspects++
	d.roundTrip = max(d.roundTrip, roundTrip)
}

// checkDoubtLocked returns the subflows to probe, and those that have failed with the path.
func (p *sharedPath) checkDoubtLocked(now time.Time) (sample, failed []*subflow) {
	d := &p.doubt
	if d.since.IsZero() || p.servedAtLocked().After(d.since) {
		*d = doubt{}
		return nil, nil
	}
	if !now.Before(d.checkAt) {
		d.checks++
		d.checkAt = now.Add(p.doubtPeriod())
		patience := p.doubtPeriod() + 2*d.roundTrip + serviceGap(p.load.longest(now))
		longEnough := d.checks >= doubtChecks && now.Sub(d.since) > patience
		switch {
		case d.checks == 1:
			d.suspects = 0
			sample = takeNext(&p.trusted, sampleSize)
		case longEnough && (d.suspects >= minSuspects || p.trusted.Len() == 0):
			p.failLocked(now)
			return nil, takeNext(&p.trusted, p.trusted.Len())
		}
	}
	p.tickByLocked(d.checkAt)
	return sample, nil
}

// fail records that the host has reported the loss of the path. Every connection hears
// of that for itself.
func (p *sharedPath) fail(now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failLocked(now)
}

func (p *sharedPath) failLocked(now time.Time) {
	p.doubt = doubt{}
	p.failure = pathFailure{failures: p.failure.failures + 1, began: now}
	p.failed.Store(true)
	p.dials.failing = true
}

// checkFailureLocked returns the subflows to probe, and the untested ones that are now to
// be restored or replaced.
func (p *sharedPath) checkFailureLocked(now time.Time) (sample, changed []*subflow) {
	o := &p.failure
	switch {
	case !p.failed.Load():
		return nil, takeNext(&p.untested, p.untested.Len())
	case p.untested.Len() == 0 && p.heardAt().After(o.began):
		p.failed.Store(false) // every subflow has been replaced, or speaks for itself
	case o.retestUntil.IsZero() || o.expired:
	case !o.sampled:
		o.sampled = true
		p.tickByLocked(o.retestUntil)
		return takeNext(&p.untested, sampleSize), nil
	case now.Before(o.retestUntil):
		p.tickByLocked(o.retestUntil)
	default:
		o.expired = true
		return nil, takeNext(&p.untested, p.untested.Len())
	}
	return nil, nil
}

// retestLocked follows a dial that the peer answered.
func (p *sharedPath) retestLocked(roundTrip time.Duration, now time.Time) {
	if o := &p.failure; p.failed.Load() && o.retestUntil.IsZero() {
		o.retestUntil = now.Add(max(initialAckTimeout, retestRoundTrips*roundTrip))
		p.tickByLocked(now)
	}
}

// recordAnswer records that m has had an ack that it was waiting for.
func (p *sharedPath) recordAnswer(m *membership, now time.Time) {
	p.hear(now)
	if !p.failed.Load() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.failedSinceLocked(m) {
		p.failed.Store(false)
		p.failure.restoredAt = now
		p.resumeDialsLocked()
		p.tickByLocked(now)
	}
}

// failedSinceLocked reports whether the path has failed since m joined it, and is not restored.
func (p *sharedPath) failedSinceLocked(m *membership) bool {
	return p.failed.Load() && m.failures < p.failure.failures
}

// failedSince is failedSinceLocked for a caller that does not hold p.mu.
func (p *sharedPath) failedSince(m *membership) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failedSinceLocked(m)
}

// lastFailure returns the state of the latest failure.
func (p *sharedPath) lastFailure() pathFailure {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failure
}
