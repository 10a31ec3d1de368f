package dial

import (
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A phase is how far the current try of an attempt has come.
type phase uint8

const (
	resolving phase = iota // opening the device, and finding the address and the route
	queued                 // waiting for its first turn at the gate
	preparing              // making the queue pair and its memory, which needs no peer
	requested              // waiting for the peer's answer
)

// A contact is what shows that an attempt which has not connected reaches the peer.
type contact uint8

const (
	noContact    contact = iota
	portOpen             // the back end reported that the port is open
	hostAnswered         // the host answered a check, or another dial along the same route
	listenerBusy         // the listener asked for another try
)

// maxProtocolErrors is how many tries may end in a transient protocol error before
// the peer is taken not to speak the protocol.
const maxProtocolErrors = 3

// A status is what is known of a running attempt. A time is zero until it has come.
type status struct {
	phase   phase
	contact contact
	path    provider.Path
	// admitted is when the attempt began, or else when its wait at the gate ended.
	admitted time.Time
	// sent is when its first request went to the peer.
	sent time.Time
	// roundTrip is how long the port then took to open, or zero.
	roundTrip time.Duration
	// failing is when there came to be evidence that it will not connect: the host
	// ignored every check, or there were too many protocol errors.
	failing        time.Time
	protocolErrors int
}

// isFailing reports whether there is evidence that the attempt will not connect. Any
// contact outweighs unanswered checks.
func (s *status) isFailing() bool {
	return s.protocolErrors >= maxProtocolErrors || (!s.failing.IsZero() && s.contact == noContact)
}

// A progress shares an attempt's status between the goroutine that makes the attempt
// and the one that decides about it. A queue pair keeps hooks that refer to it, so it
// must not refer to the dial's context.
type progress struct {
	changed chan<- struct{} // signalled after each update; may be nil

	mu      sync.Mutex
	current status
}

func (p *progress) status() status {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.current
}

func (p *progress) update(change func(*status)) {
	p.mu.Lock()
	change(&p.current)
	p.mu.Unlock()
	select {
	case p.changed <- struct{}{}:
	default:
	}
}

func (p *progress) madeContact(c contact) {
	p.update(func(s *status) { s.contact = max(s.contact, c) })
}

func (p *progress) portOpened() {
	p.update(func(s *status) {
		s.contact = max(s.contact, portOpen)
		if s.roundTrip == 0 {
			s.roundTrip = time.Since(s.sent)
		}
	})
}

// followStages returns a Trace that keeps the phase up to date, and then calls next,
// which may be nil.
func (p *progress) followStages(next verbs.Trace) verbs.Trace {
	return func(stage verbs.Stage) func(error) {
		done := func(error) {}
		if next != nil {
			done = next(stage)
		}
		switch stage {
		case verbs.StageQP:
			p.update(func(s *status) { s.phase = preparing })
		case verbs.StageConnect:
			p.update(func(s *status) {
				s.phase = requested
				if s.sent.IsZero() {
					s.sent = time.Now()
				}
			})
		}
		return done
	}
}
