//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package ib_test

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/ib"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The server's ports. The subnet's policy gives the last one a service level of its own.
const (
	streamPort   = 7471
	endpointPort = 7472
	policyPort   = 7002
)

// A variation is a kind of subnet, which some of the face's rules make.
type variation struct {
	name          string
	rules         []string
	grh, omniPath bool
}

var variations = []variation{
	{name: "no GRH"},
	{name: "GRH for the peer", rules: []string{"ib_peers_require_grh"}, grh: true},
	{name: "GRH required", rules: []string{"ib_port_requires_grh"}, grh: true},
	{name: "Omni-Path", rules: []string{"ib_omni_path"}, omniPath: true},
}

func (v variation) use(t *testing.T) {
	adapters.Use(t, adapters.Plain)
	for _, rule := range v.rules {
		adapters.Enable(t, rule)
	}
	t.Cleanup(ib.CloseIdle) // its cache has this variation's paths
}

// text is what the server's endpoints expose. It takes several packets of any MTU.
var text = conformance.Pattern(1, 20000)

// serve runs servers under each variation that its input names, until the next line.
func serve(t *testing.T) {
	input := bufio.NewScanner(os.Stdin)
	for input.Scan() {
		i := slices.IndexFunc(variations, func(v variation) bool { return v.name == input.Text() })
		t.Run(variations[i].name, func(t *testing.T) {
			variations[i].use(t)
			var servers sync.WaitGroup
			t.Cleanup(servers.Wait)
			echoStreams(t, &servers, streamPort)
			echoStreams(t, &servers, policyPort)
			exposeText(t, &servers)
			echoDatagrams(t, &servers)
			fmt.Println("serving")
			input.Scan()
		})
	}
}

func echoStreams(t *testing.T, servers *sync.WaitGroup, port int) {
	l, err := conn.Listen("ib", fmt.Sprint(":", port))
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	servers.Go(func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			_, _ = io.Copy(c, c)
			_ = c.Close()
		}
	})
}

func exposeText(t *testing.T, servers *sync.WaitGroup) {
	ctx := t.Context()
	l, err := new(conn.ListenConfig).ListenEndpoint(ctx, "ib", fmt.Sprint(":", endpointPort))
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	expose := func(ep *conn.Endpoint) ([]byte, error) {
		x, err := ep.Expose(text, conn.RemoteRead)
		if err != nil {
			return nil, err
		}
		return binary.Append(nil, binary.BigEndian, x.Remote())
	}
	servers.Go(func() {
		for req, err := l.Next(ctx); err == nil; req, err = l.Next(ctx) {
			if ep, err := req.Accept(ctx, conn.EndpointConfig{Prepare: expose}); assert.NoError(t, err) {
				_, _ = ep.Receive(ctx) // until the client closes
				_ = ep.Close()
			}
		}
	})
}

func echoDatagrams(t *testing.T, servers *sync.WaitGroup) {
	c, err := conn.ListenPacket("ib", serverAddr(streamPort))
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	servers.Go(func() {
		buf := make([]byte, 4096)
		for n, from, err := c.ReadFrom(buf); err == nil; n, from, err = c.ReadFrom(buf) {
			_, err := c.WriteTo(buf[:n], from)
			assert.NoError(t, err)
		}
	})
}

func serverAddr(port uint16) string {
	return netip.AddrPortFrom(lab.Numbered(2).Addr(adapters.SubnetRail), port).String()
}

// A client is guest 1, under one variation.
type client struct {
	variation
	subnet *adapters.Subnet
}

// TestLabInfiniBand runs on an emulation: the strict layer's InfiniBand face, with
// OpenSM as the subnet administrator, and rxe to carry the data between two guests.
func TestLabInfiniBand(t *testing.T) {
	subnet := adapters.StartSubnet(t)
	if lab.Role() == "server" {
		serve(t)
		return
	}
	if !lab.InGuest(t, 1, subnet.Options(t, 1)...) {
		return
	}
	server := lab.Guest(t, 2).Spawn(t, "server", subnet.Options(t, 2)...)
	for i, v := range variations {
		t.Run(v.name, func(t *testing.T) {
			server.Send(v.name)
			defer server.Send("stop")
			v.use(t)
			server.WaitFor("serving")
			c := client{v, subnet}
			t.Run("stream on the kernel's path", c.testKernelsPath)
			t.Run("endpoint on a chosen path", c.testChosenPath)
			t.Run("datagrams", c.testDatagrams)
			if i == 0 {
				t.Run("IPv6 and a service ID", c.testServiceID)
				t.Run("wrong LID", c.testWrongLID)
			}
		})
	}
	server.CloseInput()
	server.Wait()
}

// requireRoutes checks the latest route of a kind at each end against the path that
// OpenSM gives for some flags of saquery. It returns the client's route.
func (c client) requireRoutes(t *testing.T, kind, flags string) adapters.Route {
	t.Helper()
	forward := c.subnet.AskOpenSM(t, 1, 2, flags)
	const mtu2048, mtu8192 = 4, 6
	if c.omniPath && forward.MTU == mtu2048 {
		forward.MTU = mtu8192
	}
	back := forward
	back.SourceLID, back.DestinationLID = forward.DestinationLID, forward.SourceLID
	if kind == adapters.Handle {
		forward.MTU, back.MTU = 0, 0
		back.Rate = 0 // a datagram does not tell its receiver the rate
	}
	if c.grh {
		forward.GID, back.GID = c.subnet.GID(t, 2), c.subnet.GID(t, 1)
	}
	for guest, want := range map[int]adapters.Route{1: forward, 2: back} {
		routes := c.subnet.TakeRoutes(t, guest, kind)
		require.NotEmpty(t, routes, "guest %d", guest)
		require.Equal(t, want, routes[len(routes)-1], "guest %d", guest)
	}
	t.Logf("%s: %+v", kind, forward)
	return forward
}

// echo dials a stream, checks that it carries data both ways, and returns its path.
func echo(t *testing.T, d conn.Dialer, address string) *provider.InfiniBandPath {
	t.Helper()
	c, err := d.DialContext(t.Context(), "ib", address)
	require.NoError(t, err)
	defer c.Close()
	require.NoError(t, c.SetDeadline(time.Now().Add(lab.Patience)))
	_, err = c.Write(text)
	require.NoError(t, err)
	got := make([]byte, len(text))
	_, err = io.ReadFull(c, got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(text, got))
	info := c.(*conn.Conn).Info()
	require.Equal(t, provider.Adapter, info.Backend)
	require.Equal(t, info.Path.InfiniBand.MTU, info.Path.MTU.Value)
	return info.Path.InfiniBand
}

func (c client) testKernelsPath(t *testing.T) {
	path := echo(t, conn.Dialer{Class: qos.Bulk}, serverAddr(streamPort))
	route := c.requireRoutes(t, adapters.QueuePair, "--qos_class 2")
	assert.Equal(t, 2, route.ServiceLevel)
	assert.EqualValues(t, route.DestinationLID, path.DestinationLID)
	assert.EqualValues(t, route.ServiceLevel, path.ServiceLevel)
	assert.Equal(t, 128<<route.MTU, path.MTU)
}

func (c client) testServiceID(t *testing.T) {
	echo(t, conn.Dialer{}, netip.AddrPortFrom(lab.Numbered(2).Addr6(adapters.SubnetRail), policyPort).String())
	route := c.requireRoutes(t, adapters.QueuePair, fmt.Sprint("--service_id ", 0x0106<<16|policyPort))
	assert.Equal(t, 2, route.ServiceLevel)
}

// choose lists the paths to the server's endpoints, and returns one on which neither
// end has its first LID.
func (c client) choose(t *testing.T, class qos.Class) provider.Path {
	t.Helper()
	config := pathsel.Config{Class: class, Probe: pathsel.ProbeNothing}
	paths, err := config.Enumerate(t.Context(), "ib", serverAddr(endpointPort))
	require.NoError(t, err)
	require.Len(t, paths, 16, "%v", paths[0].Notes)
	source, destination := c.subnet.LID(t, 1)+1, c.subnet.LID(t, 2)+3
	i := slices.IndexFunc(paths, func(p provider.Path) bool {
		return int(p.InfiniBand.SourceLID) == source && int(p.InfiniBand.DestinationLID) == destination
	})
	require.GreaterOrEqual(t, i, 0)
	require.Len(t, paths[i].InfiniBand.Forward, 3, "a leaf, a spine and a leaf: %v", paths[i].Notes)
	return paths[i]
}

func (c client) testChosenPath(t *testing.T) {
	class := qos.LowLatency
	if c.omniPath {
		class = qos.Bulk // the policy does not limit its MTU
	}
	path := c.choose(t, class)
	d := conn.Dialer{Class: class, Paths: pathsel.Use(path)}
	ep, err := d.DialEndpoint(t.Context(), "ib", serverAddr(endpointPort), conn.EndpointConfig{})
	require.NoError(t, err)
	defer ep.Close()
	var remote conn.Remote
	_, err = binary.Decode(ep.PrivateData(), binary.BigEndian, &remote)
	require.NoError(t, err)
	got := make([]byte, len(text))
	require.NoError(t, ep.Read(t.Context(), remote, got))
	require.True(t, bytes.Equal(text, got))
	assert.True(t, ep.Info().ClassApplied)

	route := c.requireRoutes(t, adapters.QueuePair, fmt.Sprintf("--qos_class %d --slid %d --dlid %d",
		class.QoSClass(), path.InfiniBand.SourceLID, path.InfiniBand.DestinationLID))
	assert.EqualValues(t, class.QoSClass(), route.ServiceLevel)
}

func (c client) testWrongLID(t *testing.T) {
	path := c.choose(t, qos.DefaultClass)
	path.InfiniBand.DestinationLID += 4
	ib.CloseIdle() // its listing would show that the path is stale
	d := conn.Dialer{FailureTimeout: time.Second, Paths: pathsel.Use(path)}
	_, err := d.DialEndpoint(t.Context(), "ib", serverAddr(endpointPort), conn.EndpointConfig{})
	require.ErrorIs(t, err, conn.ErrUnreachable)
	assert.Empty(t, c.subnet.TakeRoutes(t, 2, adapters.QueuePair))
}

func (c client) testDatagrams(t *testing.T) {
	d := conn.Dialer{Class: qos.Background}
	p, err := d.DialPacket(t.Context(), "ib", serverAddr(streamPort))
	require.NoError(t, err)
	defer p.Close()
	require.NoError(t, p.SetDeadline(time.Now().Add(lab.GuestTimeout*2)))
	_, err = p.Write(text[:512])
	require.NoError(t, err)
	got := make([]byte, 4096)
	n, err := p.Read(got)
	require.NoError(t, err)
	require.Equal(t, text[:512], got[:n])
	route := c.requireRoutes(t, adapters.Handle, "--qos_class 3")
	assert.Equal(t, 3, route.ServiceLevel)

	_, err = p.Write(text[:513])
	require.ErrorAs(t, err, new(*conn.SizeError), "the policy limits the class's MTU")
}
