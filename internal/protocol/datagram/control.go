package datagram

import (
	"cmp"
	"slices"
	"time"
)

// Forget removes a peer, and shuts its link down in an orderly way.
func (t *Table) Forget(a *Addr) { t.forEachEntry(a, t.removeLocked) }

// Confirm records that the application knows its messages to reach a peer.
func (t *Table) Confirm(a *Addr) { t.forEachEntry(a, t.confirmLocked) }

// forEachEntry takes t.mu, and calls do for each entry of a. do may remove the entry.
func (t *Table) forEachEntry(a *Addr, do func(*peer)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return
	}
	for _, p := range slices.Clone(t.peers[a.remote]) {
		do(p)
	}
}

// SetProbing says whether a peer may be probed once it has answered. A peer that
// may not is never evicted, since it could not be resolved again.
func (t *Table) SetProbing(a *Addr, on bool) error {
	if a.portless() {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.Err(); err != nil {
		return err
	}
	now := time.Now()
	if _, err := t.outboundEntryLocked(a, now); err != nil {
		return err
	}
	for _, p := range t.peers[a.remote] {
		p.leaveLRU()
		p.probingOff = !on
		t.markUsedLocked(p, now)
		if !on && p.resolved && p.lostErr == nil {
			p.cancelProbe()
			p.wake()
		}
	}
	return nil
}

// State returns what is known of a peer, without sending it anything.
func (t *Table) State(a *Addr) (State, bool) {
	if a.portless() {
		return a.portlessState(), true
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.findLocked(a.remote, t.socketOfLocked(a))
	if p == nil || t.closed {
		return State{}, false
	}
	return p.state(), true
}

// portlessState returns the state of a peer that has no entry.
func (a *Addr) portlessState() State {
	clone := *a // so that a can stay on the stack of a caller that only writes
	return State{Addr: &clone, MaxSize: cmp.Or(a.replyTo.MTU, int(a.via.own.mtu)), QPN: a.replyTo.QPN}
}
