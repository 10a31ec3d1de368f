//go:build lab

package main

import (
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// The scenarios in this file have many connections over the same two paths. A version
// may watch them together, while its peer watches each by itself.

// crowdSize is more than the connections that one version probes on behalf of the rest.
const crowdSize = 24

type crowd []*conn.Conn

func (e *end) connectCrowd(d *conn.Dialer, l net.Listener) (cs crowd) {
	if e.dials {
		d.Paths = fixedPlan{Paths: e.twoPaths(d), Together: true}
	}
	for range crowdSize {
		cs = append(cs, e.connect(d, l))
	}
	cs.await(func(info conn.Info) bool { return info.Redundant })
	e.other.meet("joined")
	return cs
}

// await waits until the condition has held for each connection.
func (cs crowd) await(condition func(conn.Info) bool) {
	for _, c := range cs {
		waitUntil(func() bool { return condition(c.Info()) })
	}
}

func (cs crowd) suspicions() (n int) {
	for _, c := range cs {
		for _, p := range c.Info().Paths {
			n += p.Suspicions
		}
	}
	return n
}

func (e *end) exchangeOnEach(cs crowd) {
	for _, c := range cs {
		e.exchange(c, kib)
	}
}

// multipathIdle waits for three probe periods in which neither end suspects a path. A busy
// machine can delay that, and an end that leaves its peer's probes unanswered prevents it.
func multipathIdle(e *end) {
	const probePeriod = 500 * time.Millisecond
	d, lc := e.settings(e.bothNetworks()...)
	cs := e.connectCrowd(d, e.listen(lc))
	for quietPeriods := 0; quietPeriods < 3; {
		before := cs.suspicions()
		time.Sleep(probePeriod)
		degraded := slices.ContainsFunc(cs, func(c *conn.Conn) bool { return !c.Info().Redundant })
		quietPeriods++
		if !e.other.agree(cs.suspicions() == before && !degraded) {
			quietPeriods = 0
		}
	}
	e.exchangeOnEach(cs)
}

// multipathIdleCut cuts one path of idle connections until it is down. That takes the
// failure timeout, for which only probes keep the connections alive on the other.
func multipathIdleCut(e *end) {
	d, lc := e.settings(e.bothNetworks()...)
	d.FailureTimeout = 4 * time.Second
	lc.FailureTimeout = d.FailureTimeout
	l := e.listen(lc)
	cs := e.connectCrowd(d, l)
	e.drain(d, l)

	onNetwork := func(p conn.PathInfo) bool { return p.Path.Provider.Network() == e.network }
	cut := slices.IndexFunc(cs[0].Info().Paths, onNetwork)
	e.request("cut")
	cs.await(func(info conn.Info) bool { return info.Paths[cut].State == conn.PathDown })
	e.exchangeOnEach(cs)
	e.request("mend")
	cs.await(func(info conn.Info) bool { return info.Redundant && info.Paths[cut].Rejoins > 0 })
	e.exchangeOnEach(cs)
}

// drain has the listener refuse new connections, if its version can still serve joins then.
func (e *end) drain(d *conn.Dialer, l net.Listener) {
	graceful, canDrain := l.(interface{ Graceful() net.Listener })
	if canDrain {
		check(graceful.Graceful().Close())
	}
	if e.other.agree(e.dials || canDrain) && e.dials {
		_, err := d.Dial("rdma", e.address.String())
		failsWith("a dial of a listener that is shutting down", err, syscall.ECONNREFUSED)
	}
}

// multipathKilled ends the release's process. The other end has to notice that
// before its failure timeout, which the first release cannot do.
func multipathKilled(e *end) {
	if e.restarted {
		e.other.send("restarted")
		return
	}
	d, lc := e.settings(e.bothNetworks()...)
	cs := e.connectCrowd(d, e.listen(lc))
	e.other.meet("restarting")
	if e.released {
		restart()
	}
	e.other.expect("restarted")
	for _, c := range cs {
		_, err := c.Read(make([]byte, 1))
		failsWith("a Read after the peer's process has ended", err, conn.ErrPeerLost)
	}
}
