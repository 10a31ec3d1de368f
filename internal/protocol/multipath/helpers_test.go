package multipath_test

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestMain(m *testing.M) { conntest.Main(m) }

// A planner is a conn.PathSource.
type planner func(context.Context, conn.PathRequest) (conn.PathPlan, error)

func (p planner) Plan(ctx context.Context, req conn.PathRequest) (conn.PathPlan, error) {
	return p(ctx, req)
}

// A route is a provider with one of the listener's addresses.
type route struct {
	provider provider.Provider
	remote   netip.Addr
}

// planOver returns a source whose plans are base with a path for each route.
func planOver(base conn.PathPlan, routes ...route) conn.PathSource {
	return planner(func(ctx context.Context, req conn.PathRequest) (conn.PathPlan, error) {
		plan := base
		plan.Together = true
		for _, r := range routes {
			remote := netip.AddrPortFrom(r.remote, netip.MustParseAddrPort(req.Address).Port())
			path, err := r.provider.(verbs.Provider).Route(ctx, verbs.Query{Remote: remote})
			if err != nil {
				return plan, err
			}
			plan.Paths = append(plan.Paths, path)
		}
		return plan, nil
	})
}

// stallTarget is the longest that a failover may stall a connection. It holds in
// virtual time, where only the protocol's own waits count.
const stallTarget = 35 * time.Millisecond

// The ways to use paths together.
var (
	standby = conn.PathPlan{Survive: qos.Port}
	striped = conn.PathPlan{Survive: qos.Port, Stripe: true}
	modes   = map[string]conn.PathPlan{"standby": standby, "striped": striped}
)

// A rig is a simulated fabric on which a dials b, with a path on each rail.
type rig struct {
	*simfabric.Fabric
	conntest.Setup
	a, b                   *simfabric.Host
	dialerLog, listenerLog eventLog
}

func newRig(tb testing.TB, cfg simfabric.Config, rails int, plan conn.PathPlan) *rig {
	f, a, b := simfabric.Pair(cfg, rails)
	tb.Cleanup(f.Close)
	r := &rig{Fabric: f, a: a, b: b}
	r.Setup = conntest.Setup{
		Network: "rdma", Address: "0.0.0.0:0",
		Dialer: conn.Dialer{Providers: a.Providers(), Paths: planOver(plan, r.routes(rails)...), Trace: r.dialerLog.trace()},
		Listen: conn.ListenConfig{Providers: b.Providers(), Trace: r.listenerLog.trace()},
	}
	return r
}

func (r *rig) routes(n int) (routes []route) {
	for i := range n {
		routes = append(routes, route{r.a.Providers()[0], r.b.Port(i).Addr()})
	}
	return routes
}

// require is pathsel.Require for dials of the listener's wildcard address.
func (r *rig) require(need qos.Requirements) conn.PathSource {
	source := pathsel.Require(need)
	return planner(func(ctx context.Context, req conn.PathRequest) (conn.PathPlan, error) {
		req.Address = netip.AddrPortFrom(r.b.Port(0).Addr(), netip.MustParseAddrPort(req.Address).Port()).String()
		return source.Plan(ctx, req)
	})
}

// simulate runs test in virtual time, on two rails with a round trip of 200 µs.
func simulate(t *testing.T, plan conn.PathPlan, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		test(t, newRig(t, simfabric.Config{Faults: simfabric.Faults{Delay: 50 * time.Microsecond}}, 2, plan))
	})
}

// rail returns the dialer's link on a rail. Rails are numbered from 0.
func (r *rig) rail(i int) *simfabric.Link { return r.a.Port(i).Link() }

// impair gives the dialer's link on every rail these faults.
func (r *rig) impair(f simfabric.Faults) {
	for _, p := range r.a.Ports() {
		p.Link().Impair(f)
	}
}

// cutAll cuts every rail.
func (r *rig) cutAll() {
	for _, p := range r.a.Ports() {
		p.Link().Cut()
	}
}

// total adds up the counters of all the paths of conns.
func total(conns ...*conn.Conn) (sum conn.PathInfo) {
	for _, c := range conns {
		for _, p := range c.Info().Paths {
			sum.Suspicions += p.Suspicions
			sum.FalseAlarms += p.FalseAlarms
			sum.Rejoins += p.Rejoins
			sum.BytesResent += p.BytesResent
		}
	}
	return sum
}

// timed returns how long f takes, with its result.
func timed(f func() error) (time.Duration, error) {
	start := time.Now()
	err := f()
	return time.Since(start), err
}

func write(t *testing.T, c *conn.Conn, data []byte) {
	t.Helper()
	_, err := c.Write(data)
	require.NoError(t, err)
}

func (r *rig) queuePairs() (n int) {
	for _, p := range slices.Concat(r.a.Ports(), r.b.Ports()) {
		n += p.Device().QueuePairs()
	}
	return n
}

// An eventLog records the calls of a Trace.
type eventLog struct {
	mu       sync.Mutex
	events   []conn.PathEvent
	failures []conn.Attempt
}

func (l *eventLog) trace() *conn.Trace {
	return &conn.Trace{
		PathChanged: func(e conn.PathEvent) {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.events = append(l.events, e)
		},
		AttemptFailed: func(a conn.Attempt) {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.failures = append(l.failures, a)
		},
	}
}

// changes returns the events since it was last called, as "0 suspect alone".
func (l *eventLog) changes() (lines []string) {
	synctest.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range l.events {
		line := fmt.Sprint(e.Index, " ", e.Paths[e.Index].State)
		if !e.Redundant {
			line += " alone"
		}
		lines = append(lines, line)
	}
	l.events = nil
	return lines
}

// failed returns the attempts that failed since it was last called.
func (l *eventLog) failed() (attempts []conn.Attempt) {
	synctest.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	attempts, l.failures = l.failures, nil
	return attempts
}

func states(c *conn.Conn) (all []conn.PathState) {
	for _, p := range c.Info().Paths {
		all = append(all, p.State)
	}
	return all
}

func requireStates(t *testing.T, c *conn.Conn, want ...conn.PathState) {
	t.Helper()
	require.Equal(t, want, states(c))
}

// echoPair returns a connection whose peer sends everything back.
func (r *rig) echoPair(t *testing.T) (client, server *conn.Conn) {
	client, server = r.Pair(t)
	go func() { _, _ = io.Copy(server, server) }() // the client notices a failure
	time.Sleep(time.Second)
	return client, server
}

// exchange returns how long a message takes to come back.
func exchange(t *testing.T, c *conn.Conn) time.Duration {
	t.Helper()
	start := time.Now()
	sent := []byte(start.String())
	_, err := c.Write(sent)
	require.NoError(t, err)
	got := make([]byte, len(sent))
	_, err = io.ReadFull(c, got)
	require.NoError(t, err)
	require.Equal(t, sent, got)
	return time.Since(start)
}

// exchangeFor exchanges messages for d, and returns the longest that one took.
func exchangeFor(t *testing.T, c *conn.Conn, d time.Duration) (longest time.Duration) {
	t.Helper()
	for start := time.Now(); time.Since(start) < d; time.Sleep(2 * time.Millisecond) {
		longest = max(longest, exchange(t, c))
	}
	return longest
}

func requireRead(t *testing.T, c *conn.Conn, want string) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(c, got)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

// onLoopback returns a Setup with a path on each provider.
func onLoopback(plan conn.PathPlan, providers ...provider.Provider) conntest.Setup {
	addr := conntest.Loopback()
	var routes []route
	for _, p := range providers {
		routes = append(routes, route{p, addr})
	}
	return conntest.Setup{
		Network: "rdma", Address: netip.AddrPortFrom(addr, 0).String(),
		Listen: conn.ListenConfig{Providers: providers}, Dialer: conn.Dialer{Paths: planOver(plan, routes...)},
	}
}
