package transfer

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file takes leases back.
//
// An adapter's key covers a whole pool, and cannot be withdrawn for one lease. So each initiator
// that has opened the lease is asked to release it, which it does once its slices have finished.
// One that does not answer is cut off: its rails are closed, and it gets no new one until it has
// answered. Its other transfers then go on.

// A hold is the owner's record of a grant. owner.mu guards it.
type hold struct {
	session *session
	lease   *Lease
	grant   uint64
	// regions has the lease's region on the rail in each slot, if that is a software rail.
	regions [maxRails]railRegion
	// stopping means that the initiator has answered a revocation, and waits for its slices.
	stopping bool
	// overdue means that the session has been cut off until it releases the grant.
	overdue bool
}

type railRegion struct {
	rail *acceptedRail
	*verbs.Region
}

// Revoke returns once no peer reads or changes the lease's ranges.
func (l *Lease) Revoke() { l.pool.node.owner.revoke(l) }

func (o *owner) leasesOf(pools []*Pool) (leases []*Lease) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, p := range pools {
		leases = slices.AppendSeq(leases, maps.Keys(p.leases))
	}
	return leases
}

func (o *owner) revoke(leases ...*Lease) {
	holders := o.askToRelease(leases)
	if len(holders) == 0 {
		return
	}
	grace := revokeGrace
	for s := range holders {
		grace = max(grace, min(graceRoundTrips*s.stream.roundTrip(), o.node.config.Options.Timeout()))
	}
	if awaitEnd(leases, grace) {
		return
	}
	o.cutOff(leases, func(h *hold) bool { return !h.stopping })
	if !awaitEnd(leases, stoppingGraces*grace) {
		o.cutOff(leases, func(*hold) bool { return true })
	}
}

// awaitEnd reports whether all the leases have ended within limit.
func awaitEnd(leases []*Lease, limit time.Duration) bool {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for _, l := range leases {
		select {
		case <-l.ended:
		case <-timer.C:
			return false
		}
	}
	return true
}

// askToRelease marks the leases as revoked, and returns the sessions that have to be waited for.
func (o *owner) askToRelease(leases []*Lease) (holders map[*session]struct{}) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, l := range leases {
		asked := l.revoked
		l.revoked = true
		delete(o.leases, l.ticket.secret)
		if !asked && len(l.holds) == 0 {
			l.endLocked()
		}
		for h := range l.holds {
			if !asked {
				h.session.out.send(header{kind: kindRevoke, grant: h.grant}, nil)
			}
			if len(h.session.rails) == 0 {
				h.markOverdueLocked()
				h.dropLocked()
				continue
			}
			if holders == nil {
				holders = make(map[*session]struct{})
			}
			holders[h.session] = struct{}{}
		}
	}
	return holders
}

// cutOff drops the holds on the leases that are late, once it has closed their sessions' rails.
func (o *owner) cutOff(leases []*Lease, isLate func(*hold) bool) {
	var holds []*hold
	rails := make(map[*acceptedRail]struct{})
	o.mu.Lock()
	for _, l := range leases {
		for h := range l.holds {
			if !isLate(h) {
				continue
			}
			if h.session.overdue == 0 {
				o.cutoffs++
			}
			h.markOverdueLocked()
			holds = append(holds, h)
			for _, r := range h.session.rails {
				rails[r] = struct{}{}
			}
		}
	}
	o.mu.Unlock()

	closeRails(slices.Collect(maps.Keys(rails)))
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, h := range holds {
		h.dropLocked()
	}
}

// closeRails closes rails side by side, since an adapter takes a while for each.
func closeRails(rails []*acceptedRail) {
	var closing sync.WaitGroup
	for _, r := range rails {
		closing.Go(r.close)
	}
	closing.Wait()
}

func (h *hold) markOverdueLocked() {
	if !h.overdue {
		h.overdue = true
		h.session.overdue++
	}
}

// dropLocked takes h off its lease, since the session can no longer reach that.
func (h *hold) dropLocked() {
	l := h.lease
	if _, held := l.holds[h]; !held {
		return
	}
	delete(l.holds, h)
	for _, r := range h.regions {
		if r.Region != nil {
			_ = r.Close() // a software back end's never fails
		}
	}
	if l.revoked && len(l.holds) == 0 {
		l.endLocked()
	}
}

func (l *Lease) endLocked() {
	delete(l.pool.leases, l)
	close(l.ended)
}
