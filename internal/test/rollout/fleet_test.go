//go:build lab

package rollout

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// A setup is what stays the same throughout a rollout.
type setup struct {
	protocol string
	shape    lab.Shape
	// upgrade has the new version set Upgrade too. No host has an adapter, so no stream can move.
	upgrade bool
	// proxy puts a TCP proxy in front of each server.
	proxy bool
	// awaitsRecheck waits for clients to notice by themselves that the servers have been upgraded.
	awaitsRecheck bool
	// hold is the least time for which each mix of versions runs.
	hold time.Duration
}

type process struct {
	*lab.Process
	version version
	// metOldServer means that a client may remember the service as plain.
	metOldServer bool
}

// recheckInterval is the longest that a dialer waits to try RDMA again at a server that it remembers as plain.
const recheckInterval = time.Minute

// A fleet is the servers of the service, and its clients.
type fleet struct {
	setup
	t       *testing.T
	pods    []pod
	servers []process // one for each pod
	clients []process
	// others is curl and the health checks, which never change.
	others *load

	requests int
	slowest  time.Duration
	failures []string
}

// startFleet starts the old version everywhere. The test must be isolated.
func startFleet(t *testing.T, s setup) *fleet {
	f := &fleet{setup: s, t: t, pods: newNetwork(t, s.shape)}
	for _, p := range f.pods {
		f.servers = append(f.servers, f.startServer(p, oldVersion))
		if s.proxy {
			f.startProxy(p)
		}
	}
	spreadOver(t, f.pods...)
	f.clients = []process{f.spawn("client", oldVersion), f.spawn("client", oldVersion)}
	f.others = startLoad(curl{protocols[s.protocol]}, healthCheck{}, healthCheck{reset: true})
	t.Cleanup(func() { f.others.stop() })
	f.settle()
	return f
}

const behindProxy = "127.0.0.1:9000"

func (f *fleet) startProxy(p pod) {
	proxy := lab.Host.Start(f.t, "exec %s socat -t 60 TCP-LISTEN:%d,fork,backlog=128,nodelay TCP:%s,nodelay 2>/dev/null",
		p.enter, service.Port(), behindProxy)
	lab.Host.Run(f.t, "until %s ss -Hltn 'sport = %d' | grep -q .; do sleep 0.01; done", p.enter, service.Port())
	require.Empty(f.t, proxy.Output())
}

func (f *fleet) startServer(p pod, v version) process {
	address := fmt.Sprint(":", service.Port())
	if f.proxy {
		address = behindProxy
	}
	server := f.spawn("server", v, lab.Wrap(p.enter), lab.Env("NUMBER", p.number), lab.Env("ADDRESS", address))
	server.WaitFor("^listening")
	return server
}

func (f *fleet) spawn(role string, v version, options ...lab.Option) process {
	options = append(options, lab.Env("VERSION", v), lab.Env("PROTOCOL", f.protocol), lab.Env("UPGRADE", f.upgrade))
	return process{Process: lab.Host.Spawn(f.t, role, options...), version: v}
}

// replaceServer takes server i out of the service, stops it gracefully, and starts version v in its place.
func (f *fleet) replaceServer(i int, v version) {
	spreadOver(f.t, f.pods[1-i])
	server := f.servers[i]
	server.Send("drain")
	server.WaitFor("^draining")
	// A server that closed an idle connection would race with the next request, with package net
	// too. So each client is told to close, in the reply to its request of this round.
	f.round()
	server.CloseInput()
	server.Wait()
	f.servers[i] = f.startServer(f.pods[i], v)
	spreadOver(f.t, f.pods...)
}

func (f *fleet) replaceClient(i int, v version) {
	f.stopClient(i)
	f.clients[i] = f.spawn("client", v)
}

func (f *fleet) stopClient(i int) {
	f.clients[i].CloseInput()
	f.record(f.readReport(f.clients[i]))
	f.clients[i].Wait()
}

func (f *fleet) rollServers(v version) {
	for i := range f.servers {
		f.replaceServer(i, v)
		f.settle()
	}
}

func (f *fleet) rollClients(v version) {
	for i := range f.clients {
		f.replaceClient(i, v)
		f.settle()
	}
}

// forgetOldServers has the clients use RDMA, once the last old server has gone.
func (f *fleet) forgetOldServers() {
	if !f.awaitsRecheck {
		f.rollClients(newVersion)
		return
	}
	for i := range f.clients {
		f.clients[i].metOldServer = false
	}
	f.settleWithin(recheckInterval + lab.Patience)
}

// finish stops the clients, and checks their last requests.
func (f *fleet) finish() {
	for i := range f.clients {
		f.stopClient(i)
	}
	f.record(f.others.stop())
	require.Empty(f.t, f.failures)
	f.t.Logf("%d requests, of which the slowest took %v", f.requests, f.slowest.Round(time.Millisecond))
}

// round returns the routes of each client since the last round, and then curl's.
func (f *fleet) round() [][]route {
	for _, client := range f.clients {
		client.Send("round")
	}
	others := f.record(f.others.round())
	var routes [][]route
	for _, client := range f.clients {
		routes = append(routes, f.record(f.readReport(client)))
	}
	return append(routes, others)
}

func (f *fleet) readReport(client process) report {
	var r report
	require.NoError(f.t, json.Unmarshal([]byte(client.WaitFor("^report (.*)$")[1]), &r))
	return r
}

func (f *fleet) record(r report) []route {
	f.requests += len(r.Routes)
	f.slowest = max(f.slowest, r.Slowest)
	f.failures = append(f.failures, r.Failures...)
	return r.Routes
}

func (f *fleet) settle() {
	f.t.Helper()
	if slices.Contains(versions(f.servers), oldVersion) {
		for i := range f.clients {
			f.clients[i].metOldServer = true
		}
	}
	f.settleWithin(lab.Patience)
}

// settleWithin waits until every client has reached every server, with nothing but the routes that
// their versions call for. A client may take a while to notice that its servers have changed.
// The test fails if any request has.
func (f *fleet) settleWithin(limit time.Duration) {
	f.t.Helper()
	type pair struct{ client, server int }
	reached := map[pair]bool{}
	var unexpected route
	began := time.Now()
	for len(reached) < (len(f.clients)+1)*len(f.servers) || time.Since(began) < f.hold {
		for client, routes := range f.round() {
			for _, r := range routes {
				reached[pair{client, r.Server}] = true
				if !f.expects(client, r) {
					if unexpected == (route{}) {
						f.t.Logf("%v: the first unexpected route was %+v", f, r)
					}
					unexpected = r
					clear(reached)
				}
			}
		}
		require.Empty(f.t, f.failures, "%v", f)
		require.Less(f.t, time.Since(began), f.hold+limit, "%v: the last unexpected route was %+v", f, unexpected)
	}
	f.t.Logf("%v: settled in %v", f, time.Since(began).Round(time.Millisecond))
}

// expects reports whether r is right for a client, by its place in the result of round.
func (f *fleet) expects(client int, r route) bool {
	clientIsOld := client == len(f.clients) || f.clients[client].version == oldVersion
	serverIsOld := f.servers[r.Server-1].version == oldVersion
	ends := r.AtClient + " to " + r.AtServer
	switch {
	case clientIsOld && serverIsOld:
		return ends == "net to net"
	case clientIsOld:
		return ends == "net to tcp"
	case serverIsOld:
		return ends == "tcp to net"
	case f.clients[client].metOldServer:
		// A client cannot tell the servers behind one address apart.
		return ends == "iwarp to iwarp" || ends == "tcp to tcp"
	}
	return ends == "iwarp to iwarp"
}

func versions(processes []process) []version {
	var all []version
	for _, p := range processes {
		all = append(all, p.version)
	}
	return all
}

func (f *fleet) String() string {
	return fmt.Sprintf("servers %v, clients %v", versions(f.servers), versions(f.clients))
}
