//go:build lab && linux

package pathsel_test

import (
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A site is where a lab test dials from: software runs on the host, and the
// device back end in guest 2. The echo server is in guest 1, on its two rxe
// devices and on software iWARP.
type site struct {
	t        *testing.T
	provider provider.Provider
	server   lab.Machine
	port     uint16
}

const slowEnough = 30 * time.Second

// withServer starts the echo server, and runs test with its port.
func withServer(t *testing.T, advertised []netip.Prefix, test func(port uint16)) {
	switch port, _ := strconv.Atoi(os.Getenv("PORT")); {
	case lab.Role() == "server":
		lc := conn.ListenConfig{FailureTimeout: slowEnough, Advertise: conn.Advertise{Only: advertised}}
		serveEcho(t, lc, "rdma", fmt.Sprint(":", port))
		fmt.Println("listening")
		_, _ = io.Copy(io.Discard, os.Stdin)
	case port != 0: // the test has moved to a guest
		test(uint16(port))
	default:
		port := lab.Port(t)
		lab.Guest(t, 1).Spawn(t, "server", lab.Env("PORT", port)).WaitFor("listening")
		test(port)
	}
}

// bothRails are the IPv4 addresses on the two rails of the rxe devices.
var bothRails = []netip.Prefix{netip.MustParsePrefix("198.18.1.0/24"), netip.MustParsePrefix("198.18.2.0/24")}

func atEachSite(t *testing.T, test func(*testing.T, *site)) {
	withServer(t, bothRails, func(port uint16) {
		for _, p := range []provider.Provider{iwarp.Software(iwarp.Config{}), roce.Software(roce.Config{}), roce.Adapters()} {
			t.Run(p.Network()+"-"+string(p.Backend()), func(t *testing.T) {
				if p.Backend() == provider.Software || lab.InGuest(t, 2, lab.Env("PORT", port)) {
					test(t, &site{t, p, lab.Guest(t, 1), port})
				}
			})
		}
	})
}

func (s *site) config() *pathsel.Config {
	return &pathsel.Config{Providers: []provider.Provider{s.provider}, Timeout: slowEnough}
}

func (s *site) address(addr netip.Addr) string { return netip.AddrPortFrom(addr, s.port).String() }

// echo sends size bytes, and returns what carried them and how long they took.
func (s *site) echo(paths conn.PathSource, addr netip.Addr, size int) (conn.Info, time.Duration) {
	t := s.t
	t.Helper()
	d := conn.Dialer{Providers: []provider.Provider{s.provider}, Paths: paths, FailureTimeout: slowEnough}
	c, err := d.Dial("rdma", s.address(addr))
	require.NoError(t, err)
	defer c.Close()
	data, got, start := conntest.Bytes(7, size), make([]byte, size), time.Now()
	var wg sync.WaitGroup
	wg.Go(func() { _, _ = c.Write(data) }) // the read fails if this does
	_, err = io.ReadFull(c, got)
	took := time.Since(start)
	wg.Wait()
	require.NoError(t, err)
	require.True(t, slices.Equal(data, got))
	return c.(*conn.Conn).Info(), took
}

// bulk matches the packets of an echo.
const bulk = "frame.len > 1000"

func TestLabMaxLatencyPicksTheOtherRail(t *testing.T) {
	const delay = 250 * time.Millisecond
	atEachSite(t, func(t *testing.T, s *site) {
		s.server.Delay(t, lab.RXE1, delay)
		slow, quick := s.server.Capture(t, lab.RXE1), s.server.Capture(t, lab.RXE2)
		info, _ := s.echo(s.config().Require(qos.Requirements{MaxLatency: delay}), s.server.Addr(lab.RXE1), 64<<10)
		assert.Equal(t, s.server.Addr(lab.RXE2), info.Path.Remote.Addr())
		assert.Equal(t, lab.RXE2.Interface(), info.Path.Interface)

		senders := slices.Concat(quick.Fields(bulk, "ip.src")...)
		assert.GreaterOrEqual(t, len(senders), 2*16)
		assert.Subset(t, senders, []string{info.Path.Local.String(), info.Path.Remote.Addr().String()})
		answers := slices.Concat(slow.Fields(lab.From(s.server.Addr(lab.RXE1)), "frame.len")...)
		assert.NotEmpty(t, answers, "the slow rail was probed")
		assert.False(t, slices.ContainsFunc(answers, func(n string) bool { return len(n) > len("999") }), "and carried no echo")
	})
}

func TestLabCutRailIsUnreachable(t *testing.T) {
	atEachSite(t, func(t *testing.T, s *site) {
		t.Parallel() // the software sites wait together, each with a cut of its own
		s.server.Cut(t, lab.RXE2)
		c := s.config()
		c.Timeout = 2 * lab.GuestTimeout // the test waits this long for the cut rail
		paths, err := c.Enumerate(t.Context(), "rdma", s.address(s.server.Addr(lab.RXE1)))
		require.NoError(t, err)
		require.Len(t, paths, 2)
		assert.Equal(t, []string{s.server.Addr(lab.RXE1).String()}, reached(paths))
		assert.Equal(t, lab.RXE2.Interface(), paths[1].Interface)
		assert.Equal(t, qos.Figure[bool]{Source: qos.Measured}, paths[1].Reachable)
		assert.ErrorIs(t, paths[1].Err, conn.ErrUnreachable)
	})
}

// A real clock can show only that the rate is not exceeded. TestServiceRate shows,
// in virtual time, that it is reached.
func TestLabServiceRate(t *testing.T) {
	const rate, size = qos.Mbps, 250_000
	atEachSite(t, func(t *testing.T, s *site) {
		c := s.config()
		c.Probe = pathsel.ProbeNothing
		_, took := s.echo(c.Require(qos.Requirements{ServiceRate: rate}), s.server.Addr(lab.RXE1), size)
		share := size / took.Seconds() / rate.BytesPerSecond()
		t.Logf("%.1f%% of %v", 100*share, rate)
		require.Less(t, share, 1.05)
	})
}

func TestLabFlowLabel(t *testing.T) {
	atEachSite(t, func(t *testing.T, s *site) {
		c := s.config()
		c.FlowLabels, c.Probe = 2, pathsel.ProbeNothing
		remote := s.server.Addr6(lab.RXE1)
		paths, err := c.Enumerate(t.Context(), "rdma", s.address(remote))
		require.NoError(t, err)
		require.Len(t, paths, 3)
		capture := s.server.Capture(t, lab.RXE1)
		s.echo(pathsel.Use(paths[1]), remote, 16<<10)
		s.echo(pathsel.Use(paths[2]), remote, 16<<10)
		shows := func(field string, form func(label uint32) string) {
			seen := slices.Concat(capture.Fields(bulk+" && "+lab.From(paths[1].Local), field)...)
			assert.Equal(t, []string{form(paths[1].FlowLabel), form(paths[2].FlowLabel)}, slices.Compact(seen))
		}
		if s.provider.Backend() == provider.Software { // rxe leaves the field zero
			shows("ipv6.flow", func(label uint32) string { return fmt.Sprintf("0x%06x", label) })
		}
		if s.provider.Network() == "roce" {
			shows("udp.srcport", func(label uint32) string { return fmt.Sprint(0xc000 | label&0x3fff ^ label>>14) })
		}
	})
}

func TestLabInterfacesOnOnePortAreNotDisjoint(t *testing.T) {
	if lab.Role() == "" && os.Getenv("PORT") == "" {
		for n := 1; n <= 2; n++ {
			guest := lab.Guest(t, n)
			t.Cleanup(func() { _, _ = guest.Try(t, "for l in sub11 sub12 sub21 sub22; do ip link del $l; done") })
			guest.Run(t, `set -e; modprobe -a 8021q macvlan
				for i in 11 12; do ip link add sub$i link rail1 up type vlan id $i; done
				for i in 21 22; do ip link add sub$i link rail1 up type macvlan mode bridge; done
				for i in 11 12 21 22; do ip addr add 198.19.$i.%d/24 dev sub$i; done`, n)
		}
	}
	withServer(t, append(slices.Clip(bothRails), netip.MustParsePrefix("198.19.0.0/16")), func(port uint16) {
		if !lab.InGuest(t, 2, lab.Env("PORT", port)) {
			return
		}
		s := &site{t, iwarp.Software(iwarp.Config{}), lab.Guest(t, 1), port}
		remote := s.server.Addr(lab.RXE1)
		c := s.config()
		paths, err := c.Enumerate(t.Context(), "rdma", s.address(remote))
		require.NoError(t, err)
		on := func(interfaces ...string) []provider.Path {
			some := slices.DeleteFunc(slices.Clone(paths), func(p provider.Path) bool { return !slices.Contains(interfaces, p.Interface) })
			require.Len(t, reached(some), len(interfaces), paths)
			return some
		}
		need := qos.Requirements{Survive: qos.Port}
		for _, pair := range [][]provider.Path{on("sub11", "sub12"), on("sub21", "sub22")} {
			_, err := pathsel.Select(pair, need)
			assert.ErrorContains(t, err, `every acceptable path depends on local port "rail1", remote port "rail1"`)
		}
		_, err = pathsel.Select(on("sub11", "rail2"), qos.Requirements{Survive: qos.Port.And(qos.Device)})
		assert.NoError(t, err)

		s.provider = roce.Adapters()
		c = s.config()
		c.IgnoreAdvertised = true
		devicePaths, err := c.Enumerate(t.Context(), "rdma", "198.19.11.1:"+fmt.Sprint(port))
		require.NoError(t, err)
		kept := []provider.Path{on("sub11")[0], devicePaths[0]}
		require.True(t, kept[1].Reachable.Value, kept[1].Err)
		require.Equal(t, 11, kept[1].Ethernet.VLAN)
		_, err = pathsel.Select(kept, need)
		assert.ErrorContains(t, err, `local port "rail1"`, "nor are two providers")

		lab.Guest(t, 2).Run(t, "ip link del sub11")
		for _, p := range kept {
			_, err := (&conn.Dialer{Paths: pathsel.Use(p)}).Dial("rdma", p.Remote.String())
			assert.ErrorIs(t, err, conn.ErrStalePath, p)
		}
	})
}

func TestLabProbesNeverSurfaceInRstream(t *testing.T) {
	for rail, p := range map[lab.Rail]provider.Provider{lab.RXE1: roce.Software(roce.Config{}), lab.SIW: iwarp.Software(iwarp.Config{})} {
		t.Run(rail.Device(), func(t *testing.T) {
			guest, run := lab.Guest(t, 1), rstream.Test{Size: 63, Count: 1, Iterations: 10, Verify: true}
			addr := netip.AddrPortFrom(guest.Addr(rail), lab.Port(t))
			peer := guest.Start(t, "%s", run.ServerCommand(addr))
			guest.WaitListening(t, addr.Port())

			c := pathsel.Config{Providers: []provider.Provider{p}, Timeout: slowEnough}
			paths, err := c.Enumerate(t.Context(), "rdma", addr.String())
			require.NoError(t, err)
			require.Len(t, paths, 1)
			assert.Equal(t, qos.Figure[bool]{Value: true, Source: qos.Measured}, paths[0].Reachable, paths[0].Err)
			need := qos.Requirements{MaxLatency: math.MaxInt64}
			_, err = pathsel.Select(paths, need)
			require.ErrorContains(t, err, "the latency is unknown")

			// rstream accepts once, so it runs only if it has seen neither probe.
			c.Figures = []pathsel.Figures{{Latency: time.Millisecond}}
			stream, err := (&conn.Dialer{Paths: c.Require(need), FailureTimeout: slowEnough}).Dial("rdma", addr.String())
			require.NoError(t, err)
			_, err = run.Client(stream)
			require.NoError(t, err)
			conntest.RequireStream(t, stream, nil)
			require.NoError(t, stream.Close())
			_, err = run.Elapsed(peer.Wait())
			require.NoError(t, err)
		})
	}
}
