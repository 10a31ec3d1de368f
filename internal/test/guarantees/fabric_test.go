package guarantees

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

const linkDelay = 20 * time.Microsecond

// A fabric is a random simulated network in which host a dials host b, with the test's
// own record of what was built.
type fabric struct {
	*simfabric.Fabric
	config     simfabric.Config
	a, b       *simfabric.Host
	random     *rand.Rand
	speeds     []int64 // in Gb/s
	edges      []*edge
	lanes      []lane
	components []*component
	switches   map[*simfabric.Switch]*component
}

// A lane is one direction of a cable. What crosses it also crosses the edges, and
// depends on the components.
type lane struct {
	*simfabric.Direction
	edges      []*edge
	components []*component
}

// A component is something that can fail.
type component struct {
	kind qos.Domains
	name string
	// faults are the ways in which it can.
	faults []fault
}

type fault struct {
	name     string
	do, undo func()
}

// newFabric builds one to three levels of switches. Not every port reaches every other.
func newFabric(seed uint64) *fabric {
	r := rand.New(rand.NewPCG(seed, 0))
	config := simfabric.Config{Seed: seed, Faults: simfabric.Faults{Delay: linkDelay}}
	if seed%2 == 1 {
		config.Kind = simfabric.InfiniBand
		config.LMC = pick(r, 0, 1, 1, 2)
	}
	f := &fabric{Fabric: simfabric.New(config), config: config, random: r}
	f.switches = map[*simfabric.Switch]*component{}
	f.speeds = pick(r, []int64{100}, []int64{40, 100}, []int64{25, 40, 56, 100, 200})

	levels := 1 + r.IntN(3)
	leaves := f.addSwitches("leaf", min(levels, 2)+r.IntN(3))
	below := leaves
	for _, name := range []string{"spine", "core"}[:levels-1] {
		above := f.addSwitches(name, 1+r.IntN(3))
		for _, s := range below {
			// With fewer cables, more routes have to reach the top level.
			for range 1 + r.IntN(5-levels) {
				f.connect(s, pick(r, above...))
			}
		}
		below = above
	}
	if levels == 1 && len(leaves) > 1 {
		for range r.IntN(3) {
			f.connect(leaves[0], leaves[1])
		}
	}

	leavesOfA, leavesOfB := leaves, leaves
	if levels > 1 && r.IntN(4) > 0 {
		leavesOfA, leavesOfB = leaves[:len(leaves)/2], leaves[len(leaves)/2:]
	}
	f.a = f.addHost("a", leavesOfA)
	f.b = f.addHost("b", leavesOfB)
	return f
}

func (f *fabric) addComponent(kind qos.Domains, name string, faults ...fault) *component {
	c := &component{kind, name, faults}
	f.components = append(f.components, c)
	return c
}

func (f *fabric) addEdge(from, to string, gbps int64) *edge {
	e := &edge{from: from, to: to, gbps: gbps}
	f.edges = append(f.edges, e)
	return e
}

func (f *fabric) addSwitches(level string, n int) []*simfabric.Switch {
	var switches []*simfabric.Switch
	for i := range n {
		s := f.Switch(fmt.Sprint(level, i+1))
		f.switches[s] = f.addComponent(qos.Switch, s.String(), fault{"cut", s.Cut, s.Mend}, fault{"down", s.Down, s.Up})
		switches = append(switches, s)
	}
	return switches
}

func linkFaults(l *simfabric.Link, end simfabric.Node) []fault {
	from, to := l.From(end), l.To(end)
	return []fault{
		{"cut", l.Cut, l.Mend},
		{"down", l.Down, l.Up},
		{"cut from " + end.String(), from.Cut, from.Mend},
		{"cut towards " + end.String(), to.Cut, to.Mend},
	}
}

// addCable gives a link a speed, and records it. It returns the lanes from x and to x.
func (f *fabric) addCable(l *simfabric.Link, x, y simfabric.Node, ends ...*component) (out, in lane) {
	gbps := pick(f.random, f.speeds...)
	l.SetRate(qos.Rate(gbps) * qos.Gbps)
	name := fmt.Sprintf("%d, %v to %v at %d Gb/s", len(f.Links()), x, y, gbps)
	ends = append(ends, f.addComponent(qos.Cable, name, linkFaults(l, x)...))
	out = lane{l.From(x), []*edge{f.addEdge(x.String(), y.String(), gbps)}, ends}
	in = lane{l.To(x), []*edge{f.addEdge(y.String(), x.String(), gbps)}, ends}
	out.edges[0].cable, in.edges[0].cable = true, true
	return out, in
}

func (f *fabric) connect(x, y *simfabric.Switch) {
	out, in := f.addCable(f.Connect(x, y), x, y, f.switches[x], f.switches[y])
	f.lanes = append(f.lanes, out, in)
}

// addHost adds a host with one to four ports.
func (f *fabric) addHost(name string, leaves []*simfabric.Switch) *simfabric.Host {
	h := f.Host(name)
	for left := pick(f.random, 1, 2, 2, 2, 3, 3, 4, 4); left > 0; {
		ports := min(left, pick(f.random, 1, 1, 2, 2, 4))
		f.addDevice(h, ports, leaves)
		left -= ports
	}
	return h
}

func (f *fabric) addDevice(h *simfabric.Host, ports int, leaves []*simfabric.Switch) {
	const unlimited = 10000
	d := h.AddDevice()
	var links []*simfabric.Link
	onEachLink := func(do func(*simfabric.Link)) func() {
		return func() {
			for _, l := range links {
				do(l)
			}
		}
	}
	device := f.addComponent(qos.Device, d.String(),
		fault{"cut", onEachLink((*simfabric.Link).Cut), onEachLink((*simfabric.Link).Mend)},
		fault{"removed", d.Remove, d.Restore})
	busRate := pick[int64](f.random, unlimited, unlimited, 63, 126, 252)
	if busRate != unlimited {
		d.SetPCIeRate(qos.Rate(busRate) * qos.Gbps)
		device.name += fmt.Sprintf(" at %d Gb/s", busRate)
	}
	busOut, busIn := f.addEdge(h.String(), d.String(), busRate), f.addEdge(d.String(), h.String(), busRate)

	for range ports {
		s := pick(f.random, leaves...)
		p := d.AddPort(s)
		links = append(links, p.Link())
		port := f.addComponent(qos.Port, p.String(), linkFaults(p.Link(), p)...)
		out, in := f.addCable(p.Link(), p, s, device, port, f.switches[s])
		out.edges = append(out.edges, busOut, f.addEdge(d.String(), p.String(), unlimited))
		in.edges = append(in.edges, busIn, f.addEdge(p.String(), d.String(), unlimited))
		f.lanes = append(f.lanes, out, in)
	}
}

// componentsOf returns all the components of the given kinds.
func (f *fabric) componentsOf(kinds qos.Domains) []*component {
	return slices.DeleteFunc(slices.Clone(f.components), func(c *component) bool { return !kinds.Has(c.kind) })
}

func (f *fabric) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%v fabric with an LMC of %d", f.config.Kind, f.config.LMC)
	for _, c := range f.componentsOf(qos.Cable.And(qos.Device)) {
		fmt.Fprintf(&b, "\n%v", c)
	}
	return b.String()
}

func (c *component) String() string { return string(c.kind) + " " + c.name }
