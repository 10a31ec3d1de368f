package transfer

import (
	"cmp"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A RailState is the state of a slot. The public package describes the states.
type RailState string

// The states.
const (
	Up      RailState = "up"
	Suspect RailState = "suspect"
	Down    RailState = "down"
)

// Counters count what has happened to a slot, over all its rails.
type Counters struct {
	BytesWritten, BytesRead, BytesResent int64
	Dials                                int
}

func (c *Counters) count(right verbs.Access, s span) {
	if right == verbs.RemoteWrite {
		c.BytesWritten += int64(s.bytes)
	} else {
		c.BytesRead += int64(s.bytes)
	}
	if s.resent {
		c.BytesResent += int64(s.bytes)
	}
}

// A RailStatus describes one slot.
type RailStatus struct {
	Path    provider.Path
	State   RailState
	Err     error
	Latency time.Duration
	Rate    qos.Rate
	Counters
}

func (s *slot) state() RailState {
	switch {
	case s.rail == nil:
		return Down
	case !s.control.State.Works():
		return Suspect
	}
	return Up
}

func (p *peer) statusLocked(s *slot) RailStatus {
	status := RailStatus{Path: p.pathOfLocked(s), State: s.state(), Err: s.err, Counters: s.Counters}
	if !s.control.State.Works() {
		status.Err = cmp.Or(s.control.Err, s.err)
	}
	if r := s.rail; r != nil {
		status.Latency = r.meter.roundTrip
		if r.meter.measured {
			status.Rate = qos.Rate(r.meter.rate * 8)
		}
	}
	return status
}

// reportLocked queues an event if the state of s has changed, or its first dial has failed.
func (p *peer) reportLocked(s *slot) {
	isNew := s.reported == "" && s.rail == nil && s.err == nil
	if state := s.state(); state != s.reported && !isNew {
		s.reported = state
		p.notifyLocked(s)
	}
}

// notifyLocked queues an event for s, unless this end has closed the peer.
func (p *peer) notifyLocked(s *slot) {
	if events := p.node.events; events != nil && !p.hasLeft {
		events.Push(p.statusLocked(s))
	}
}

// Stats describe a node.
type Stats struct {
	Leases, Peers, QueuedBlocks int
	Cutoffs                     int64
	Rails                       []RailStatus
}

// Stats returns the node's counters.
func (n *Node) Stats() Stats {
	o := &n.owner
	o.mu.Lock()
	stats := Stats{Leases: len(o.leases), Peers: len(o.admitted), Cutoffs: o.cutoffs, QueuedBlocks: int(n.queued.Load())}
	o.mu.Unlock()
	for _, p := range n.listPeers() {
		p.mu.Lock()
		for _, s := range p.slots {
			if p.err == nil {
				stats.Rails = append(stats.Rails, p.statusLocked(s))
			}
		}
		p.mu.Unlock()
	}
	slices.SortStableFunc(stats.Rails, func(a, b RailStatus) int { return a.Path.Remote.Compare(b.Path.Remote) })
	return stats
}
