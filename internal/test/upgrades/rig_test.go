package upgrades

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func TestMain(m *testing.M) { conntest.Main(m) }

// overTCP makes a simulated provider stand for software iWARP.
type overTCP struct{ verbs.Provider }

func (overTCP) Network() string           { return "iwarp" }
func (overTCP) Backend() provider.Backend { return provider.Software }

func (p overTCP) Traits() verbs.Traits {
	traits := p.Provider.Traits()
	traits.OverTCP = true
	traits.HostRefuses = false
	return traits
}

func (p overTCP) Route(ctx context.Context, q verbs.Query) (provider.Path, error) {
	path, err := p.Provider.Route(ctx, q)
	path.Provider = p
	return path, err
}

func (p overTCP) Paths(ctx context.Context, q verbs.Query) ([]provider.Path, error) {
	path, err := p.Route(ctx, q)
	if err != nil {
		return nil, err
	}
	return []provider.Path{path}, nil
}

func (p overTCP) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	path.Provider = p.Provider
	qp, err := p.Provider.NewQP(ctx, path, cfg)
	if err != nil {
		return nil, err
	}
	return tcpQP{qp, p}, nil
}

type tcpQP struct {
	verbs.ActiveQP
	provider overTCP
}

func (q tcpQP) Info() verbs.Info {
	info := q.ActiveQP.Info()
	info.Path.Provider = q.provider
	return info
}

// A rig is a client and a server. Each has one port on a network that has no adapters, and
// one on each rail. Both have Upgrade set.
type rig struct {
	conntest.Setup
	front, rails   *simfabric.Fabric
	client, server *simfabric.Host // on the rails
	clientTCP      overTCP
	serverPort     *simfabric.Port // on the front network
}

// withRig runs test in virtual time, on links that take delay each.
func withRig(t *testing.T, rails int, delay time.Duration, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		cfg := simfabric.Config{Faults: simfabric.Faults{Delay: delay}}
		r := &rig{front: simfabric.New(cfg)}
		t.Cleanup(r.front.Close)
		r.rails, r.client, r.server = simfabric.Pair(cfg, rails)
		t.Cleanup(r.rails.Close)

		join := func(name, addr string) (overTCP, *simfabric.Port) {
			host := r.front.Host(name)
			port := host.AddDevice().AddPort(r.front.Switch("front"), netip.MustParseAddr(addr))
			return overTCP{host.Providers()[0].(verbs.Provider)}, port
		}
		var serverTCP overTCP
		r.clientTCP, _ = join("client", "192.0.2.1")
		serverTCP, r.serverPort = join("server", "192.0.2.2")
		r.Setup = conntest.Setup{
			Network: "rdma",
			Address: ":0",
			Dialer:  conn.Dialer{Upgrade: true, Providers: append(r.client.Providers(), r.clientTCP)},
			Listen:  conn.ListenConfig{Upgrade: true, Providers: append(r.server.Providers(), serverTCP)},
		}
		test(t, r)
	})
}

// frontOf returns l's address on the network that has no adapters.
func (r *rig) frontOf(l net.Listener) netip.AddrPort {
	return netip.AddrPortFrom(r.serverPort.Addr(), l.Addr().(*net.TCPAddr).AddrPort().Port())
}

func (r *rig) tryDial(ctx context.Context, l net.Listener) (*conn.Conn, error) {
	c, err := r.Dialer.DialContext(ctx, r.Network, r.frontOf(l).String())
	if err != nil {
		return nil, err
	}
	return c.(*conn.Conn), nil
}

// pair connects through the front network. It checks that the two ends belong together, that
// they have the addresses of that network, and that l has accepted nothing else.
func (r *rig) pair(t *testing.T, l *conn.Listener) (client, server *conn.Conn) {
	t.Helper()
	client, err := r.tryDial(t.Context(), l)
	require.NoError(t, err)
	t.Cleanup(client.Abort)
	server = conntest.Accept(t, l)
	requireConnected(t, client, server)
	require.Equal(t, r.frontOf(l).String(), client.RemoteAddr().String())
	require.Equal(t, client.RemoteAddr().String(), server.LocalAddr().String())
	require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
	requireNoneWaiting(t, l, time.Second)
	return client, server
}

// requireConnected sends a message each way, the server's first.
func requireConnected(t *testing.T, client, server net.Conn) {
	t.Helper()
	for _, ends := range [][2]net.Conn{{server, client}, {client, server}} {
		sent := fmt.Sprint("from ", ends[0].LocalAddr())
		_, err := io.WriteString(ends[0], sent)
		require.NoError(t, err)
		got := make([]byte, len(sent))
		_, err = io.ReadFull(ends[1], got)
		require.NoError(t, err)
		require.Equal(t, sent, string(got))
	}
}

func requireNoneWaiting(t *testing.T, l *conn.Listener, wait time.Duration) {
	t.Helper()
	require.NoError(t, l.SetDeadline(time.Now().Add(wait)))
	c, _ := l.Accept()
	require.Nil(t, c)
	require.NoError(t, l.SetDeadline(time.Time{}))
}

// whyNot returns the reason that c gives for not having been upgraded.
func whyNot(t *testing.T, c *conn.Conn) string {
	t.Helper()
	info := c.Info()
	require.False(t, info.Upgraded)
	i := slices.IndexFunc(info.Unapplied, func(s string) bool { return strings.HasPrefix(s, "Upgrade: ") })
	require.NotEqual(t, -1, i, info.Unapplied)
	return info.Unapplied[i]
}

// queuePairs counts those of the given ports' devices.
func queuePairs(ports ...*simfabric.Port) (n int) {
	for _, p := range ports {
		n += p.Device().QueuePairs()
	}
	return n
}
