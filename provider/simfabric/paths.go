package simfabric

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/topology/cabling"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// maxLabels bounds the flow labels that are tried in search of Ethernet routes.
const maxLabels = 256

// A source is a port and address from which a path to a peer may start.
type source struct {
	port *Port
	addr netip.Addr
	rank int
}

// The ranks of sources, from best to worst.
const (
	rankSelf     = iota // the port has the peer's address itself
	rankRouted          // a route leads to the peer
	rankWired           // a route would lead to the peer if all links were up
	rankDown            // as rankWired, but the port's own link is down
	rankIsolated        // the port is on another rail than the peer
)

// sources returns the sources for q, best first. It fails if the best is isolated,
// unless q names that source and some port has the peer's address. It takes the
// lock.
func (s *stack) sources(q verbs.Query) ([]source, error) {
	f := s.host.f
	remote := q.Remote.Addr()
	f.mu.Lock()
	defer f.mu.Unlock()
	dst := f.byAddr[remote]
	var all []source
	for _, p := range s.ports() {
		for _, addr := range p.addrs {
			if addr.BitLen() != remote.BitLen() || (q.Local.IsValid() && q.Local != addr) {
				continue
			}
			all = append(all, source{p, addr, rankSource(p, addr, dst, remote)})
		}
	}
	// Within a rank, an address on the peer's own IP subnet comes first.
	distance := func(s source) int {
		if onLink(s.addr, remote) {
			return 0
		}
		return 1
	}
	slices.SortStableFunc(all, func(a, b source) int { return cmp.Or(a.rank-b.rank, distance(a)-distance(b)) })
	allowIsolated := dst != nil && q.Local.IsValid()
	if len(all) == 0 || (all[0].rank == rankIsolated && !allowIsolated) {
		from := "the simulated host " + s.host.name
		if q.Local.IsValid() {
			from = fmt.Sprint(q.Local, " on ", from)
		}
		return nil, fmt.Errorf("%w leads from %s to %v", verbs.ErrNoDevice, from, remote)
	}
	return all, nil
}

// rankSource ranks the address addr of the port p as a source for reaching remote.
// dst is the port that has remote, or nil.
func rankSource(p *Port, addr netip.Addr, dst *Port, remote netip.Addr) int {
	switch {
	case dst == p:
		return rankSelf
	case dst == nil && !onLink(addr, remote):
		return rankIsolated
	case dst != nil && !wired(p, dst):
		return rankIsolated
	case !p.link.carrier:
		return rankDown
	case dst != nil && routed(p, dst):
		return rankRouted
	}
	return rankWired
}

// onLink reports whether two addresses share a /24, or a /64.
func onLink(a, b netip.Addr) bool {
	bits := 64
	if a.Is4() {
		bits = 24
	}
	return netip.PrefixFrom(a, bits).Contains(b)
}

// path takes the lock.
func (s source) path(remote netip.AddrPort) (p provider.Path) {
	s.port.f.locked(func() { p = s.port.localPath() })
	p.Local, p.Remote = s.addr, remote
	return p
}

// localPath returns a path in which only the local end is filled in.
func (p *Port) localPath() provider.Path {
	path := provider.Path{Device: p.device.name, Port: p.number, Interface: p.iface, NUMANode: p.device.node}
	if p.f.cfg.Kind == Ethernet {
		path.Ethernet = &provider.EthernetPath{Ports: []string{p.iface}, FlowLabels: true}
	}
	return path
}

func (s *stack) Route(_ context.Context, q verbs.Query) (provider.Path, error) {
	sources, err := s.sources(q)
	if err != nil {
		return provider.Path{}, err
	}
	best := sources[0]
	f := s.host.f
	if f.cfg.Kind == InfiniBand {
		// The rest of the path comes from the subnet administrator, when it is resolved.
		return best.path(q.Remote), nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	path := best.port.describe(best.addr, softib.Route{Addr: q.Remote.Addr()})
	path.Local, path.Remote = best.addr, q.Remote
	return path, nil
}

func (s *stack) Paths(ctx context.Context, q verbs.Query) ([]provider.Path, error) {
	sources, err := s.sources(q)
	if err != nil {
		return nil, err
	}
	var all []provider.Path
	for _, src := range sources {
		if s.host.f.cfg.Kind == Ethernet {
			all = append(all, src.ethernetPaths(q.Remote)...)
			continue
		}
		// As with an adapter, there is no path where the administrator has none.
		if src.rank > rankRouted && src != sources[0] {
			break
		}
		paths, failure := src.subnetPaths(ctx, q)
		all = append(all, paths...)
		err = cmp.Or(err, failure)
	}
	if len(all) == 0 || ctx.Err() != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return all, nil
}

// ethernetPaths returns a path for each distinct route, with a flow label that
// selects that route. It takes the lock.
func (s source) ethernetPaths(remote netip.AddrPort) (paths []provider.Path) {
	f := s.port.f
	f.mu.Lock()
	defer f.mu.Unlock()
	labels := 1
	// Two ports on one switch have only one route between them.
	if dst := f.byAddr[remote.Addr()]; s.rank == rankRouted && dst != nil && dst.leaf != s.port.leaf {
		labels = maxLabels
	}
	var seen [][]*Direction
	for label := range uint32(labels) {
		r := softib.Route{Addr: remote.Addr(), FlowLabel: label}
		_, forward, _, ok := s.port.roundTrip(s.addr, r)
		if slices.ContainsFunc(seen, func(route []*Direction) bool { return slices.Equal(route, forward) }) {
			continue
		}
		seen = append(seen, forward)
		p := s.port.describe(s.addr, r)
		p.Local, p.Remote = s.addr, remote
		p.FlowLabel = label
		if !ok {
			p.Reachable = qos.Figure[bool]{Source: qos.Reported}
			p.Err = fmt.Errorf("%w: no working links lead there", verbs.ErrUnreachable)
		}
		paths = append(paths, p)
	}
	return paths
}

// subnetPaths asks the subnet administrator for the paths. The caller must not
// hold the lock.
func (s source) subnetPaths(ctx context.Context, q verbs.Query) ([]provider.Path, error) {
	dst, err := s.port.resolveAddr(ctx, q.Remote.Addr())
	if err != nil {
		return nil, verbs.AtStage(verbs.StageAddress, err)
	}
	client, err := s.port.startSAClient()
	if err != nil {
		return nil, err
	}
	paths, err := client.Paths(ctx, s.path(q.Remote), s.port.saQuery(dst, q.Remote, q.Class))
	s.port.f.locked(func() {
		for i, p := range paths {
			paths[i].Bandwidth.Value = min(p.Bandwidth.Value, s.port.link.rate,
				s.port.f.lowerRates(p.InfiniBand.Forward), s.port.f.lowerRates(p.InfiniBand.Return))
			// Names are unique here, and easier to read than the GUIDs that the client has used.
			setLinks(&paths[i], s.port, dst, p.InfiniBand.Forward, p.InfiniBand.Return)
		}
	})
	return paths, verbs.AtStage(verbs.StageRoute, err)
}

// lowerRates lowers the rates of hops to those of their links, and returns the least. The
// subnet administrator can state only InfiniBand's standard rates, and so may overstate one.
func (f *Fabric) lowerRates(route []provider.Hop) qos.Rate {
	least := qos.Rate(math.MaxInt64)
	for i, hop := range route {
		at := slices.IndexFunc(f.switches, func(s *Switch) bool { return s.guid == hop.GUID })
		rate := f.switches[at].outbound[hop.Out-1].link.rate
		route[i].Rate = min(hop.Rate, rate)
		least = min(least, rate)
	}
	return least
}

func (p *Port) saQuery(dst *Port, remote netip.AddrPort, class qos.Class) sa.Query {
	return sa.Query{
		Source: p.gid, Destination: dst.gid,
		ServiceID: sa.ServiceID(remote.Port()), QoSClass: class.QoSClass(),
	}
}

// checkPath returns an error if an InfiniBand path that was listed earlier no
// longer exists. It does not ask the subnet administrator. It takes the lock.
func (p *Port) checkPath(path provider.Path) error {
	f := p.f
	want := path.InfiniBand
	f.mu.Lock()
	defer f.mu.Unlock()
	dst := f.portWithLID(want.DestinationLID)
	if f.portWithLID(want.SourceLID) != p || dst == nil || dst != f.byAddr[path.Remote.Addr()] {
		return fmt.Errorf("%w: LIDs %d and %d no longer join %v to %v; list the paths again",
			verbs.ErrStalePath, want.SourceLID, want.DestinationLID, path.Local, path.Remote.Addr())
	}
	route := softib.Route{LocalLID: want.SourceLID, RemoteLID: want.DestinationLID}
	_, forward, back, ok := p.roundTrip(path.Local, route)
	sameHop := func(a, b provider.Hop) bool { return a.GUID == b.GUID && a.Out == b.Out }
	same := func(listed []provider.Hop, route []*Direction) bool {
		return listed == nil || slices.EqualFunc(listed, hops(route), sameHop)
	}
	if !ok || !same(want.Forward, forward) || !same(want.Return, back) {
		return fmt.Errorf("%w: the routes between LIDs %d and %d have changed or gone; list the paths again",
			verbs.ErrStalePath, want.SourceLID, want.DestinationLID)
	}
	return nil
}

// roundTrip follows the route r from p. It returns the destination, if there is
// one, the links to it and back from it, and whether both routes exist.
func (p *Port) roundTrip(source netip.Addr, r softib.Route) (dst *Port, forward, back []*Direction, ok bool) {
	f := p.f
	dst = f.destination(r)
	if dst == nil {
		return nil, nil, nil, false
	}
	forward, ok = trace(p, dst, f.routeHash(source, r))
	reverse := softib.Route{Addr: source, RemoteLID: r.LocalLID, FlowLabel: r.FlowLabel}
	back, okBack := trace(dst, p, f.routeHash(r.Addr, reverse))
	return dst, forward, back, ok && okBack
}

// describe returns the path that a route from p takes now.
func (p *Port) describe(source netip.Addr, r softib.Route) provider.Path {
	dst, forward, back, ok := p.roundTrip(source, r)
	path := p.localPath()
	mtu, rate := p.link.mtu, p.link.rate
	for _, d := range slices.Concat(forward, back) {
		mtu = min(mtu, d.link.mtu)
		rate = min(rate, d.link.rate)
	}
	path.MTU = qos.Figure[int]{Value: mtu, Source: qos.Reported}
	if ok {
		path.Bandwidth = qos.Figure[qos.Rate]{Value: rate, Source: qos.Reported}
	}
	if p.f.cfg.Kind == InfiniBand {
		path.InfiniBand = &provider.InfiniBandPath{
			SourceGID: p.gid, DestinationGID: r.Addr, SourceLID: r.LocalLID, DestinationLID: r.RemoteLID,
			PartitionKey: ib.DefaultPKey, ServiceLevel: r.ServiceLevel, MTU: mtu, PacketLifetime: packetLifetime,
		}
		if ok {
			details := path.InfiniBand
			details.DestinationGID = dst.gid
			details.Forward, details.Return = hops(forward), hops(back)
			details.Rate = p.link.rate
			for _, hop := range details.Forward {
				details.Rate = min(details.Rate, hop.Rate)
			}
		}
	}
	if ok {
		setLinks(&path, p, dst, hops(forward), hops(back))
	} else {
		setLinks(&path, p, dst, nil, nil)
	}
	return path
}

// hops returns the switches between consecutive links. The result is never nil,
// which would mean that the route is unknown.
func hops(route []*Direction) []provider.Hop {
	list := []provider.Hop{}
	for i := 1; i < len(route); i++ {
		s := route[i].from.(*Switch)
		list = append(list, provider.Hop{
			GUID: s.guid, Name: s.name,
			In: route[i-1].inPort, Out: route[i].outPort, Rate: route[i].link.rate,
		})
	}
	return list
}

// setLinks sets what a path depends on and what limits it. dst is nil if it is unknown,
// and so are the routes.
func setLinks(path *provider.Path, src, dst *Port, forward, back []provider.Hop) {
	path.Components, path.Limits = nil, nil
	add := func(kind qos.Domains, side qos.Side, name string) qos.Component {
		c := qos.Component{Kind: kind, Side: side, Name: name, Source: qos.Reported}
		if !slices.Contains(path.Components, c) {
			path.Components = append(path.Components, c)
		}
		return c
	}
	local := cabling.End{Port: add(qos.Port, qos.Local, src.String()), Rate: src.link.rate}
	localDevice := add(qos.Device, qos.Local, src.device.String())
	for _, hop := range slices.Concat(forward, back) {
		add(qos.Switch, qos.Fabric, hop.Name)
	}
	path.MiddleUnseen = forward == nil
	if dst == nil {
		return
	}
	remote := cabling.End{Port: add(qos.Port, qos.Remote, dst.String()), Rate: dst.link.rate}
	remoteDevice := add(qos.Device, qos.Remote, dst.device.String())
	if forward == nil || src == dst {
		return
	}
	name := func(hop provider.Hop) string { return hop.Name }
	cabling.RoundTrip{Local: local, Remote: remote, Forward: forward, Return: back, SwitchName: name}.AddTo(path)
	cabling.AddHostLink(path, localDevice, src.device.pcieRate)
	cabling.AddHostLink(path, remoteDevice, dst.device.pcieRate)
}
