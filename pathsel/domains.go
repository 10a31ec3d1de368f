package pathsel

import (
	"cmp"
	"slices"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// sides is the number of values of qos.Side.
const sides = 3

// slots is a set of slots. A slot is one kind of failure domain on one side of a
// path, such as the remote port.
type slots uint64

// slot returns the bit for a side and for an index into domains.kinds.
func slot(kind int, side qos.Side) slots { return 1 << (kind*sides + int(side%sides)) }

// domains holds some kinds of failure domain, and the components of those kinds on
// each of a list of paths. Components are numbered, so that their names are read
// only once.
type domains struct {
	kinds []qos.Domains
	// ids[start[i]:start[i+1]] are the components of path i, each once.
	ids   []int32
	start []int
	// components holds the different components, by id.
	components []*qos.Component
	// known[i] holds the slots in which path i's components are known.
	known []slots
	// required holds the slots that must be known before a path can count as disjoint
	// from another.
	required slots
}

// newDomains indexes the paths' components of the kinds in set. Ports and devices must
// be known at both ends of a path. Any other kind must be known at each end where some
// path is labelled with it, or in the fabric if no path is.
func newDomains(set qos.Domains, paths []provider.Path) *domains {
	d := &domains{kinds: set.Kinds(), start: make([]int, len(paths)+1), known: make([]slots, len(paths))}
	if len(d.kinds) == 0 || len(paths) == 0 {
		return d
	}
	d.numberComponents(paths)
	var labelled slots
	for _, known := range d.known {
		labelled |= known
	}
	for k, kind := range d.kinds {
		ends, fabric := slot(k, qos.Local)|slot(k, qos.Remote), slot(k, qos.Fabric)
		if perHost(kind) {
			d.required |= ends
			continue
		}
		d.required |= cmp.Or(labelled&ends, fabric)
		// A fabric that reports its switches includes those at both ends. Its cables do not
		// stand in for labels, by which an operator may mean something else, such as a duct.
		for i, known := range d.known {
			tracedCables := kind == qos.Cable && len(paths[i].Limits) > 0
			if known&fabric != 0 && !tracedCables {
				d.known[i] |= ends
			}
		}
	}
	return d
}

// perHost reports whether components of a kind are named separately by each host.
func perHost(kind qos.Domains) bool { return kind == qos.Port || kind == qos.Device }

// numberComponents fills in ids, start, components and known.
func (d *domains) numberComponents(paths []provider.Path) {
	names := make([]map[string]int32, len(d.kinds)*sides) // for each slot, the id of each name
	for i := range names {
		names[i] = make(map[string]int32)
	}
	isPerHost := make([]bool, len(d.kinds))
	for k, kind := range d.kinds {
		isPerHost[k] = perHost(kind)
	}
	d.ids = make([]int32, 0, len(paths)*min(len(paths[0].Components), 16))
	var lastUser []int // for each id, the last path that had it
	for i := range paths {
		for j := range paths[i].Components {
			c := &paths[i].Components[j]
			k := slices.Index(d.kinds, c.Kind)
			if k < 0 {
				continue
			}
			// A gateway does not make its slot known: it is one of an unknown number of switches.
			if isPerHost[k] || c.Side == qos.Fabric || c.Source == qos.Configured {
				d.known[i] |= slot(k, c.Side)
			}
			side := qos.Fabric
			if isPerHost[k] {
				side = c.Side % sides
			}
			byName := names[k*sides+int(side)]
			id, seen := byName[c.Name]
			if !seen {
				id = int32(len(lastUser))
				byName[c.Name] = id
				lastUser = append(lastUser, -1)
				d.components = append(d.components, c)
			}
			if lastUser[id] != i {
				lastUser[id] = i
				d.ids = append(d.ids, id)
			}
		}
		d.start[i+1] = len(d.ids)
	}
}

// componentsOf returns the ids of c's components.
func (d *domains) componentsOf(c *candidate) []int32 {
	return d.ids[d.start[c.order]:d.start[c.order+1]]
}

// unknown returns the required slots that are not known for c.
func (d *domains) unknown(c *candidate) slots { return d.required &^ d.known[c.order] }

// shared returns the components in cs that are of d's kinds and that p also depends on.
func (d *domains) shared(cs []qos.Component, p *provider.Path) []qos.Component {
	var both []qos.Component
	for _, c := range cs {
		same := func(other qos.Component) bool { return other.Name == c.Name && other.Identity() == c.Identity() }
		if slices.Contains(d.kinds, c.Kind) && slices.ContainsFunc(p.Components, same) && !slices.ContainsFunc(both, same) {
			both = append(both, c)
		}
	}
	return both
}

// Shared returns the components that all the paths depend on: their known single
// points of failure.
func Shared(paths ...provider.Path) []qos.Component {
	if len(paths) == 0 {
		return nil
	}
	var d domains
	common := paths[0].Components
	for _, c := range common {
		d.kinds = append(d.kinds, c.Kind)
	}
	for i := range paths {
		common = d.shared(common, &paths[i])
	}
	return common
}

// maybeSameListener reports whether two paths may lead to the same listener.
func maybeSameListener(a, b *provider.Path) bool {
	return a.Listener == b.Listener || a.Listener == 0 || b.Listener == 0
}
