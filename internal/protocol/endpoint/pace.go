package endpoint

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/pace"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A pacer holds back each Send, Write and Read until the rate allows its bytes.
type pacer struct {
	// Sends and Writes are charged to outgoing, and Reads to incoming.
	outgoing, incoming pace.Pacer
	timer              *time.Timer
}

// newPacer returns a pacer that calls resume when work that it held back is due.
func newPacer(bytesPerSecond float64, resume func()) *pacer {
	return &pacer{
		outgoing: pace.New(bytesPerSecond),
		incoming: pace.New(bytesPerSecond),
		timer:    time.AfterFunc(0, resume),
	}
}

// resumePacedWork is called by the pacer's timer. It takes the lock.
func (e *Endpoint) resumePacedWork() {
	e.driver.Lock()
	defer e.driver.Unlock()
	e.dispatchAndWake()
}

// allow charges for t, once, and reports whether t may be posted now. If it may
// not, allow sets the timer.
func (p *pacer) allow(t *task) bool {
	direction := p.directionOf(t)
	if !t.charged {
		direction.Charge(t.memory.Len)
		t.charged = true
	}
	wait := time.Until(direction.Due())
	if wait > 0 {
		p.timer.Reset(wait)
		return false
	}
	return true
}

// refund undoes the charge for a task that is being withdrawn.
func (p *pacer) refund(t *task) {
	if t.charged {
		p.directionOf(t).Refund(t.memory.Len)
	}
}

func (p *pacer) directionOf(t *task) *pace.Pacer {
	if t.op == verbs.OpRead {
		return &p.incoming
	}
	return &p.outgoing
}
