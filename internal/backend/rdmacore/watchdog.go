package rdmacore

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Not every device shows progress within a request. So the watchdog allows a large
// one the time that it would take at slowestRate, beyond its first promptBytes.
const (
	promptBytes = 1 << 20
	slowestRate = 4 << 20 // bytes a second
)

// maxPacket is the most payload in a packet of InfiniBand or RoCE.
const maxPacket = 4096

// unackedBytes is how much a device is taken to send without waiting for an acknowledgement.
const unackedBytes = 256 << 10

// A watchdog decides when to probe a peer, and asks package liveness when to declare it
// dead. It checks a connection a few times in each failure timeout, so that the data path
// needs no clock and no timer.
type watchdog struct {
	// keepalive is how long the peer may be silent before it is probed.
	keepalive time.Duration
	// period is the time between checks.
	period time.Duration
	// watch has as its limit the time that an answer may take.
	watch liveness.Watch

	// silence is a lower bound on the time since the last sign of life or probe.
	silence time.Duration
	// checkedAt is the time of the last check. The peer was alive at or after heardAt.
	checkedAt, heardAt time.Time
	// waitingSince is when an answer became due, or zero if none is.
	waitingSince time.Time
	// quiet means that an answer is due, and that nothing completed before the last check.
	// The next check should then have the state of the transport.
	quiet bool
	// furthest is the furthest that the transport has got while the connection was quiet.
	furthest transportState
}

func newWatchdog(now time.Time, timers qos.Timers, failureTimeout time.Duration) watchdog {
	w := watchdog{
		keepalive: timers.Keepalive,
		period:    failureTimeout / 8,
		watch:     liveness.Watch{Limit: timers.Patience(failureTimeout)},
		checkedAt: now,
	}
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
	// sending means that this end has payload to send before the next completion, and
	// that the transport's progress in sending shows that the peer is taking it.
	sending bool
	// unseenBytes is how much must cross the wire before that completion, if the device may
	// not show how far it has got.
	unseenBytes int64
	transport   transportState
}

// A transportState is how far the transport beneath a queue pair has got.
type transportState struct {
	known bool
	// isPSN means that the counts are packet sequence numbers, of 24 bits. sent is then the
	// next to send, which a retransmission moves back. Otherwise they are TCP's bytes, and
	// sent counts those acknowledged.
	isPSN          bool
	sent, received uint64
	// written counts the bytes that TCP has been given.
	written uint64
}

// check says whether to send a probe, and when to check again. It returns an error if the
// peer is lost.
func (w *watchdog) check(now time.Time, a activity) (probe bool, next time.Duration, err error) {
	moved := w.transportMoved(a)
	if a.peerAlive || moved {
		w.heardAt = w.checkedAt
	}
	w.checkedAt = now
	w.silence += w.period
	if a.peerAlive {
		w.silence = 0
	}
	probe = w.keepalive > 0 && !a.probing && !a.peerAlive && w.silence+w.period >= w.keepalive
	if probe {
		w.silence = 0
	}

	answerDue := (probe || a.probing || a.completionDue) && !a.suspended
	w.quiet = answerDue && !probe && !a.peerAlive && !a.progressed
	switch {
	case !answerDue:
		w.waitingSince = time.Time{}
	case w.waitingSince.IsZero(), a.peerAlive, a.progressed, moved:
		w.waitingSince = now
	}
	e := liveness.Evidence{Heard: w.heardAt, Progressed: w.heardAt, Asked: now}
	if answerDue {
		transferTime := time.Duration(float64(max(a.unseenBytes-promptBytes, 0)) / slowestRate * float64(time.Second))
		e.Asked = w.waitingSince.Add(min(transferTime, now.Sub(w.waitingSince)))
	}
	left, err := w.watch.Check(now, e)
	return probe, w.watch.Schedule(now, min(left, w.period)), err
}

// transportMoved reports whether the transport has exchanged something new with the peer
// since the last check, though no request has completed.
func (w *watchdog) transportMoved(a activity) bool {
	s, before := a.transport, w.furthest
	if !s.known || !before.known {
		w.furthest = s
		return false
	}
	ahead := s.sent > before.sent
	awaited := a.sending
	if s.isPSN {
		// A device sends only so far beyond what has been acknowledged.
		const psnMask = 1<<24 - 1
		distance := (s.sent - before.sent) & psnMask
		ahead = distance > 0 && distance <= psnMask/2
	} else {
		// A proxy may go on acknowledging what was written behind the awaited request.
		awaited = awaited || before.sent < before.written
	}
	if ahead {
		w.furthest.sent = s.sent
	}
	w.furthest.received = s.received
	return (ahead && awaited) || s.received != before.received
}

// starved reports whether the peer has gone on being heard on other connections, well
// after this one began to wait.
func (w *watchdog) starved(now time.Time) bool {
	return !w.waitingSince.IsZero() && w.watch.Starved(now, w.waitingSince)
}
