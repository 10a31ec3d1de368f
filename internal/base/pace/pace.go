// Package pace holds a flow of bytes to a rate.
package pace

import "time"

const (
	// Slack is how much idle or lost time a flow may make up for. It bounds the
	// longest burst.
	Slack = 25 * time.Millisecond
	// maxCost keeps the cost of a huge transfer at a tiny rate from overflowing.
	maxCost = 1 << 62
)

// A Pacer says when a flow may go on. It does no waiting itself, because its
// users wait in different ways. It is not safe for concurrent use.
type Pacer struct {
	bytesPerSecond float64
	due            time.Time
}

// New returns a pacer for a positive rate. It starts with no burst to spend.
func New(bytesPerSecond float64) Pacer {
	return Pacer{bytesPerSecond: bytesPerSecond, due: time.Now()}
}

// Due returns the time at which the rate allows all the bytes charged so far.
func (p *Pacer) Due() time.Time { return p.due }

// Charge accounts for n bytes, which moves Due later.
func (p *Pacer) Charge(n int) {
	if earliest := time.Now().Add(-Slack); p.due.Before(earliest) {
		p.due = earliest
	}
	p.due = p.due.Add(p.cost(n))
}

// Refund undoes the charge for n bytes that were not moved after all.
func (p *Pacer) Refund(n int) { p.due = p.due.Add(-p.cost(n)) }

// BytesIn returns how many whole bytes the rate allows in d.
func (p *Pacer) BytesIn(d time.Duration) int { return int(p.bytesPerSecond * d.Seconds()) }

func (p *Pacer) cost(n int) time.Duration {
	return time.Duration(min(float64(n)/p.bytesPerSecond*float64(time.Second), maxCost))
}
