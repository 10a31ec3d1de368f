package pathsel_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

const us = time.Microsecond

func reported[T bool | int | qos.Rate | time.Duration](value T) qos.Figure[T] {
	return qos.Figure[T]{Value: value, Source: qos.Reported}
}

func part(side qos.Side, kind qos.Domains, name string) qos.Component {
	return qos.Component{Kind: kind, Side: side, Name: name, Source: qos.Reported}
}

// rail returns a path from one named port to another. Its Device names it.
func rail(from, to string, latency time.Duration, bandwidth qos.Rate, more ...qos.Component) provider.Path {
	return provider.Path{
		Device: from + "-" + to, Local: netip.MustParseAddr("10.0.0.1"), Remote: netip.MustParseAddrPort("10.0.0.2:7471"),
		Latency: reported(latency), Bandwidth: reported(bandwidth), MTU: reported(1024),
		Components: append(more, part(qos.Local, qos.Port, from), part(qos.Remote, qos.Port, to)),
	}
}

func names(paths []provider.Path) string {
	var all []string
	for _, p := range paths {
		all = append(all, p.Device)
	}
	return strings.Join(all, " ")
}

func parse(tb testing.TB, text string) qos.Requirements {
	tb.Helper()
	need, err := qos.ParseRequirements(text)
	require.NoError(tb, err)
	return need
}

// fatTree returns the paths through a three-level tree between hosts with the
// given number of ports, and of LIDs on each.
func fatTree(ports, lids int) []provider.Path {
	random := rand.New(rand.NewPCG(1, 2))
	var paths []provider.Path
	for pair := range ports * ports {
		from, to := pair/ports, pair%ports
		for i := range lids * lids {
			switches := []qos.Component{
				part(qos.Fabric, qos.Switch, fmt.Sprint("leaf-a", from)), part(qos.Fabric, qos.Switch, fmt.Sprint("leaf-b", to)),
				part(qos.Local, qos.Device, fmt.Sprint("mlx5_", from)), part(qos.Remote, qos.Device, fmt.Sprint("mlx5_", to)),
			}
			for _, lid := range []int{i / lids, i % lids} {
				switches = append(switches, part(qos.Fabric, qos.Switch, fmt.Sprint("spine-a", lid%8)),
					part(qos.Fabric, qos.Switch, fmt.Sprint("core", lid)), part(qos.Fabric, qos.Switch, fmt.Sprint("spine-b", lid%8)))
			}
			latency := time.Duration(2000 + random.IntN(1000))
			paths = append(paths, rail(fmt.Sprint("a", from), fmt.Sprint("b", to), latency, 100*qos.Gbps, switches...))
		}
	}
	return paths
}

func TestMain(m *testing.M) { conntest.Main(m) }

// An echoServer echoes each connection, and counts them.
type echoServer struct {
	net.Listener
	accepted atomic.Int32
}

func serveEcho(t *testing.T, lc conn.ListenConfig, network, address string) *echoServer {
	t.Helper()
	l, err := lc.Listen(t.Context(), network, address)
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	s := &echoServer{Listener: l}
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			s.accepted.Add(1)
			go func() {
				defer c.Close()
				_, _ = io.Copy(c, c)
			}()
		}
	}()
	return s
}

// dialAndEcho dials, checks that a message is echoed, and returns the connection's Info.
func dialAndEcho(t *testing.T, d conn.Dialer, network, address string) conn.Info {
	t.Helper()
	c, err := d.DialContext(t.Context(), network, address)
	require.NoError(t, err)
	defer c.Close()
	_, err = io.WriteString(c, "chosen path")
	require.NoError(t, err)
	word := make([]byte, len("chosen path"))
	_, err = io.ReadFull(c, word)
	require.NoError(t, err)
	require.Equal(t, "chosen path", string(word))
	return c.(*conn.Conn).Info()
}

// subnet is a fat tree with two spines, and a leaf for each port of each host.
func subnet(ports int) func() *simfabric.Fabric {
	return func() *simfabric.Fabric {
		f := simfabric.FatTree(simfabric.Config{
			Kind: simfabric.InfiniBand, LMC: 2, Faults: simfabric.Faults{Delay: hop},
			ServiceLevels: map[uint16]uint8{qos.Bulk.QoSClass(): 11},
		}, 4, 2)
		for i, name := range []string{"a", "b"} {
			d := f.Host(name).AddDevice()
			for port := range ports {
				d.AddPort(f.Switch(fmt.Sprint("leaf", 1+2*i+port)))
			}
		}
		return f
	}
}

// A world is a simulated fabric on which host a looks for paths to an echo
// server on host b.
type world struct {
	*simfabric.Fabric
	pathsel.Config
	t       *testing.T
	a, b    *simfabric.Host
	server  *echoServer
	address string
}

func inWorld(t *testing.T, build func() *simfabric.Fabric, lc conn.ListenConfig, test func(*testing.T, *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		f := build()
		t.Cleanup(f.Close)
		w := &world{Fabric: f, t: t, a: f.Host("a"), b: f.Host("b")}
		w.Providers, lc.Providers = w.a.Providers(), w.b.Providers()
		w.server, w.address = serveEcho(t, lc, "rdma", ":7471"), netip.AddrPortFrom(w.b.Port(0).Addr(), 7471).String()
		test(t, w)
	})
}

// hop is the delay of each link.
const hop = 5 * time.Microsecond

func rails(n int) func() *simfabric.Fabric {
	return func() *simfabric.Fabric {
		f, _, _ := simfabric.Pair(simfabric.Config{Faults: simfabric.Faults{Delay: hop}}, n)
		return f
	}
}

func (w *world) list() []provider.Path {
	w.t.Helper()
	paths, err := w.Enumerate(w.t.Context(), "rdma", w.address)
	require.NoError(w.t, err)
	return paths
}

func (w *world) choose(need qos.Requirements) []provider.Path {
	w.t.Helper()
	chosen, err := pathsel.Select(w.list(), need)
	require.NoError(w.t, err)
	return chosen
}

func (w *world) dialer(paths conn.PathSource) conn.Dialer {
	return conn.Dialer{Providers: w.a.Providers(), Paths: paths}
}

func (w *world) dialAndEcho(paths conn.PathSource) conn.Info {
	w.t.Helper()
	return dialAndEcho(w.t, w.dialer(paths), "rdma", w.address)
}

// reached returns the peer's addresses at which paths are known to arrive.
func reached(paths []provider.Path) (addrs []string) {
	for _, p := range paths {
		if p.Reachable.Value {
			addrs = append(addrs, p.Remote.Addr().String())
		}
	}
	slices.Sort(addrs)
	return slices.Compact(addrs)
}
