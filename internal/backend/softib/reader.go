package softib

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
)

// This file decides which goroutine receives the packets of a port.
//
// Only one goroutine at a time is the reader. Handing a completion to another goroutine
// costs more than the rest of a round trip. So while one queue pair gets all the
// completions, the role is left free for the goroutine that waits on that queue pair,
// and any other reader yields after delivering to it. If there has been no reader for
// handoverDelay, the port's background reader takes over.
//
// While several queue pairs are active, or connections are being made, the port is
// contended, and the background reader takes over as soon as there is no reader.

const (
	handoverDelay = time.Millisecond
	// contentionPeriod is how long a port stays contended after the last sign of it.
	contentionPeriod = 5 * time.Millisecond
)

// A readerState says who receives a port's packets.
type readerState struct {
	current    *waiter // the reader, or nil if there is none
	background waiter  // the background reader
	// inlinePoller stands for a reader that does not block, and so is never parked.
	inlinePoller waiter

	lastWaiter     *waiter // the last to get a completion
	contendedUntil time.Duration
	// servedWaiter means that the present batch of packets has delivered a completion
	// to lastWaiter while it was waiting.
	servedWaiter bool
	handoverAt   time.Duration // when the background reader takes over, or rc.Never
}

// A waiter is the state of a goroutine that waits for packets on a port.
type waiter struct {
	wakeup  chan struct{}
	waiting bool // the goroutine is inside Wait or Receive
	parked  bool // it is blocked on wakeup
	served  bool // it was given a completion while it waited, and has not waited again
	yielded bool // it does not become the reader again until it has parked
}

// wakeLocked makes w check again for what it waits for.
func (p *port) wakeLocked(w *waiter) {
	switch {
	case w.parked:
		w.parked = false
		w.wakeup <- struct{}{}
	case w == p.readers.current:
		p.link.Interrupt()
	}
}

// deliverLocked wakes a waiter that has a completion or a datagram to collect.
func (p *port) deliverLocked(w *waiter) {
	r := &p.readers
	if r.lastWaiter != w {
		if r.lastWaiter != nil {
			p.markContendedLocked()
		}
		r.lastWaiter = w
	}
	r.servedWaiter = w.waiting
	w.served = w.waiting && p.info.Direct
	p.wakeLocked(w)
}

// markContendedLocked notes that more than one goroutine needs packets promptly.
func (p *port) markContendedLocked() {
	p.readers.contendedUntil = p.now + contentionPeriod
	p.ensureReaderLocked()
}

// ensureReaderLocked makes the background reader take over if there is no reader: at
// once if the port is contended, and otherwise after handoverDelay.
func (p *port) ensureReaderLocked() {
	r := &p.readers
	switch {
	case r.current != nil:
	case p.now < r.contendedUntil:
		p.wakeLocked(&r.background)
	case r.handoverAt == rc.Never:
		r.handoverAt = p.now + handoverDelay
	}
}

// awaitLocked returns when what w waits for may have happened. The goroutine becomes
// the reader if it can, and otherwise parks. It releases p.mu while it waits.
func (p *port) awaitLocked(w *waiter) {
	mayRead := !w.yielded && (p.info.Direct || w == &p.readers.background)
	if mayRead && p.readers.current == nil && p.err == nil {
		p.readBatchLocked(w, true)
		return
	}
	if w.wakeup == nil {
		w.wakeup = make(chan struct{}, 1)
	}
	// A goroutine that has yielded leaves delayed ACKs to go with the reply of the
	// waiter that it woke.
	if !w.yielded {
		p.sendDelayedLocked()
	}
	w.parked = true
	w.yielded = false
	p.unlock()
	<-w.wakeup
	p.lock()
}

// pollLocked handles the packets that have already arrived, unless there is a reader.
// It releases p.mu while it receives them.
func (p *port) pollLocked() {
	if p.readers.current == nil && p.err == nil && p.info.Direct {
		p.readBatchLocked(&p.readers.inlinePoller, false)
	}
}

// readBatchLocked makes w the reader for one batch of packets. There must be no other
// reader. It releases p.mu while it receives.
func (p *port) readBatchLocked(w *waiter, wait bool) {
	r := &p.readers
	if wait {
		p.sendDelayedLocked()
	}
	r.current = w
	r.handoverAt = rc.Never
	p.unlock()
	arrivals, err := p.link.Receive(wait)
	p.lock()

	for i := 0; i < len(arrivals) && p.err == nil; i++ {
		p.inputLocked(&arrivals[i])
	}
	if err != nil {
		p.shutDownLocked(err)
	}
	// The role stays taken while completions are delivered, so that nobody is woken to
	// fill it. It passes to inlinePoller so that waking w does not interrupt the link.
	r.current = &r.inlinePoller
	r.servedWaiter = false
	p.processDirtyLocked()
	servedAnother := r.servedWaiter && r.lastWaiter != w
	w.yielded = wait && p.info.Direct && servedAnother && p.now >= r.contendedUntil
	r.current = nil
	r.servedWaiter = false
	p.ensureReaderLocked()
}

// readInBackground is the background reader. It returns when the port shuts down.
func (p *port) readInBackground() {
	p.lock()
	defer p.unlock()
	for p.err == nil {
		p.awaitLocked(&p.readers.background)
	}
}
