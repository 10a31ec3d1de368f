package pathsel

import (
	"bytes"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// undescribedNote is on a path whose far ports had to be assumed.
const undescribedNote = "the listener does not say which of its ports carry the path; " +
	"update it, or label its ports by their addresses"

// crossesInterfaces reports whether p leaves this host by its network interfaces.
func crossesInterfaces(p *provider.Path) bool {
	return steeringOf(p) != verbs.SteerNone && p.Local.IsValid() && !netinfo.IsOwn(p.Remote.Addr())
}

func steeringOf(p *provider.Path) verbs.Steering {
	return p.Provider.(verbs.Provider).Traits().Steering
}

// askFarEnd returns what the listener says of its end of p, or nil if it does not say.
func askFarEnd(c *probe.Client, p *provider.Path) (*probe.Description, error) {
	if !crossesInterfaces(p) {
		return nil, nil
	}
	host, err := netinfo.Look()
	if err != nil {
		// The listener's answer would lack what only this host can see.
		addNote(p, "the far end was not asked for its ports: %v", err)
		return nil, nil
	}
	d, ok, err := c.Describe(host.Sight(p.Local, p.Remote.Addr()))
	if !ok {
		return nil, err
	}
	return &d, nil
}

// An endFinder adds to the paths of one listing what they depend on at their two ends.
type endFinder struct {
	*survey
	// host is nil until a path needs it, and after hostErr.
	host    *netinfo.Host
	hostErr error
	// linkAddrs holds where this host sends the packets for the peer's addresses.
	linkAddrs map[netip.Addr]net.HardwareAddr
}

func (s *survey) newEndFinder(targets []*target) *endFinder {
	f := &endFinder{survey: s, linkAddrs: make(map[netip.Addr]net.HardwareAddr)}
	for _, t := range targets {
		for i := range t.paths {
			p := &t.paths[i]
			if !crossesInterfaces(p) {
				continue
			}
			if f.host == nil {
				f.host, f.hostErr = netinfo.Look()
			}
			if f.hostErr != nil {
				return f
			}
			if remote := p.Remote.Addr(); f.linkAddrs[remote] == nil {
				f.linkAddrs[remote] = f.host.Sight(p.Local, remote).LinkAddr
			}
		}
	}
	return f
}

// addEnds completes p. listed are the addresses of the listener that p leads to, and
// described is what that said on p itself, or nil.
func (f *endFinder) addEnds(p *provider.Path, listed []probe.Address, described *probe.Description) {
	far := addressIn(listed, p.Remote.Addr())
	lowerBandwidth(p, far.Rate)
	switch {
	case !crossesInterfaces(p):
		addComponents(p, far.Components...)
	case steeringOf(p) == verbs.SteerSubnet:
		// The subnet has described all but the far adapter.
		addComponents(p, far.Components...)
		if described != nil {
			addLimits(p, slices.DeleteFunc(described.Limits, func(l provider.Limit) bool {
				return l.Component.Kind != qos.Device
			}))
		}
	default:
		p.MiddleUnseen = true
		var seen verbs.Sighting
		if described != nil {
			seen = described.Seen
		}
		f.addNearEnd(p, seen)
		if described != nil {
			addEnd(p, qos.Remote, described.End)
		} else {
			f.assumeFarEnd(p, listed)
		}
		f.addAliases(p, listed)
		f.labelOtherPorts(p, listed)
	}
}

// addressIn returns what a listener says about one of its addresses, or the zero Address.
func addressIn(listed []probe.Address, addr netip.Addr) probe.Address {
	i := slices.IndexFunc(listed, func(a probe.Address) bool { return a.Addr == addr.WithZone("") })
	if i < 0 {
		return probe.Address{}
	}
	return listed[i]
}

func (f *endFinder) addNearEnd(p *provider.Path, seen verbs.Sighting) {
	end, err := verbs.End{}, f.hostErr
	if err == nil {
		end, err = f.host.End(netinfo.EndQuery{
			Local:     netip.AddrPortFrom(p.Local, 0),
			Peer:      p.Remote,
			Steering:  steeringOf(p),
			Interface: p.Interface,
			Seen:      seen,
			Labels:    f.Labels,
		})
	}
	isHardware := func(c qos.Component) bool { return perHost(c.Kind) && c.Source == qos.Reported }
	if !slices.ContainsFunc(end.Components, isHardware) && slices.ContainsFunc(p.Components, isHardware) {
		// The provider's list may be partial, and would then make the path look disjoint.
		p.Components = slices.DeleteFunc(slices.Clone(p.Components), isHardware)
		if err == nil {
			addNote(p, "some of its packets may cross an interface whose port is unknown")
		}
	}
	if err != nil {
		addNote(p, "the local ports are unknown: %v", err)
	}
	addEnd(p, qos.Local, end)
}

// addEnd adds what the host on one side has said of its end.
func addEnd(p *provider.Path, side qos.Side, end verbs.End) {
	addComponents(p, end.Components...)
	addLimits(p, end.Limits)
	for _, fix := range end.Fixes {
		runsOn := side
		if fix.Kind == verbs.FixNeighbour {
			runsOn = qos.Local + qos.Remote - side
		}
		remedy := provider.Remedy{Side: runsOn, Command: netinfo.Command(fix)}
		if remedy.Command != "" && !slices.Contains(p.Remedies, remedy) {
			p.Remedies = append(p.Remedies, remedy)
		}
	}
}

// addLimits adds those of limits that p does not have yet, and lowers its bandwidth to them.
func addLimits(p *provider.Path, limits []provider.Limit) {
	for _, l := range limits {
		same := func(other provider.Limit) bool { return other.Component == l.Component && other.Return == l.Return }
		if !slices.ContainsFunc(p.Limits, same) {
			p.Limits = append(p.Limits, l)
			lowerBandwidth(p, l.Rate.Value)
		}
	}
}

func lowerBandwidth(p *provider.Path, rate qos.Rate) {
	if rate > 0 && p.Bandwidth.Known() {
		p.Bandwidth.Value = min(p.Bandwidth.Value, rate)
	}
}

// assumeFarEnd stands in for a description. A listener answers a neighbour by some port that
// is in their subnet, and any other peer by whichever port its routes choose.
func (f *endFinder) assumeFarEnd(p *provider.Path, listed []probe.Address) {
	remote := p.Remote.Addr()
	own := addressIn(listed, remote)
	addAddress(p, own)
	if len(farPorts(own.Components)) == 0 || len(farPorts(f.labelsOn(remote))) > 0 || remote.Zone() != "" {
		return
	}
	var subnet netip.Prefix
	var isNeighbour bool
	if f.host != nil {
		subnet, isNeighbour = f.host.Subnet(p.Local, remote)
	}
	for _, a := range listed {
		if a.Addr.BitLen() == remote.BitLen() && (!isNeighbour || subnet.Contains(a.Addr)) {
			addAddress(p, a)
		}
	}
	if !unreachable(p) && len(farPorts(p.Components)) > len(farPorts(own.Components)) {
		addNote(p, undescribedNote)
	}
}

// addAddress makes p depend on all that one of the listener's addresses does.
func addAddress(p *provider.Path, a probe.Address) {
	addComponents(p, a.Components...)
	for _, port := range farPorts(a.Components) {
		if port.Source != qos.Reported {
			continue
		}
		var rate qos.Figure[qos.Rate]
		if a.Rate > 0 {
			rate = qos.Figure[qos.Rate]{Value: a.Rate, Source: qos.Reported}
		}
		addLimits(p, []provider.Limit{{Component: port, Rate: rate}, {Component: port, Return: true, Rate: rate}})
	}
}

func farPorts(components []qos.Component) []qos.Component {
	return slices.DeleteFunc(slices.Clone(components), func(c qos.Component) bool {
		return c.Kind != qos.Port || c.Side != qos.Remote
	})
}

// labelsOn returns the components of the labels that cover one of the peer's addresses.
func (f *endFinder) labelsOn(addr netip.Addr) []qos.Component {
	var components []qos.Component
	for _, l := range f.Labels {
		if part, ok := l.Component(qos.Remote, addr, ""); ok {
			components = append(components, part)
		}
	}
	return components
}

// addAliases makes p depend on all that the peer's other addresses do, if they resolve to
// the same link address as p's.
func (f *endFinder) addAliases(p *provider.Path, listed []probe.Address) {
	remote := p.Remote.Addr()
	linkAddr := f.linkAddrs[remote]
	if linkAddr == nil || len(farPorts(p.Components))+len(farPorts(f.labelsOn(remote))) == 0 {
		return
	}
	for _, other := range slices.SortedFunc(maps.Keys(f.linkAddrs), netip.Addr.Compare) {
		if other != remote && bytes.Equal(f.linkAddrs[other], linkAddr) {
			addAddress(p, addressIn(listed, other))
			addComponents(p, f.labelsOn(other)...)
		}
	}
}

// labelOtherPorts adds the labels of the listener's addresses whose ports p crosses
// besides those of its own address.
func (f *endFinder) labelOtherPorts(p *provider.Path, listed []probe.Address) {
	own := addressIn(listed, p.Remote.Addr()).Components
	isOther := func(port qos.Component) bool {
		return slices.Contains(p.Components, port) && !slices.Contains(own, port)
	}
	for _, a := range listed {
		if slices.ContainsFunc(farPorts(a.Components), isOther) {
			addComponents(p, f.labelsOn(a.Addr)...)
		}
	}
}
