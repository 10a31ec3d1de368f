package sa

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/rdmaconn/rdmaconn/internal/topology/cabling"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A tracer follows routes through the switches' forwarding tables, asking only
// for the records on the way. It serves one listing of paths.
type tracer struct {
	c     *Client
	first samad.PathRecord // the first path of the listing
	// routes is keyed by the base LID of the sender and the destination LID.
	routes map[[2]uint16]route
	// links maps each end of a known link to its other end.
	links map[port]port
}

// A port is one end of a link.
type port struct {
	lid    uint16
	number uint8
}

// A route is the switches on the way to one LID, or the reason that they are unknown.
type route struct {
	hops []provider.Hop
	// first is the speed of the sender's link, or zero if that is unknown.
	first qos.Rate
	err   error
}

// rate returns the speed of the slowest link, or zero if that is unknown.
func (r route) rate() qos.Rate {
	slowest := r.first
	for _, h := range r.hops {
		slowest = min(slowest, h.Rate)
	}
	return slowest
}

func newTracer(c *Client, first samad.PathRecord) *tracer {
	return &tracer{c: c, first: first, routes: map[[2]uint16]route{}, links: map[port]port{}}
}

// describe adds its figures, routes and components to a path.
func (t *tracer) describe(ctx context.Context, p *provider.Path) {
	ib := p.InfiniBand
	// The record's rate includes the QoS policy's limit, but ignores the return route.
	p.MTU, p.Bandwidth = reported(ib.MTU), reported(ib.Rate)

	// All of a port's LIDs share one NodeRecord. Every path asks by the first path's
	// LIDs, so that the cache can answer.
	src, srcErr := t.node(ctx, t.first.SLID)
	dst, dstErr := t.node(ctx, t.first.DLID)
	err := cmp.Or(srcErr, dstErr)
	var local, remote qos.Component
	var forward, back route
	if err == nil {
		local, remote = addEnd(p, qos.Local, src), addEnd(p, qos.Remote, dst)
		forward = t.route(ctx, src, dst, ib.DestinationLID)
		back = t.route(ctx, dst, src, ib.SourceLID)
		err = cmp.Or(forward.err, back.err)
	}
	p.MiddleUnseen = err != nil
	if err != nil {
		// List no switches, since a partial list could make paths look disjoint.
		note := fmt.Sprintf("the switches are unknown, and the bandwidth is the forward route's: %v", err)
		p.Notes = append(p.Notes, note)
		return
	}

	ib.Forward, ib.Return = slices.Clone(forward.hops), slices.Clone(back.hops)
	for _, h := range slices.Concat(forward.hops, back.hops) {
		c := qos.Component{Kind: qos.Switch, Side: qos.Fabric, Name: switchName(h), Source: qos.Reported}
		if !slices.Contains(p.Components, c) {
			p.Components = append(p.Components, c)
		}
	}
	if slowest := min(forward.rate(), back.rate()); slowest > 0 {
		p.Bandwidth = reported(min(slowest, cmp.Or(ib.Rate, slowest)))
	} else if src.LID != dst.LID {
		p.Notes = append(p.Notes, "the bandwidth is the forward route's, since not every link's speed is known")
	}
	if src.LID != dst.LID {
		cabling.RoundTrip{
			Local: cabling.End{Port: local, Rate: forward.first}, Remote: cabling.End{Port: remote, Rate: back.first},
			Forward: forward.hops, Return: back.hops, SwitchName: switchName,
		}.AddTo(p)
	}
}

// addEnd adds a port and its adapter to p's components, unless p names them
// already. They are named by GUID, because the nodes of one card have different
// descriptions. It returns the port.
func addEnd(p *provider.Path, side qos.Side, n samad.NodeRecord) qos.Component {
	add := func(kind qos.Domains, name string) qos.Component {
		if named, ok := cabling.OnlyComponent(p, kind, side); ok {
			return named
		}
		c := qos.Component{Kind: kind, Side: side, Name: name, Source: qos.Reported}
		sameRole := func(c qos.Component) bool { return c.Kind == kind && c.Side == side }
		if !slices.ContainsFunc(p.Components, sameRole) {
			p.Components = append(p.Components, c)
		}
		return c
	}
	port := add(qos.Port, fmt.Sprintf("0x%016x/%d", n.NodeGUID, n.Port))
	add(qos.Device, fmt.Sprintf("0x%016x", cmp.Or(n.SystemGUID, n.NodeGUID)))
	return port
}

// switchName includes the GUID, since descriptions are often all the same.
func switchName(h provider.Hop) string {
	if h.Name == "" {
		return fmt.Sprintf("0x%016x", h.GUID)
	}
	return fmt.Sprintf("%s (0x%016x)", h.Name, h.GUID)
}

// printable makes a node's description safe to show on a terminal.
func printable(description string) string {
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return unicode.ReplacementChar
		}
		return r
	}, description))
}

func (t *tracer) node(ctx context.Context, lid uint16) (samad.NodeRecord, error) {
	return get(ctx, t.c, samad.NodeLID, samad.NodeRecord{LID: lid})
}

// route is like trace, but traces each route only once.
func (t *tracer) route(ctx context.Context, src, dst samad.NodeRecord, dlid uint16) route {
	key := [2]uint16{src.LID, dlid}
	r, ok := t.routes[key]
	if !ok {
		r.hops, r.first, r.err = t.trace(ctx, src, dst, dlid)
		t.routes[key] = r
	}
	return r
}

// trace follows a packet from src to dlid, which is one of dst's. It also returns the
// speed of src's link.
func (t *tracer) trace(ctx context.Context, src, dst samad.NodeRecord, dlid uint16) ([]provider.Hop, qos.Rate, error) {
	hops := []provider.Hop{}
	if src.LID == dst.LID {
		return hops, 0, nil
	}
	// Look up the last link by the host's LID, which saves a query by its switch's.
	if _, err := t.peerPort(ctx, port{dst.LID, dst.Port}); err != nil {
		return nil, 0, err
	}
	out := port{src.LID, src.Port}
	first := t.rate(ctx, out)
	for range maxHops + 1 {
		in, err := t.peerPort(ctx, out)
		if err != nil {
			return nil, 0, err
		}
		if in.lid == dst.LID {
			return hops, first, nil
		}
		n, err := t.node(ctx, in.lid)
		if err != nil {
			return nil, 0, err
		}
		if n.Type != samad.Switch {
			return nil, 0, fmt.Errorf("the route to LID %d ends at LID %d", dlid, in.lid)
		}
		t.c.mu.Lock()
		t.c.switchGUIDs[in.lid] = n.NodeGUID
		t.c.mu.Unlock()
		// Get the block of the switch's linear forwarding table that has dlid.
		block := samad.LFTRecord{LID: in.lid, Block: dlid / samad.LFTBlock}
		lft, err := get(ctx, t.c, samad.LFTLID|samad.LFTBlockNumber, block)
		if err != nil {
			return nil, 0, err
		}
		out = port{in.lid, lft.Ports[dlid%samad.LFTBlock]}
		if out.number == samad.NoPort || out.number == 0 {
			return nil, 0, fmt.Errorf("the switch at LID %d has no route to LID %d", in.lid, dlid)
		}
		hop := provider.Hop{
			GUID: n.NodeGUID,
			Name: printable(n.Description),
			In:   int(in.number),
			Out:  int(out.number),
			Rate: t.rate(ctx, out),
		}
		hops = append(hops, hop)
	}
	return nil, 0, fmt.Errorf("the route to LID %d is a loop, or has more than %d switches", dlid, maxHops)
}

// rate returns the speed of p's link, or zero.
func (t *tracer) rate(ctx context.Context, p port) qos.Rate {
	const mask = samad.PortInfoLID | samad.PortInfoPort | samad.PortInfoOptions
	info, err := get(ctx, t.c, mask, samad.PortInfoRecord{LID: p.lid, Port: p.number})
	if err != nil {
		return 0
	}
	return info.Rate()
}

// peerPort returns the port at the other end of p's cable.
func (t *tracer) peerPort(ctx context.Context, p port) (port, error) {
	if peer, ok := t.links[p]; ok {
		return peer, nil
	}
	want := samad.LinkRecord{FromLID: p.lid, FromPort: p.number}
	link, err := get(ctx, t.c, samad.LinkFromLID|samad.LinkFromPort, want)
	if errors.Is(err, errNoRecord) {
		link, err = t.searchLinks(ctx, p)
	}
	if err != nil {
		return port{}, err
	}
	peer := port{link.ToLID, link.ToPort}
	t.links[p], t.links[peer] = peer, p
	return peer, nil
}

// searchLinks finds p's link among all those that leave by the same port number.
// It works around a bug in OpenSM, which finds no link by the LID of a switch
// unless that is a multiple of 2^LMC.
func (t *tracer) searchLinks(ctx context.Context, p port) (samad.LinkRecord, error) {
	mask, want := samad.LinkFromPort, samad.LinkRecord{FromPort: p.number}
	for {
		table, truncated, err := getTable(ctx, t.c, mask, want)
		if err != nil {
			return samad.LinkRecord{}, err
		}
		if i := slices.IndexFunc(table, func(l samad.LinkRecord) bool { return l.FromLID == p.lid }); i >= 0 {
			return table[i], nil
		}
		// If the table was truncated, ask for it in parts, one for each number that
		// the far port can have.
		sawWholeTable := want.ToPort == 0 && !truncated
		if sawWholeTable || want.ToPort == samad.NoPort-1 {
			return samad.LinkRecord{}, fmt.Errorf("no link was found at port %d of LID %d", p.number, p.lid)
		}
		mask |= samad.LinkToPort
		want.ToPort++
	}
}
