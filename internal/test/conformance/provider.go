package conformance

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

var providerChecks = []check{
	{"Identity", testIdentity},
	{"Paths", testPaths},
	{"StalePath", testStalePath},
	{"Listen", testListen},
	{"Wildcard", testWildcard},
	{"NextEnds", testNextEnds},
	{"Trace", testTrace},
	{"Info", testInfo},
}

// unassignedAddr returns an address of addr's family that no host has.
func unassignedAddr(addr netip.Addr) netip.Addr {
	if addr.Is4() {
		return netip.MustParseAddr("203.0.113.77")
	}
	return netip.MustParseAddr("2001:db8:dead::77")
}

func testIdentity(t *testing.T, s Setup) {
	for _, p := range []verbs.Provider{s.Client, s.Server} {
		require.Contains(t, []string{"ib", "roce", "iwarp", "shm"}, p.Network())
		require.Contains(t, []provider.Backend{provider.Adapter, provider.Software, provider.Simulated}, p.Backend())
		devices, err := p.Devices()
		require.NoError(t, err)
		require.True(t, slices.ContainsFunc(devices, func(d provider.Device) bool {
			return d.Up && d.Name != "" && d.Port >= 1 && len(d.Addrs) > 0
		}), "no usable device in %+v", devices)

		traits := p.Traits()
		require.GreaterOrEqual(t, min(traits.MaxConnectData, traits.MaxAcceptData, traits.MaxRejectData), 56,
			"the stream's handshake must fit")

		stop, err := p.Watch(func(verbs.Change) {})
		require.NoError(t, err)
		await(t, start(func() bool { stop(); return true }), "Watch to stop")
	}
}

func testPaths(t *testing.T, s Setup) {
	l := s.listen(t)
	q := s.query(l.Addr())
	route, err := s.Client.Route(bounded(t), q)
	require.NoError(t, err)
	paths, err := s.Client.Paths(bounded(t), q)
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	require.Equal(t, route.Device, paths[0].Device, "Route's path comes first")
	require.Equal(t, route.Interface, paths[0].Interface, "Route's path comes first")
	for _, p := range append(paths, route) {
		require.True(t, p.Provider == provider.Provider(s.Client), "the path names another provider")
		require.Equal(t, q.Remote, p.Remote)
		require.False(t, p.Local.Is4In6())
		if s.Local.IsValid() {
			require.Equal(t, s.Local, p.Local)
		}
	}

	qp, err := s.Client.NewQP(bounded(t), paths[0], Config())
	require.NoError(t, err)
	t.Cleanup(func() { _ = qp.Close() })
	h := dial(t, qp, params(nil)).arrive(t, l)
	h.accept(t, Config(), params(nil))
	exchange(h.drive(t))
	require.Equal(t, paths[0].Device, qp.Info().Path.Device)

	q.Local = unassignedAddr(s.ListenAddr)
	_, err = s.Client.Route(bounded(t), q)
	require.ErrorIs(t, err, verbs.ErrNoDevice, "Route from an address that this host lacks")
}

func testStalePath(t *testing.T, s Setup) {
	path, err := s.Client.Route(bounded(t), s.query(s.listen(t).Addr()))
	require.NoError(t, err)
	path.Device, path.Interface, path.Local = "gone0", "gone0", unassignedAddr(s.ListenAddr)
	_, err = s.Client.NewQP(bounded(t), path, Config())
	require.ErrorIs(t, err, verbs.ErrStalePath)
}

func testListen(t *testing.T, s Setup) {
	l := s.listen(t)
	addr := l.Addr()
	require.Equal(t, s.ListenAddr, addr.Addr())
	require.NotZero(t, addr.Port())
	require.NotEqual(t, addr, s.listen(t).Addr())

	_, err := s.Server.Listen(addr, verbs.ListenConfig{})
	require.Error(t, err, "a second listener on one port")
	_, err = s.Server.Listen(netip.AddrPortFrom(unassignedAddr(s.ListenAddr), 0), verbs.ListenConfig{})
	require.Error(t, err, "a listener on an address that this host lacks")
	if s.Server.Network() == "iwarp" {
		_, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(addr))
		require.Error(t, err, "a TCP listener on a port that is held")
	}

	require.NoError(t, l.Close())
	l, err = s.Server.Listen(addr, verbs.ListenConfig{Backlog: 1})
	require.NoError(t, err, "Close frees the port")
	t.Cleanup(func() { _ = l.Close() })
	require.Equal(t, addr, l.Addr())
	// Requests that Next has returned have left the backlog.
	var open []*handshake
	for range 3 {
		open = append(open, s.begin(t, l, Config(), params(nil)))
	}
	for _, h := range open {
		h.accept(t, Config(), params(nil))
		exchange(h.drive(t))
	}
}

func testWildcard(t *testing.T, s Setup) {
	wildcard := netip.IPv6Unspecified()
	if s.ListenAddr.Is4() {
		wildcard = netip.IPv4Unspecified()
	}
	l, err := s.Server.Listen(netip.AddrPortFrom(wildcard, 0), verbs.ListenConfig{})
	if !s.Server.Traits().Wildcard {
		require.Error(t, err, "a wildcard listener without the trait")
		return
	}
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	require.True(t, l.Addr().Addr().IsUnspecified())

	addr := netip.AddrPortFrom(s.ListenAddr, l.Addr().Port())
	h := dial(t, s.newQP(t, addr, Config()), params(nil)).arrive(t, l)
	local, _ := h.request.Addrs()
	require.Equal(t, addr, local, "a request names the address that was dialed")
	h.accept(t, Config(), params(nil))
	exchange(h.drive(t))
}

func testNextEnds(t *testing.T, s Setup) {
	l := s.listen(t)
	next := func(ctx context.Context) <-chan error {
		return start(func() error { _, err := l.Next(ctx); return err })
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancelled, closed := next(ctx), next(t.Context())
	requirePending(t, cancelled, "Next returned with no request")
	cancel()
	require.ErrorIs(t, await(t, cancelled, "Next to be cancelled"), context.Canceled)
	require.NoError(t, l.Close())
	require.ErrorIs(t, await(t, closed, "Close to end Next"), net.ErrClosed)
	require.ErrorIs(t, await(t, next(t.Context()), "Next after Close"), net.ErrClosed)
}

func testTrace(t *testing.T, s Setup) {
	var (
		mu     sync.Mutex
		events []string
		open   int
	)
	record := func(event string, delta int) {
		mu.Lock()
		defer mu.Unlock()
		events = append(events, event)
		open += delta
	}
	cfg := Config()
	cfg.Trace = func(stage verbs.Stage) func(error) {
		record("begin "+string(stage), 1)
		return func(err error) {
			record("end "+string(stage), -1)
			if err != nil {
				t.Errorf("stage %q of a good connection ended with %v", stage, err)
			}
		}
	}
	Pair(t, s, cfg)
	mu.Lock()
	defer mu.Unlock()
	require.NotEmpty(t, events)
	require.Zero(t, open, "each stage that begins ends once: %q", events)
}

func testInfo(t *testing.T, s Setup) {
	l := s.listen(t)
	h := s.begin(t, l, Config(), verbs.Params{InitiatorDepth: 4, ResponderDepth: 2})
	asked := h.request.Params()
	if !s.ServerPicksDepths {
		require.Equal(t, []int{4, 2}, []int{asked.InitiatorDepth, asked.ResponderDepth}, "the requester's view")
	}
	local, remote := h.request.Addrs()
	h.newServer(t, Config())
	clientCaps, serverCaps := h.client.Caps(), h.server.Caps()
	h.accept(t, Config(), verbs.Params{InitiatorDepth: 8, ResponderDepth: 3})
	exchange(h.drive(t))

	client, server := h.client.Info(), h.server.Info()
	require.Equal(t, l.Addr(), client.Remote)
	require.Equal(t, l.Addr(), server.Local)
	require.Equal(t, client.Local, server.Remote)
	require.Equal(t, []netip.AddrPort{server.Local, server.Remote}, []netip.AddrPort{local, remote})
	require.NotZero(t, client.Local.Port())
	require.Equal(t, s.ListenAddr.Is4(), client.Local.Addr().Is4())
	require.True(t, client.Path.Provider == provider.Provider(s.Client), "the client's path names another provider")
	require.True(t, server.Path.Provider == provider.Provider(s.Server), "the server's path names another provider")

	served := 3
	if s.Server.Backend() == provider.Adapter && s.Server.Network() == "iwarp" && server.ResponderDepth == 4 {
		served = 4 // siw serves as many Reads as were asked for
	}
	if s.ServerPicksDepths {
		served = max(server.ResponderDepth, 4)
	}
	granted := []int{h.answer.InitiatorDepth, h.answer.ResponderDepth}
	require.Equal(t, []int{2, served}, granted, "the acceptor's view, lowered")
	require.Equal(t, []int{2, served}, []int{server.InitiatorDepth, server.ResponderDepth}, "the server's depths")
	require.Equal(t, []int{min(served, 4), 2}, []int{client.InitiatorDepth, client.ResponderDepth}, "the client's")

	for _, info := range []verbs.Info{client, server} {
		require.Equal(t, info.Remote, info.Path.Remote)
		require.Equal(t, info.Local.Addr(), info.Path.Local)
		require.Empty(t, info.Unapplied, "nothing was set")
		require.LessOrEqual(t, info.DetectionTime, Config().Timeout())
	}
	require.Equal(t, clientCaps, h.client.Caps(), "Caps are fixed")
	require.Equal(t, serverCaps, h.server.Caps(), "Caps are fixed")
	for _, caps := range []verbs.Caps{clientCaps, serverCaps} {
		smallest := min(caps.SendDepth, caps.RecvDepth, caps.MaxSegments, caps.MaxReadSegments, caps.MaxMessage)
		require.Positive(t, smallest, "%+v", caps)
	}
}
