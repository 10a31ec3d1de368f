// Package cabling adds to a path the links that it crosses: as limits on its rate, and as
// cables that can fail. It has no locks or goroutines.
package cabling

import (
	"fmt"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/topology/pci"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// An End is a host's port, and the speed of its link, or zero.
type End struct {
	Port qos.Component
	Rate qos.Rate
}

// A RoundTrip is the routes between two different ports.
type RoundTrip struct {
	Local, Remote End
	// Forward and Return are empty if one cable joins the ports.
	Forward, Return []provider.Hop
	// SwitchName returns a name that no other switch has.
	SwitchName func(provider.Hop) string
}

// AddTo adds the cables and the limits of both routes to p.
func (r RoundTrip) AddTo(p *provider.Path) {
	p.Components, p.Limits = slices.Clip(p.Components), slices.Clip(p.Limits)
	r.addRoute(p, r.Local, r.Forward, r.Remote, false)
	r.addRoute(p, r.Remote, r.Return, r.Local, true)
}

func (r RoundTrip) addRoute(p *provider.Path, src End, hops []provider.Hop, dst End, back bool) {
	limit := func(c qos.Component, from string, rate qos.Rate) {
		p.Limits = append(p.Limits, provider.Limit{Component: c, Return: back, From: from, Rate: reported(rate)})
	}
	limit(src.Port, "", src.Rate)
	from := src.Port.Name
	for i, hop := range hops {
		name := r.SwitchName(hop)
		cable := addCable(p, from, fmt.Sprint(name, ":", hop.In))
		if i > 0 { // a host's own cable has the limit of its port
			limit(cable, r.SwitchName(hops[i-1]), hops[i-1].Rate)
		}
		from = fmt.Sprint(name, ":", hop.Out)
	}
	addCable(p, from, dst.Port.Name)
	limit(dst.Port, "", dst.Rate)

	// Both ends of an InfiniBand connection send at no more than the PathRecord's rate,
	// which is that of the forward route, or a lower one that a policy has set.
	if ib := p.InfiniBand; ib != nil && ib.Rate > 0 {
		asSlow := func(l provider.Limit) bool { return l.Return == back && l.Rate.Known() && l.Rate.Value <= ib.Rate }
		if !slices.ContainsFunc(p.Limits, asSlow) {
			limit(qos.Component{}, "", ib.Rate)
		}
	}
}

// addCable names a cable by its two ends, in the same order from either direction.
func addCable(p *provider.Path, a, b string) qos.Component {
	c := qos.Component{Kind: qos.Cable, Side: qos.Fabric, Name: min(a, b) + " - " + max(a, b), Source: qos.Reported}
	if !slices.Contains(p.Components, c) {
		p.Components = append(p.Components, c)
	}
	return c
}

// AddAdapter adds the NUMA node and the PCIe link of p's local adapter, if they are known.
func AddAdapter(p *provider.Path, a pci.Attachment) {
	if a.Node.Known() {
		p.NUMANode = a.Node
	}
	adapter, named := OnlyComponent(p, qos.Device, qos.Local)
	if !named {
		adapter = qos.Component{Kind: qos.Device, Side: qos.Local, Name: p.Device, Source: qos.Reported}
	}
	AddHostLink(p, adapter, a.Rate.Value)
}

// OnlyComponent returns p's component of a kind on one side. It reports false if there is
// none, or if there are several, as beneath a bond.
func OnlyComponent(p *provider.Path, kind qos.Domains, side qos.Side) (only qos.Component, ok bool) {
	count := 0
	for _, c := range p.Components {
		if c.Kind == kind && c.Side == side {
			only = c
			count++
		}
	}
	return only, count == 1
}

// AddHostLink adds a limit in each direction for a host's port, or for an adapter's PCIe
// link, and lowers p's reported bandwidth to it. It does nothing if rate is zero, or if p
// has a limit for c already.
func AddHostLink(p *provider.Path, c qos.Component, rate qos.Rate) {
	has := func(l provider.Limit) bool { return l.Component.Identity() == c.Identity() }
	if rate <= 0 || slices.ContainsFunc(p.Limits, has) {
		return
	}
	p.Limits = append(slices.Clip(p.Limits),
		provider.Limit{Component: c, Rate: reported(rate)},
		provider.Limit{Component: c, Rate: reported(rate), Return: true})
	if p.Bandwidth.Source == qos.Reported {
		p.Bandwidth.Value = min(p.Bandwidth.Value, rate)
	}
}

func reported(rate qos.Rate) qos.Figure[qos.Rate] {
	if rate <= 0 {
		return qos.Figure[qos.Rate]{}
	}
	return qos.Figure[qos.Rate]{Value: rate, Source: qos.Reported}
}
