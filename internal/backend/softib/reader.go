package softib

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// Who reads a port.
//
// One goroutine at a time does. Handing a completion to another costs more than
// the rest of a round trip, so while a single queue pair is getting all the
// completions, the role is kept vacant for its waiter: whoever else delivers to
// it steps down. A role that stays vacant for handoverDelay goes to the port's
// own goroutine, the pump. While several queue pairs are active, or connections
// are being made, the port is crowded, and the pump fills a vacancy at once.
const (
	handoverDelay = time.Millisecond
	crowdLife     = 5 * time.Millisecond
)

type readers struct {
	reader *waiter // nil if the role is vacant
	pumper waiter
	// errand stands for a goroutine that reads in passing, and does not wait.
	errand waiter

	favourite    *waiter // the last to get a completion
	crowdedUntil time.Duration
	// served means that the batch in hand has woken the favourite.
	served     bool
	handoverAt time.Duration
	ackAt      time.Duration

	packet ib.Packet
}

// A waiter is a goroutine's place on a port.
type waiter struct {
	wakeup chan struct{}
	// waiting is true while it is inside a call that waits, and parked while it
	// is blocked on wakeup.
	waiting, parked bool
	// resigned means that it leaves the role to another until it is woken.
	resigned bool
}

// wake has w look again at what it waits for.
func (p *port) wake(w *waiter) {
	switch {
	case w.parked:
		w.parked = false
		w.wakeup <- struct{}{}
	case w == p.reader:
		p.link.Interrupt()
	}
}

// deliver is wake for a waiter that has something to collect.
func (p *port) deliver(w *waiter) {
	if p.favourite != w {
		if p.favourite != nil {
			p.crowd()
		}
		p.favourite = w
	}
	p.served = w.waiting
	p.wake(w)
}

// crowd notes that more than one goroutine is in a hurry for packets.
func (p *port) crowd() {
	p.crowdedUntil = p.now + crowdLife
	p.vacate()
}

// vacate sees to it that the role does not stay vacant.
func (p *port) vacate() {
	switch {
	case p.reader != nil:
	case p.now < p.crowdedUntil:
		p.wake(&p.pumper)
	case p.handoverAt == rc.Never:
		p.handoverAt = p.now + handoverDelay
	}
}

// await returns when what w waits for may have happened. It drops the lock.
func (p *port) await(w *waiter) {
	if p.reader == nil && p.err == nil && !w.resigned && (p.info.Direct || w == &p.pumper) {
		p.read(w, true)
		return
	}
	if w.wakeup == nil {
		w.wakeup = make(chan struct{}, 1)
	}
	if !w.resigned {
		p.acknowledge()
	}
	w.parked, w.resigned = true, false
	p.unlock()
	<-w.wakeup
	p.lock()
}

// glance reads what has arrived, if nobody else is reading. It drops the lock.
func (p *port) glance() {
	if p.reader == nil && p.err == nil && p.info.Direct {
		p.read(&p.errand, false)
	}
}

// read takes the vacant role for one batch. It drops the lock.
func (p *port) read(w *waiter, wait bool) {
	if wait {
		p.acknowledge()
	}
	p.reader, p.handoverAt = w, rc.Never
	p.unlock()
	arrivals, err := p.link.Receive(wait)
	p.lock()

	for i := 0; i < len(arrivals) && p.err == nil; i++ {
		p.input(&arrivals[i])
	}
	if err != nil {
		p.shutDown(err)
	}
	// The role is held until here, so that nobody is woken to fill it, but
	// under another name, since w needs no interrupting.
	p.reader, p.served = &p.errand, false
	p.settle()
	w.resigned = wait && p.info.Direct && p.served && p.favourite != w && p.now >= p.crowdedUntil
	p.reader, p.served = nil, false
	p.vacate()
}

// pump reads the port whenever nobody else will, until it shuts down.
func (p *port) pump() {
	p.lock()
	defer p.unlock()
	for p.err == nil {
		p.await(&p.pumper)
	}
}

// owe notes that q is putting something off.
func (p *port) owe(q *qp) {
	if !q.owing {
		q.owing = true
		p.owing = append(p.owing, q)
	}
	p.ackAt = min(p.ackAt, p.now+rc.MaxAckDelay)
}

// acknowledge sends what has been put off, and nothing has taken along.
func (p *port) acknowledge() {
	for i, q := range p.owing {
		q.rc.SendDelayed(p.now)
		q.owing, p.owing[i] = false, nil
	}
	p.owing, p.ackAt = p.owing[:0], rc.Never
}
