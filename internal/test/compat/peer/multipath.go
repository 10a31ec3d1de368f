//go:build lab

package main

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A fixedPlan is a conn.PathSource that always gives the same answer.
type fixedPlan conn.PathPlan

func (p fixedPlan) Plan(context.Context, conn.PathRequest) (conn.PathPlan, error) {
	return conn.PathPlan(p), nil
}

// twoPaths returns a path on each link, or on each provider if there is one link.
// It sends no probe, so that a fault of probing fails only the probe scenarios.
func (e *end) twoPaths(d *conn.Dialer) []provider.Path {
	config := pathsel.Config{Providers: d.Providers, Source: d.Source, Probe: pathsel.ProbeNothing}
	if e.second.IsValid() {
		config.Addrs = []netip.Addr{e.second}
	}
	paths := must(config.Enumerate(ctx, "rdma", e.address.String()))
	paths = slices.DeleteFunc(paths, func(p provider.Path) bool { return !onOneLink(p) })
	equal("the number of paths", len(paths), 2)
	return paths
}

// onOneLink reports whether both ends of p are in one of the lab's subnets.
func onOneLink(p provider.Path) bool { return netip.PrefixFrom(p.Local, 24).Contains(p.Remote.Addr()) }

// connectPaths returns this end of a connection whose two paths have both joined.
func (e *end) connectPaths(d *conn.Dialer, l net.Listener, stripe bool) *conn.Conn {
	if e.dials {
		d.Paths = fixedPlan{Paths: e.twoPaths(d), Together: true, Stripe: stripe}
	}
	c := e.connect(d, l)
	equal("the number of the connection's paths", len(c.Info().Paths), 2)
	waitUntil(func() bool { return c.Info().Redundant })
	e.other.meet("joined")
	return c
}

func multipathClose(e *end) {
	d, lc := e.settings(e.bothNetworks()...)
	l := e.listen(lc)
	checkClose(e, func() *conn.Conn { return e.connectPaths(d, l, false) })
}

func multipathAbort(e *end) {
	d, lc := e.settings(e.bothNetworks()...)
	l := e.listen(lc)
	checkAbort(e, func() *conn.Conn { return e.connectPaths(d, l, false) })
}

// multipathRestart restarts the listener. The dialer gives up before its failure
// timeout only if it understands the new listener's rejection of its joins.
func multipathRestart(e *end) {
	d, lc := e.settings(e.bothNetworks()...)
	if e.restarted {
		must(lc.Listen(ctx, "rdma", e.address.String()))
		e.other.send("restarted")
		return
	}
	// Joins wait for the new listener, since one that is lost is slow to be repeated.
	var gate joinGate
	d.Trace = gate.trace()
	c := e.connectPaths(d, e.listen(lc), false)
	e.exchange(c, kib)
	_, release := gate.hold(e.address.Addr())
	e.other.meet("restarting")
	if !e.dials {
		restart()
	}
	e.other.expect("restarted")
	release()
	_, err := c.Read(make([]byte, 1))
	failsWith("a Read after the listener's restart", err, conn.ErrPeerLost)
}

// multipathStripe checks that both ends send on both paths at once. The listener
// does so only if it understood the option in the dialer's handshake.
func multipathStripe(e *end) {
	d, lc := e.settings()
	c := e.connectPaths(d, e.listen(lc), true)
	e.exchange(c, 16*mib)
	e.exchangeUntil(c, func() bool {
		unused := func(p conn.PathInfo) bool { return p.State != conn.PathActive || p.BytesSent == 0 }
		return !slices.ContainsFunc(c.Info().Paths, unused)
	})
	e.closeInOrder(c)
}

// multipathFailover cuts each link in turn while data flows. The first cut takes
// the active path, and the second leaves only the path that was dialed again.
func multipathFailover(e *end) {
	d, lc := e.settings()
	var gate joinGate
	d.Trace = gate.trace()
	c := e.connectPaths(d, e.listen(lc), false)
	// On a busy machine, a false alarm may have made either path the active one.
	var active int
	e.exchangeUntil(c, func() bool {
		active = slices.IndexFunc(c.Info().Paths, func(p conn.PathInfo) bool { return p.State == conn.PathActive })
		first := e.other.agree(active == 0)
		second := e.other.agree(active == 1)
		return first || second
	})
	for _, index := range []int{active, 1 - active} {
		path := func() conn.PathInfo { return c.Info().Paths[index] }
		remote := path().Path.Remote.Addr()

		// The link stays cut until the dialer has begun to replace the path. The gate closes
		// first, because a join that went into the cut would be slow to be repeated.
		rejoins := path().Rejoins
		joining, release := gate.hold(remote)
		e.exchangeDuring(c, fmt.Sprint("cut ", remote))
		e.exchangeUntil(c, func() bool { return !c.Info().Redundant && (!e.dials || len(joining) > 0) })
		e.exchangeDuring(c, "mend")
		release()
		e.exchangeUntil(c, func() bool { return path().Rejoins > rejoins && c.Info().Redundant })
	}
	e.closeInOrder(c)
}

// multipathWarning has the listener's host report the loss of an address that still
// works. The dialer can learn of that only from the listener's frames on the other path.
func multipathWarning(e *end) {
	d, lc := e.settings()
	warned := make(chan struct{}, 1)
	d.Trace = &conn.Trace{PathChanged: func(event conn.PathEvent) {
		p := event.Paths[event.Index]
		// The only other reason to suspect it is a late answer, on a busy machine.
		byPeer := p.State == conn.PathSuspect && strings.Contains(fmt.Sprint(p.Err), "the peer")
		if byPeer && p.Path.Remote.Addr() == e.second {
			offer(warned, struct{}{})
		}
	}}
	c := e.connectPaths(d, e.listen(lc), false)
	e.exchange(c, kib)
	e.request("flap")
	if e.dials {
		<-warned
	}
	e.request("stop")
	e.exchange(c, kib)
	e.closeInOrder(c)
}

// multipathFrames sends data on RoCE, while the test reads the frames' headers. A
// short write asks for an answer, and one of over a quarter of MaxWindow is urgent.
func multipathFrames(e *end) {
	d, lc := e.settings(watchableRoCE(), software("iwarp"))
	d.MaxWindow = 256 * kib
	c := e.connectPaths(d, e.listen(lc), false)
	var watched <-chan struct{}
	if e.dials {
		watched = ask("watch")
	}
	// The test finds the end of a header by this byte.
	data := bytes.Repeat([]byte{0xee}, d.MaxWindow)
	for !e.other.agree(!e.dials || isClosed(watched)) {
		for _, size := range []int{kib, len(data)} {
			if e.dials {
				must(c.Write(data[:size]))
			} else {
				expectData(c, data[:size])
			}
			e.other.meet("transferred")
		}
	}
	e.closeInOrder(c)
}

// A joinGate makes a dialer's joins wait before they send anything.
type joinGate struct {
	onJoin atomic.Pointer[func(remote netip.Addr)]
}

func (g *joinGate) trace() *conn.Trace {
	return &conn.Trace{StageStart: func(step conn.Step) {
		onJoin := g.onJoin.Load()
		if onJoin != nil && step.Stage == conn.StageQP {
			(*onJoin)(step.Remote.Addr())
		}
	}}
}

// hold delays joins to an address until release is called. The channel gets a
// value when one has begun.
func (g *joinGate) hold(address netip.Addr) (joining <-chan struct{}, release func()) {
	begun := make(chan struct{}, 1)
	released := make(chan struct{})
	onJoin := func(remote netip.Addr) {
		if remote == address {
			offer(begun, struct{}{})
			<-released
		}
	}
	g.onJoin.Store(&onJoin)
	return begun, func() { close(released) }
}
