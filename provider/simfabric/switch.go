package simfabric

import (
	"slices"
)

// maxPorts is the most ports on a switch or a device, as on InfiniBand.
const maxPorts = 254

// A Switch forwards packets by a shortest route. Among equal routes it chooses
// by destination LID on InfiniBand, and by addresses and flow label on Ethernet.
type Switch struct {
	f    *Fabric
	name string
	guid uint64
	lid  uint16
	// outbound holds the directions that leave the switch. Port n has index n-1.
	outbound  []*Direction
	cut, down bool
	// nextHops caches the result of routes. It is nil when it is out of date.
	nextHops map[*Switch][]*Direction
}

// Switch returns the switch with the given name. It adds the switch if there is
// none.
func (f *Fabric) Switch(name string) *Switch {
	f.mu.Lock()
	defer f.mu.Unlock()
	if i := slices.IndexFunc(f.switches, func(s *Switch) bool { return s.name == name }); i >= 0 {
		return f.switches[i]
	}
	s := &Switch{f: f, name: name, guid: f.newGUID(), lid: f.newLIDs(1)}
	f.switches = append(f.switches, s)
	return s
}

// Connect adds a link between two switches.
func (f *Fabric) Connect(a, b *Switch) (l *Link) {
	check(a != b, "a link from switch %q to itself", a.name)
	f.change(func() { l = f.newLink(a, b) })
	return l
}

// Links returns all links, in the order that they were added.
func (f *Fabric) Links() []*Link { return slices.Clone(readLocked(f, &f.links)) }

// String returns the switch's name.
func (s *Switch) String() string { return s.name }

func (s *Switch) working() bool { return !s.down }

// LinkTo returns the first link between the switch and n, or nil.
func (s *Switch) LinkTo(n Node) *Link {
	for _, d := range readLocked(s.f, &s.outbound) {
		if d.to == n {
			return d.link
		}
	}
	return nil
}

// Cut makes the switch drop every packet. Its links stay up, and routes go on
// using it until [Fabric.Reroute].
func (s *Switch) Cut() { s.f.locked(func() { s.cut = true }) }

// Mend undoes Cut.
func (s *Switch) Mend() { s.f.change(func() { s.cut = false }) }

// Down turns the switch off, which takes down all of its links.
func (s *Switch) Down() { s.f.change(func() { s.down = true }) }

// Up undoes Down.
func (s *Switch) Up() { s.f.change(func() { s.down = false }) }
