package simfabric

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// maxLabels bounds the flow labels that are tried in search of Ethernet routes.
const maxLabels = 256

// A source is where a path to a peer may start.
type source struct {
	port *Port
	addr netip.Addr
	rank int
}

// The ranks of sources.
const (
	rankSelf     = iota // it has the peer's address
	rankRouted          // a route leads to the peer
	rankWired           // one would if all links were up
	rankDown            // likewise, but its own is down
	rankIsolated        // it is on another rail
)

// sources returns the sources for q, best first. The first is not isolated,
// unless q names it.
func (s *stack) sources(q verbs.Query) ([]source, error) {
	f, remote := s.host.f, q.Remote.Addr()
	f.mu.Lock()
	defer f.mu.Unlock()
	dst := f.byAddr[remote]
	var all []source
	for _, p := range s.ports() {
		for _, addr := range p.addrs {
			if addr.BitLen() != remote.BitLen() || q.Local.IsValid() && q.Local != addr {
				continue
			}
			rank := rankIsolated
			switch {
			case dst == p:
				rank = rankSelf
			case dst == nil && !onLink(addr, remote), dst != nil && !wired(p, dst):
			case !p.link.lit:
				rank = rankDown
			default:
				rank = rankWired
				if dst != nil {
					if _, ok := trace(p, dst, 0); ok {
						rank = rankRouted
					}
				}
			}
			all = append(all, source{p, addr, rank})
		}
	}
	far := func(s source) int { return map[bool]int{false: 1}[onLink(s.addr, remote)] }
	slices.SortStableFunc(all, func(a, b source) int { return cmp.Or(a.rank-b.rank, far(a)-far(b)) })
	if len(all) == 0 || all[0].rank == rankIsolated && (dst == nil || !q.Local.IsValid()) {
		from := "the simulated host " + s.host.name
		if q.Local.IsValid() {
			from = fmt.Sprint(q.Local, " on ", from)
		}
		return nil, fmt.Errorf("%w leads from %s to %v", verbs.ErrNoDevice, from, remote)
	}
	return all, nil
}

// onLink reports whether two addresses share a /24, or a /64.
func onLink(a, b netip.Addr) bool {
	bits := 64
	if a.Is4() {
		bits = 24
	}
	return netip.PrefixFrom(a, bits).Contains(b)
}

func (s source) path(remote netip.AddrPort) provider.Path {
	p := s.port.end()
	p.Local, p.Remote = s.addr, remote
	return p
}

// end returns a path that has only its local end.
func (p *Port) end() provider.Path {
	path := provider.Path{Device: p.device.name, Port: p.number, Interface: p.iface}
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
	best, f := sources[0], s.host.f
	if f.cfg.Kind == InfiniBand { // where the rest is for the administrator to say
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
		all, err = append(all, paths...), cmp.Or(err, failure)
	}
	if len(all) == 0 || ctx.Err() != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return all, nil
}

// ethernetPaths returns a path for each route, with a flow label that takes it.
func (s source) ethernetPaths(remote netip.AddrPort) (paths []provider.Path) {
	f := s.port.f
	f.mu.Lock()
	defer f.mu.Unlock()
	labels := 1
	if s.rank == rankRouted && f.byAddr[remote.Addr()] != nil && f.byAddr[remote.Addr()].leaf != s.port.leaf {
		labels = maxLabels
	}
	var seen [][]*Direction
	for label := range uint32(labels) {
		r := softib.Route{Addr: remote.Addr(), FlowLabel: label}
		_, there, _, ok := s.port.roundTrip(s.addr, r)
		if slices.ContainsFunc(seen, func(way []*Direction) bool { return slices.Equal(way, there) }) {
			continue
		}
		seen = append(seen, there)
		p := s.port.describe(s.addr, r)
		p.Local, p.Remote, p.FlowLabel = s.addr, remote, label
		if !ok {
			p.Reachable = qos.Figure[bool]{Source: qos.Reported}
			p.Err = fmt.Errorf("%w: no working links lead there", verbs.ErrUnreachable)
		}
		paths = append(paths, p)
	}
	return paths
}

func (s source) subnetPaths(ctx context.Context, q verbs.Query) ([]provider.Path, error) {
	dst, err := s.port.lookUp(ctx, q.Remote.Addr())
	if err != nil {
		return nil, verbs.AtStage(verbs.StageAddress, err)
	}
	client, err := s.port.administrator()
	if err != nil {
		return nil, err
	}
	paths, err := client.Paths(ctx, s.path(q.Remote), s.port.query(dst, q.Remote, q.Class))
	for i, p := range paths {
		// Names are unique here, and easier to read than GUIDs.
		var switches []string
		for _, hop := range slices.Concat(p.InfiniBand.Forward, p.InfiniBand.Return) {
			switches = append(switches, hop.Name)
		}
		paths[i].Components = components(s.port, dst, switches)
	}
	return paths, verbs.AtStage(verbs.StageRoute, err)
}

func (p *Port) query(dst *Port, remote netip.AddrPort, class qos.Class) sa.Query {
	return sa.Query{Source: p.gid, Destination: dst.gid, ServiceID: sa.ServiceID(remote.Port()), QoSClass: class.QoSClass()}
}

// checkPath says whether an InfiniBand path that was listed earlier still
// exists, without asking the administrator.
func (p *Port) checkPath(path provider.Path) error {
	f, want := p.f, path.InfiniBand
	f.mu.Lock()
	defer f.mu.Unlock()
	dst := f.owner(want.DestinationLID)
	if f.owner(want.SourceLID) != p || dst == nil || dst != f.byAddr[path.Remote.Addr()] {
		return fmt.Errorf("%w: LIDs %d and %d no longer join %v to %v; list the paths again",
			verbs.ErrStalePath, want.SourceLID, want.DestinationLID, path.Local, path.Remote.Addr())
	}
	_, there, back, ok := p.roundTrip(path.Local, softib.Route{LocalLID: want.SourceLID, RemoteLID: want.DestinationLID})
	same := func(listed []provider.Hop, way []*Direction) bool {
		return listed == nil || slices.EqualFunc(listed, hops(way), func(a, b provider.Hop) bool { return a.GUID == b.GUID && a.Out == b.Out })
	}
	if !ok || !same(want.Forward, there) || !same(want.Return, back) {
		return fmt.Errorf("%w: the routes between LIDs %d and %d have changed or gone; list the paths again",
			verbs.ErrStalePath, want.SourceLID, want.DestinationLID)
	}
	return nil
}

// roundTrip returns where a route from p leads, if anywhere, the ways there and
// back, and whether both exist.
func (p *Port) roundTrip(source netip.Addr, r softib.Route) (dst *Port, there, back []*Direction, ok bool) {
	f := p.f
	if dst = f.destination(r); dst == nil {
		return nil, nil, nil, false
	}
	there, ok = trace(p, dst, f.pick(source, r))
	back, okBack := trace(dst, p, f.pick(r.Addr, softib.Route{Addr: source, RemoteLID: r.LocalLID, FlowLabel: r.FlowLabel}))
	return dst, there, back, ok && okBack
}

// describe returns the path that a route from p takes now.
func (p *Port) describe(source netip.Addr, r softib.Route) provider.Path {
	dst, there, back, ok := p.roundTrip(source, r)
	path := p.end()
	mtu, rate := p.link.mtu, p.link.rate
	var switches []string
	for _, d := range slices.Concat(there, back) {
		mtu, rate = min(mtu, d.link.mtu), min(rate, d.link.rate)
		if s, ok := d.to.(*Switch); ok {
			switches = append(switches, s.name)
		}
	}
	path.Components = components(p, dst, switches)
	path.MTU = qos.Figure[int]{Value: mtu, Source: qos.Reported}
	if ok {
		path.Bandwidth = qos.Figure[qos.Rate]{Value: rate, Source: qos.Reported}
	}
	if p.f.cfg.Kind == InfiniBand {
		path.InfiniBand = &provider.InfiniBandPath{
			SourceGID: p.gid, DestinationGID: r.Addr, SourceLID: r.LocalLID, DestinationLID: r.RemoteLID,
			PartitionKey: ib.DefaultPKey, ServiceLevel: r.ServiceLevel, MTU: mtu, PacketLifetime: packetLifetime,
		}
		if details := path.InfiniBand; ok {
			details.DestinationGID, details.Forward, details.Return, details.Rate = dst.gid, hops(there), hops(back), p.link.rate
			for _, hop := range details.Forward {
				details.Rate = min(details.Rate, hop.Rate)
			}
		}
	}
	return path
}

func hops(way []*Direction) []provider.Hop {
	list := []provider.Hop{}
	for i := 1; i < len(way); i++ {
		s := way[i].from.(*Switch)
		list = append(list, provider.Hop{GUID: s.guid, Name: s.name, In: way[i-1].in, Out: way[i].out, Rate: way[i].link.rate})
	}
	return list
}

// components lists what a path depends on. dst is nil if it is unknown.
func components(src, dst *Port, switches []string) (list []qos.Component) {
	add := func(kind qos.Domains, side qos.Side, name string) {
		if c := (qos.Component{Kind: kind, Side: side, Name: name, Source: qos.Reported}); !slices.Contains(list, c) {
			list = append(list, c)
		}
	}
	add(qos.Port, qos.Local, src.String())
	add(qos.Device, qos.Local, src.device.String())
	for _, name := range switches {
		add(qos.Switch, qos.Fabric, name)
	}
	if dst != nil {
		add(qos.Port, qos.Remote, dst.String())
		add(qos.Device, qos.Remote, dst.device.String())
	}
	return list
}
