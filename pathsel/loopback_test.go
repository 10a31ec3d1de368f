package pathsel_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestMain(m *testing.M) { conntest.Main(m) }

// patient is a Timeout that no loaded machine reaches.
const patient = time.Minute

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

// converse dials, has a word echoed, and returns what the connection got.
func converse(t *testing.T, d conn.Dialer, network, address string) conn.Info {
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

func TestLoopback(t *testing.T) {
	software := []provider.Provider{iwarp.Software(iwarp.Config{})}
	rack := qos.Label{Kind: "rack", Name: "r1"}
	server := serveEcho(t, conn.ListenConfig{Providers: software, Advertise: conn.Advertise{Labels: []qos.Label{rack}}}, "rdma", "127.0.0.1:0")
	address := server.Addr().String()

	config := pathsel.Config{Providers: software, Probe: pathsel.ProbeBandwidth, Timeout: patient}
	paths, err := config.Enumerate(t.Context(), "rdma", address)
	require.NoError(t, err)
	require.Len(t, paths, 1)
	p := paths[0]
	assert.Equal(t, qos.Figure[bool]{Value: true, Source: qos.Measured}, p.Reachable)
	assert.Equal(t, []qos.Source{qos.Reported, qos.Measured, qos.Measured}, []qos.Source{p.MTU.Source, p.Latency.Source, p.Bandwidth.Source}, p.Notes)
	assert.Equal(t, []qos.Component{{Kind: "rack", Side: qos.Remote, Name: "r1", Source: qos.Configured}}, p.Components)

	chosen, err := pathsel.Select(paths, qos.Requirements{Class: qos.Bulk})
	require.NoError(t, err)
	assert.Equal(t, qos.Bulk, converse(t, conn.Dialer{Paths: pathsel.Use(chosen...)}, "rdma", address).Class)
	assert.EqualValues(t, 1, server.accepted.Load(), "probes are not accepted")

	_, err = (&conn.Dialer{Paths: pathsel.Use(chosen...)}).Dial("rdma", "127.0.0.1:1")
	require.ErrorContains(t, err, fmt.Sprintf("lead to %q", address))
	_, err = (&conn.Dialer{Paths: pathsel.Use()}).Dial("rdma", address)
	require.ErrorContains(t, err, "no path")

	server.Close()
	_, err = (&conn.Dialer{Providers: software, Paths: pathsel.Require(qos.Requirements{})}).Dial("rdma", address)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
}

func TestBadArguments(t *testing.T) {
	for want, c := range map[string]pathsel.Config{
		"Providers[0]":   {Providers: make([]provider.Provider, 1)},
		"65 Addrs":       {Addrs: make([]netip.Addr, 65)},
		"Addrs[0]":       {Addrs: []netip.Addr{netip.IPv4Unspecified()}},
		"FlowLabels":     {FlowLabels: 65},
		"Probe 9":        {Probe: 9},
		"Timeout":        {Timeout: -1},
		"Interval":       {Interval: 1},
		"Figures[0]":     {Figures: []pathsel.Figures{{Latency: -1}}},
		"needs a name":   {Labels: []qos.Label{{Kind: "rack"}}},
		"another family": {Source: netip.IPv6Loopback()},
	} {
		_, err := c.Enumerate(t.Context(), "rdma", "127.0.0.1:1")
		assert.ErrorContains(t, err, want)
	}
	_, err := pathsel.Enumerate(t.Context(), "rdma", "127.0.0.1")
	require.ErrorContains(t, err, "missing port")
	for u := range pathsel.Watch(t.Context(), "tcp", "127.0.0.1:1") {
		err = u.Err
	}
	require.ErrorContains(t, err, "unknown network")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = pathsel.Enumerate(ctx, "iwarp", "127.0.0.1:1")
	require.ErrorIs(t, err, context.Canceled)

	for want, a := range map[string]conn.Advertise{
		"over the limit": {Labels: make([]qos.Label, 33)}, "one kind": {Labels: make([]qos.Label, 1)}, "Only": {Only: make([]netip.Prefix, 1)},
	} {
		_, err := (&conn.ListenConfig{Advertise: a}).Listen(t.Context(), "iwarp", "127.0.0.1:0")
		assert.ErrorContains(t, err, want)
	}
}
