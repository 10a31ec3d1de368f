package cm

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/agenda"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A timer's owner is the function that it calls.
type timer = agenda.Entry[func(now time.Time)]

// A timetable holds the timers that are running.
type timetable struct {
	agenda.Agenda[func(now time.Time)]
	epoch time.Time // what the agenda counts from
}

func (h *timetable) set(t *timer, when time.Time) {
	if h.Len() == 0 {
		h.epoch = when
	}
	h.Set(t, when.Sub(h.epoch))
}

func (h *timetable) due(now time.Time) *timer { return h.Due(now.Sub(h.epoch)) }

// An exchange is a message that is repeated until it is answered.
type exchange struct {
	timer
	message  []byte
	interval time.Duration
	left     int // repeats
	began    time.Time
	// grace, if not zero, is until when an MRA has asked us to wait. Repeats go
	// on meanwhile, since they are all that recovers a lost REJ.
	grace time.Time
}

// withDefaults fills in the timers that are zero and makes a count of none 0.
func withDefaults(t qos.CMTimers) qos.CMTimers {
	t = qos.Timers{CM: t}.Derive(qos.DefaultFailureTimeout).CM
	t.Retries = min(max(t.Retries, 0), 15)
	return t
}

func (m *Manager) begin(now time.Time, x *exchange, to Route, message []byte, t qos.CMTimers) {
	x.message, x.interval, x.left, x.began, x.grace = message, t.ResponseTimeout, t.Retries, now, time.Time{}
	m.timers.set(&x.timer, now.Add(x.interval))
	m.transmit(to, message)
}

// repeat sends x's message again, or returns why it is time to give up.
func (m *Manager) repeat(now time.Time, x *exchange, to Route) error {
	if x.left <= 0 && !now.Before(x.grace) {
		waited := now.Sub(x.began).Round(time.Millisecond)
		if !x.grace.IsZero() {
			return fmt.Errorf("%w: its connection manager asked for time, and had not answered after %v", verbs.ErrUnreachable, waited)
		}
		return fmt.Errorf("%w: its connection manager did not answer in %v", verbs.ErrUnreachable, waited)
	}
	x.left--
	m.stats.Retransmitted++
	m.timers.set(&x.timer, now.Add(x.interval))
	m.transmit(to, x.message)
	return nil
}

func (m *Manager) finish(x *exchange) {
	m.timers.Cancel(&x.timer)
	x.message = nil
}
