package transfer

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file gives up a rail, and has its slices posted again.
//
// Closing this end stops a Read, whose bytes land here. But the network may hold a Write for any
// time. If another rail repeated it, the transfer could finish and the pages be written anew before
// the first copy landed. So a Write waits until the owner has closed its end too.

// resendsWithoutFence is set by the test that shows what the fence is for.
var resendsWithoutFence bool

var (
	errFencedByOwner = fmt.Errorf("%w: the owner has closed the rail", verbs.ErrDisconnected)
	errPathReplaced  = errors.New("its path has been dialed again")
	errCancelled     = errors.New("it held up a transfer that was cancelled")
)

// abandonLocked has r closed by its goroutine, if there is an r and a cause.
func (p *peer) abandonLocked(r *rail, cause error) {
	if r != nil && r.err == nil && cause != nil {
		r.err = cause
		r.qp.Interrupt()
	}
}

func (p *peer) abandonRailsOfLocked(t *transfer) {
	for r := range p.openRailsLocked {
		for i := range r.slices.Len() {
			if r.slices.At(i).transfer == t {
				p.abandonLocked(r, errCancelled)
			}
		}
	}
}

// openRailsLocked yields the rails that have not been abandoned.
func (p *peer) openRailsLocked(yield func(*rail) bool) {
	for _, s := range p.slots {
		if s.rail != nil && s.rail.err == nil && !yield(s.rail) {
			return
		}
	}
}

// railClosed follows the closing of this end of r, and returns the cause.
func (p *peer) railClosed(r *rail) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	r.slot.rail = nil
	waits := !r.fenced && !resendsWithoutFence
	if waits {
		// This comes before any release, so the owner does not take a lease back while it can be read.
		p.out.send(header{kind: kindFence, id: r.id}, nil)
		p.fencing[r.id] = r
	}
	for range r.slices.Len() {
		s := r.slices.Pop()
		if waits && s.transfer.right == verbs.RemoteWrite {
			s.transfer.unfenced++
			r.slices.Push(s)
		} else {
			p.resendLocked(s)
		}
		p.unpostLocked(s.transfer)
	}
	p.wakeRailsLocked()
	return r.err
}

// fencedLocked handles the news that the owner has closed its end of the rail id.
func (p *peer) fencedLocked(id uint64) {
	for _, s := range p.slots {
		switch {
		case s.rail != nil && s.rail.id == id:
			s.rail.fenced = true
			p.abandonLocked(s.rail, errFencedByOwner)
		case s.dialing == id:
			s.fencedEarly = true
		}
	}
	r := p.fencing[id]
	delete(p.fencing, id)
	for r != nil && r.slices.Len() > 0 {
		s := r.slices.Pop()
		s.transfer.unfenced--
		p.resendLocked(s)
		p.advanceLocked(s.transfer)
	}
	p.wakeRailsLocked()
}

func (p *peer) resendLocked(s slice) {
	s.resent = true
	p.queueLocked(s.transfer, s.span)
}

// followPaths acts on what the control stream now says of its paths.
func (p *peer) followPaths() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.slots == nil || p.err != nil {
		return
	}
	for i, status := range p.stream.paths() {
		s := p.slots[i]
		if status.Rejoins != s.control.Rejoins {
			p.abandonLocked(s.rail, errPathReplaced) // whatever broke the stream's connection may have broken it too
		}
		s.control = status
		p.reportLocked(s)
	}
	p.findSilentLocked(time.Now())
	p.changed.Broadcast()
	p.wakeRailsLocked()
}

// checkSoonLocked makes sure that checkRails will run.
func (p *peer) checkSoonLocked() {
	period := checkPeriod
	if len(p.slots) == 1 {
		period = p.node.config.Options.Timeout() / 16 // there is no other rail to hurry to
	}
	switch {
	case p.checking || p.err != nil:
	case p.checker == nil:
		p.checker = time.AfterFunc(period, p.checkRails)
	default:
		p.checker.Reset(period)
	}
	p.checking = true
}

// checkRails has the control stream probe the paths of the rails that are silent.
func (p *peer) checkRails() {
	p.mu.Lock()
	p.checking = false
	silent := p.findSilentLocked(time.Now())
	for r := range p.openRailsLocked {
		if r.slices.Len() > 0 {
			p.checkSoonLocked()
		}
	}
	p.wakeRailsLocked() // one that has left a slice to a quicker rail may now be the quicker
	p.mu.Unlock()
	for i, isSilent := range silent {
		if isSilent && p.stream.Multi != nil {
			p.stream.Multi.Check(i)
		}
	}
}

// findSilentLocked abandons the rails that have been silent for too long, and says which others are late.
func (p *peer) findSilentLocked(now time.Time) (late [maxRails]bool) {
	anyWorks := slices.ContainsFunc(p.slots, func(s *slot) bool { return s.control.State.Works() })
	for r := range p.openRailsLocked {
		s, roundTrip := r.slot, r.meter.roundTrip
		silence := now.Sub(r.meter.heardAt)
		if r.slices.Len() == 0 || silence < checkPeriod+2*roundTrip {
			continue
		}
		// On a slow link packets get through long before a slice does.
		silence = min(silence, r.qp.Delivery().SinceAck)
		// A rail can fail by itself, as when a switch sends it another way than the control stream.
		ownLimit := max(p.node.config.Options.Timeout()/4, 8*roundTrip) << min(s.failures, 3)
		pathFailed := anyWorks && !s.control.State.Works() && silence >= minSilence+2*roundTrip
		if pathFailed || silence >= ownLimit {
			p.abandonLocked(r, fmt.Errorf("%w: no answer for %v", verbs.ErrPeerLost, silence.Round(time.Millisecond)))
		}
		late[s.index] = silence >= checkPeriod+2*roundTrip
	}
	return late
}

// standing ranks the rails. Only those of the highest standing are given slices.
func (r *rail) standing() int {
	switch state := r.slot.control.State; {
	case !state.Works():
		return 0
	case state == multipath.Recovering && r.completed == 0:
		return 1 // a path that keeps failing would otherwise stall a transfer each time
	}
	return 2
}
