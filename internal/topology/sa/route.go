package sa

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A tracer follows routes through the switches' forwarding tables, asking only
// for the records on the way. It serves one listing of paths.
type tracer struct {
	c     *Client
	first samad.PathRecord
	// routes is keyed by the base LID of the sender and the destination LID.
	routes map[[2]uint16]route
	// links holds the links that have been met, in both directions.
	links map[port]port
}

type port struct {
	lid    uint16
	number uint8
}

type route struct {
	hops []provider.Hop
	// rate is the narrowest link's, or zero if that is unknown.
	rate qos.Rate
	err  error
}

func newTracer(c *Client, first samad.PathRecord) *tracer {
	return &tracer{c: c, first: first, routes: map[[2]uint16]route{}, links: map[port]port{}}
}

// describe adds its figures, routes and components to a path.
func (t *tracer) describe(ctx context.Context, p *provider.Path) {
	ib := p.InfiniBand
	// The record's rate covers the policy's limit, but not the way back.
	p.MTU, p.Bandwidth = reported(ib.MTU), reported(ib.Rate)

	// All of a port's LIDs have one record, so every path asks by the same one.
	src, err1 := t.node(ctx, t.first.SLID)
	dst, err2 := t.node(ctx, t.first.DLID)
	err := cmp.Or(err1, err2)
	var forward, back route
	if err == nil {
		addEnd(p, qos.Local, src)
		addEnd(p, qos.Remote, dst)
		forward, back = t.route(ctx, src, dst, ib.DestinationLID), t.route(ctx, dst, src, ib.SourceLID)
		err = cmp.Or(forward.err, back.err)
	}
	if err != nil {
		// Some of the switches would make the path look more disjoint than it is.
		p.Notes = append(p.Notes, fmt.Sprintf("the switches are unknown, and the bandwidth is the forward route's: %v", err))
		return
	}

	ib.Forward, ib.Return = slices.Clone(forward.hops), slices.Clone(back.hops)
	for _, h := range slices.Concat(forward.hops, back.hops) {
		c := qos.Component{Kind: qos.Switch, Side: qos.Fabric, Name: switchName(h), Source: qos.Reported}
		if !slices.Contains(p.Components, c) {
			p.Components = append(p.Components, c)
		}
	}
	if links := min(forward.rate, back.rate); links > 0 {
		p.Bandwidth = reported(min(links, cmp.Or(ib.Rate, links)))
	} else if src.LID != dst.LID {
		p.Notes = append(p.Notes, "the bandwidth is the forward route's, since not every link's speed is known")
	}
}

// addEnd adds a port and its adapter to p's components, unless p names them
// already. They go by GUID: one card's nodes have different descriptions.
func addEnd(p *provider.Path, side qos.Side, n samad.NodeRecord) {
	add := func(kind qos.Domains, name string) {
		if !slices.ContainsFunc(p.Components, func(c qos.Component) bool { return c.Kind == kind && c.Side == side }) {
			p.Components = append(p.Components, qos.Component{Kind: kind, Side: side, Name: name, Source: qos.Reported})
		}
	}
	add(qos.Port, fmt.Sprintf("0x%016x/%d", n.NodeGUID, n.Port))
	add(qos.Device, fmt.Sprintf("0x%016x", cmp.Or(n.SystemGUID, n.NodeGUID)))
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

func (t *tracer) route(ctx context.Context, src, dst samad.NodeRecord, dlid uint16) route {
	key := [2]uint16{src.LID, dlid}
	r, ok := t.routes[key]
	if !ok {
		r.hops, r.rate, r.err = t.trace(ctx, src, dst, dlid)
		t.routes[key] = r
	}
	return r
}

// trace follows a packet from src to dlid, which is one of dst's.
func (t *tracer) trace(ctx context.Context, src, dst samad.NodeRecord, dlid uint16) ([]provider.Hop, qos.Rate, error) {
	hops := []provider.Hop{}
	if src.LID == dst.LID {
		return hops, 0, nil
	}
	// With the last link known from the host's side, its switch is not asked for it.
	if _, err := t.across(ctx, port{dst.LID, dst.Port}); err != nil {
		return nil, 0, err
	}
	out := port{src.LID, src.Port}
	narrowest := t.rate(ctx, out)
	for range maxHops + 1 {
		in, err := t.across(ctx, out)
		if err != nil {
			return nil, 0, err
		}
		if in.lid == dst.LID {
			return hops, narrowest, nil
		}
		n, err := t.node(ctx, in.lid)
		if err != nil {
			return nil, 0, err
		}
		if n.Type != samad.Switch {
			return nil, 0, fmt.Errorf("the route to LID %d ends at LID %d", dlid, in.lid)
		}
		t.c.mu.Lock()
		t.c.switches[in.lid] = n.NodeGUID
		t.c.mu.Unlock()
		lft, err := get(ctx, t.c, samad.LFTLID|samad.LFTBlockNumber, samad.LFTRecord{LID: in.lid, Block: dlid / samad.LFTBlock})
		if err != nil {
			return nil, 0, err
		}
		out = port{in.lid, lft.Ports[dlid%samad.LFTBlock]}
		if out.number == samad.NoPort || out.number == 0 {
			return nil, 0, fmt.Errorf("the switch at LID %d has no route to LID %d", in.lid, dlid)
		}
		hop := provider.Hop{GUID: n.NodeGUID, Name: printable(n.Description), In: int(in.number), Out: int(out.number), Rate: t.rate(ctx, out)}
		hops, narrowest = append(hops, hop), min(narrowest, hop.Rate)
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

// across returns the port at the other end of p's cable.
func (t *tracer) across(ctx context.Context, p port) (port, error) {
	if peer, ok := t.links[p]; ok {
		return peer, nil
	}
	link, err := get(ctx, t.c, samad.LinkFromLID|samad.LinkFromPort, samad.LinkRecord{FromLID: p.lid, FromPort: p.number})
	if errors.Is(err, errNoRecord) {
		link, err = t.search(ctx, p)
	}
	if err != nil {
		return port{}, err
	}
	peer := port{link.ToLID, link.ToPort}
	t.links[p], t.links[peer] = peer, p
	return peer, nil
}

// search finds a link among those that leave by the same port number. OpenSM
// finds none by the LID of a switch unless that is a multiple of 2^LMC.
func (t *tracer) search(ctx context.Context, p port) (samad.LinkRecord, error) {
	mask, want := samad.LinkFromPort, samad.LinkRecord{FromPort: p.number}
	for {
		links, cut, err := table(ctx, t.c, mask, want)
		if err != nil {
			return samad.LinkRecord{}, err
		}
		if i := slices.IndexFunc(links, func(l samad.LinkRecord) bool { return l.FromLID == p.lid }); i >= 0 {
			return links[i], nil
		}
		// A table that was cut short is taken in slices, by the far port's number.
		if want.ToPort == 0 && !cut || want.ToPort == samad.NoPort-1 {
			return samad.LinkRecord{}, fmt.Errorf("no link was found at port %d of LID %d", p.number, p.lid)
		}
		mask |= samad.LinkToPort
		want.ToPort++
	}
}
