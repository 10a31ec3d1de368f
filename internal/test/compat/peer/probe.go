//go:build lab

package main

import (
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// probeTimeout is the longest that pathsel allows.
const probeTimeout = time.Minute

// probeListing finds the listener's second address from its advertisement, measures
// a path, and dials with a requirement that only the listing can meet.
func probeListing(e *end) {
	d, lc := e.settings()
	lc.Advertise.Labels = []qos.Label{{Kind: "rack", Name: "r7"}}
	l := e.listen(lc)
	if e.dials {
		d.Paths = checkListing(e, d)
	}
	c := e.connect(d, l)
	equal("the number of the connection's paths", len(c.Info().Paths), 2)
	e.exchange(c, kib)
	e.closeInOrder(c)
}

// checkListing returns a source of paths that survive the failure of a port.
func checkListing(e *end, d *conn.Dialer) conn.PathSource {
	config := pathsel.Config{Providers: d.Providers, Timeout: probeTimeout}
	paths := must(config.Enumerate(ctx, "rdma", e.address.String()))
	paths = slices.DeleteFunc(paths, func(p provider.Path) bool { return !onOneLink(p) })
	require(len(paths) == 2, "there should be a path on each link: %v", paths)
	require(paths[0].Listener != 0, "the listener has no identifier")
	equal("the listener's identifier on the second link", paths[1].Listener, paths[0].Listener)
	for _, p := range paths {
		check(p.Err)
		require(p.Latency.Source == qos.Measured, "%v has no measured latency: %v", p, p.Notes)
		// A link has the same name on every machine of the lab.
		port := qos.Component{Kind: qos.Port, Side: qos.Remote, Name: p.Interface, Source: qos.Reported}
		label := qos.Component{Kind: "rack", Side: qos.Remote, Name: "r7", Source: qos.Configured}
		for _, want := range []qos.Component{port, label} {
			require(slices.Contains(p.Components, want), "%#v is not among %#v", want, p.Components)
		}
	}
	equal("the paths that survive a port", len(must(pathsel.Select(paths, qos.Requirements{Survive: qos.Port}))), 2)

	config.Probe = pathsel.ProbeBandwidth
	config.Source = paths[0].Local
	config.IgnoreAdvertised = true
	p := e.onlyPath(config)
	require(p.Bandwidth.Source == qos.Measured, "%v has no measured bandwidth: %v", p, p.Notes)
	return (&pathsel.Config{Providers: d.Providers, Timeout: probeTimeout}).Require(qos.Requirements{Survive: qos.Port})
}

// probeRefused checks that a refusal still shows the path to be reachable.
func probeRefused(e *end) {
	d, lc := e.settings()
	lc.Advertise.RefuseProbes = true
	e.listen(lc)
	if e.dials {
		p := e.onlyPath(pathsel.Config{Providers: d.Providers, Source: e.source, Timeout: probeTimeout})
		equal("Reachable", p.Reachable, qos.Figure[bool]{Value: true, Source: qos.Measured})
		equal("the source of the latency", p.Latency.Source, qos.Unknown)
	}
}

func (e *end) onlyPath(config pathsel.Config) provider.Path {
	paths := must(config.Enumerate(ctx, "rdma", e.address.String()))
	require(len(paths) == 1, "there should be one path: %v", paths)
	return paths[0]
}
