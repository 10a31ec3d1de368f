package simfabric

import (
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

// Reroute does what a subnet manager or a routing protocol eventually does after a
// failure: it routes round the links and switches that are cut, until they are
// mended. Where there are equal routes, it also moves all traffic to the next one.
// Hosts are told that paths have changed.
func (f *Fabric) Reroute() {
	f.change(func() {
		f.reroutes++
		for _, l := range f.links {
			l.avoided = true // updateRoutes clears this again on the links that work.
		}
		f.pathsChanged(samad.Notice{Trap: samad.TrapRepath})
	})
}

// updateRoutes recomputes the state of each link, discards routes that are out of
// date, and queues notifications of what changed.
func (f *Fabric) updateRoutes() {
	if f.closed {
		return
	}
	var changed []*Link
	for _, l := range f.links {
		out, back := &l.directions[0], &l.directions[1]
		hadCarrier, wasRouted := l.carrier, l.routed
		l.carrier = !l.down && out.from.working() && back.from.working()
		l.avoided = l.avoided && l.carrier && (out.blocked() || back.blocked())
		l.routed = l.carrier && !l.avoided
		if p, ok := out.from.(*Port); ok && l.carrier != hadCarrier {
			p.queueChange(verbs.Change{Kind: verbs.LinkChanged, Down: !l.carrier})
		}
		if l.routed != wasRouted {
			changed = append(changed, l)
		}
	}
	if len(changed) == 0 {
		return
	}
	for _, s := range f.switches {
		s.nextHops = nil
	}
	for _, l := range changed {
		f.announceLink(l)
	}
}

// announceLink queues the notifications for a link that has come up, gone down, or
// changed its rate or MTU.
func (f *Fabric) announceLink(l *Link) {
	p, atHost := l.directions[0].from.(*Port)
	switch {
	case !atHost:
		for i := range l.directions {
			f.pathsChanged(samad.Notice{Trap: samad.TrapLinkState, LID: l.directions[i].from.(*Switch).lid})
		}
	case f.cfg.Kind == Ethernet:
		// Ethernet has no traps, so only the link's own host is told.
		clear(p.neighbours)
		p.queueChange(verbs.Change{Kind: verbs.PathChanged})
	case l.routed:
		p.resetSAClient()
		f.queueTrap(samad.Notice{Trap: samad.TrapPortUp, GID: p.gid})
	default:
		f.queueTrap(samad.Notice{Trap: samad.TrapPortDown, GID: p.gid})
	}
}

// pathsChanged tells every host that paths have changed. On InfiniBand it does so
// with the trap n.
func (f *Fabric) pathsChanged(n samad.Notice) {
	if f.cfg.Kind == InfiniBand {
		f.queueTrap(n)
		return
	}
	for _, h := range f.hosts {
		h.queueChange(verbs.Change{Kind: verbs.PathChanged})
	}
}

// nextHop returns the direction in which s forwards a packet for dst, or nil if
// there is no route. hash chooses among equal routes, and rest is the hash for the
// next switch to use.
func (s *Switch) nextHop(dst *Port, hash int) (_ *Direction, rest int) {
	if !dst.link.routed {
		return nil, 0
	}
	if s == dst.leaf {
		return &dst.link.directions[1], hash
	}
	choices := dst.leaf.routes()[s]
	if len(choices) == 0 {
		return nil, 0
	}
	rest = hash
	if s.f.cfg.Kind == Ethernet {
		// Each Ethernet switch uses another part of the hash. InfiniBand switches
		// all use the whole of it, since their tables are indexed by the LID.
		rest /= len(choices)
	}
	return choices[(hash+s.f.reroutes)%len(choices)], rest
}

// routes returns, for each other switch, the first hops of its shortest routes to
// s. It finds them by a breadth-first search from s.
func (s *Switch) routes() map[*Switch][]*Direction {
	if s.nextHops != nil {
		return s.nextHops
	}
	s.nextHops = map[*Switch][]*Direction{}
	distance := map[*Switch]int{s: 0}
	for queue := []*Switch{s}; len(queue) > 0; queue = queue[1:] {
		near := queue[0]
		for _, d := range near.outbound {
			far, ok := d.to.(*Switch)
			if !ok || !d.link.routed {
				continue
			}
			if _, seen := distance[far]; !seen {
				distance[far] = distance[near] + 1
				queue = append(queue, far)
			}
			if distance[far] == distance[near]+1 {
				s.nextHops[far] = append(s.nextHops[far], d.link.To(near))
			}
		}
	}
	return s.nextHops
}

// trace returns the links that a packet with the given hash crosses from src to
// dst, and whether it gets there.
func trace(src, dst *Port, hash int) (route []*Direction, ok bool) {
	if src == dst {
		return nil, true
	}
	d := &src.link.directions[0]
	for d != nil && d.link.routed {
		route = append(route, d)
		if d.to == Node(dst) {
			return route, true
		}
		d, hash = d.to.(*Switch).nextHop(dst, hash)
	}
	return nil, false
}

// routed reports whether a route leads from src to dst.
func routed(src, dst *Port) bool {
	_, ok := trace(src, dst, 0)
	return ok
}

// wired reports whether links join two ports, whether or not those links work.
func wired(a, b *Port) bool {
	reached := map[*Switch]bool{a.leaf: true}
	for queue := []*Switch{a.leaf}; len(queue) > 0 && !reached[b.leaf]; queue = queue[1:] {
		for _, d := range queue[0].outbound {
			if s, ok := d.to.(*Switch); ok && !reached[s] {
				reached[s] = true
				queue = append(queue, s)
			}
		}
	}
	return reached[b.leaf]
}
