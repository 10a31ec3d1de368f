package verbs

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
)

// Delivery says how far away the peer is, and whether it is taking what was posted.
type Delivery struct {
	// RoundTrip is the smoothed round-trip time, which includes the network's
	// queues. MinRoundTrip is the shortest that was seen. Each is zero if unknown.
	RoundTrip, MinRoundTrip time.Duration
	// Acked grows whenever the peer's transport acknowledges more of what was
	// posted, also within one request. The answer to a Read acknowledges it. Each
	// back end has its own unit and starting value, so only a change has a meaning.
	// An adapter may know only of completions.
	Acked uint64
	// SinceAck is the time since Acked last grew, or else since the connection
	// opened. A back end that has to sample Acked reports less, but never more.
	SinceAck time.Duration
	// Pending means that the peer's transport has yet to acknowledge something that
	// was posted. Over TCP it is false once the peer's system has everything, even
	// if the peer's process has not answered a Read. An adapter counts a request as
	// pending until it, or a later one, has completed.
	Pending bool
	// SinceArrival is the time since more of the peer's requests last arrived in order,
	// also within one request. Duplicates do not count. It is zero if unknown.
	SinceArrival time.Duration
	// Starved means that congestion is holding this connection up, and that the back
	// end will decide by the rules of package liveness whether the peer is lost. A caller
	// need not give up for lack of progress meanwhile. It is false if unknown.
	Starved bool
	// ReceiveLimit is how many bytes the peer may be invited to send at once, if nothing
	// else slows it down and more would be lost. It changes as other connections become
	// busy. It is zero if there is no such limit.
	ReceiveLimit int
}

// A PortWatcher is a QP that stays open when its peer's process is killed, because the
// peer's host sends no disconnect. Unlike Delivery, its method may cost system calls.
type PortWatcher interface {
	// PortClosed reports whether, since the path's last answer, the peer's host has said
	// that nothing there receives its packets. That host's firewall could say the same.
	PortClosed() bool
}

// An AckClock finds Delivery.SinceAck for a back end that has to sample
// Delivery.Acked. Its user provides the locking.
type AckClock struct {
	acked uint64
	at    time.Time
}

// Start records that the connection has just opened.
func (c *AckClock) Start() { c.at = time.Now() }

// Sample sets d.Acked and d.SinceAck, given the current count. If the count has
// grown, it did so at least silence ago. A count lower than an earlier one is ignored.
func (c *AckClock) Sample(d *Delivery, acked uint64, silence time.Duration) {
	now := time.Now()
	if acked > c.acked {
		c.acked = acked
		c.at = now.Add(-min(silence, now.Sub(c.at)))
	}
	d.Acked = c.acked
	d.SinceAck = now.Sub(c.at)
}

// An AckPacer spaces the checks for one acknowledgement of which the system gives no
// notice. Its zero value is ready to use.
type AckPacer struct{ delay, waited time.Duration }

// Next returns the wait before the next check. The waits double at first. They then stay
// a small part of the time so far, so that a distant peer costs few checks and little delay.
func (p *AckPacer) Next() time.Duration {
	const first, brief, longest = 100 * time.Microsecond, 10 * time.Millisecond, 500 * time.Millisecond
	p.delay = backoff.Next(p.delay, first, min(max(p.waited/16, brief), longest))
	p.waited += p.delay
	return p.delay
}
