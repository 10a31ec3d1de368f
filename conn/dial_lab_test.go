//go:build lab

package conn_test

import (
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// dialEach makes n dials with default settings, some at once, and checks the provider of each.
func dialEach(n, atOnce int, address, want string) error {
	var g errgroup.Group
	g.SetLimit(atOnce)
	for i := range n {
		g.Go(func() error {
			c, err := conn.Dial("rdma", address)
			if err != nil {
				return fmt.Errorf("dial %d: %w", i, err)
			}
			defer c.(*conn.Conn).Abort()
			if got := providerName(c); got != want {
				return fmt.Errorf("dial %d got %s, and not %v", i, got, c.(*conn.Conn).Info().Others)
			}
			return nil
		})
	}
	return g.Wait()
}

// stopFor stops p, and lets it continue after d.
func stopFor(t *testing.T, p *lab.Process, d time.Duration) {
	p.Signal("STOP")
	continued := make(chan struct{})
	time.AfterFunc(d, func() {
		defer close(continued)
		p.Signal("CONT")
	})
	t.Cleanup(func() { <-continued })
}

var deviceDials = flag.Int("device-dials", 24, "dials on each device in TestLabEveryDialUsesTheDevice")

// Half of the dials begin with the process's first, and half with the listener stopped.
func TestLabEveryDialUsesTheDevice(t *testing.T) {
	withEchoPeer(t, func(_ lab.Machine, peer echoPeer) {
		port := peer.listen(t, echoRequest{})
		dialBothDevices := func() {
			var g errgroup.Group
			for _, b := range labDevices {
				g.Go(func() error {
					return dialEach(*deviceDials/2, 4, peer.address(b, port), b.rail.Network()+"/adapter")
				})
			}
			require.NoError(t, g.Wait())
		}
		dialBothDevices()
		stopFor(t, peer.process, 3*time.Second)
		dialBothDevices()
		require.Zero(t, conn.ReadProcessStats().Fallbacks)
	}, lab.Args(fmt.Sprint("-device-dials=", *deviceDials)))
}

// A host with no RoCE is as silent to an adapter as one behind a filter.
func TestLabAdapterToAHostWithoutRoCE(t *testing.T) {
	if lab.Role() != "dialer" {
		address := netip.AddrPortFrom(lab.Host.Addr(lab.RXE1), 0).String()
		l := conntest.Setup{Network: "rdma", Address: address}.Listener(t)
		lab.Guest(t, 2).Spawn(t, "dialer", lab.Env("ADDR", l.Addr())).WaitFor("^both fell back")
		return
	}
	for _, remembered := range []bool{false, true} {
		c, err := conn.Dial("rdma", os.Getenv("ADDR"))
		require.NoError(t, err)
		info := c.(*conn.Conn).Info()
		c.(*conn.Conn).Abort()
		require.Equal(t, "iwarp/software", providerName(c))
		require.True(t, info.FellBack)
		require.Equal(t, remembered, info.Remembered, info.Others)
	}
	require.EqualValues(t, 2, conn.ReadProcessStats().Fallbacks)
	fmt.Println("both fell back") // the process would exit only when the adapter's attempt has timed out
}

func TestLabDevicesFreeADialsContext(t *testing.T) {
	if !lab.InGuest(t, 2) {
		return
	}
	for _, b := range labDevices {
		s := b.setup(netip.AddrPortFrom(lab.Guest(t, 2).Addr(b.rail), 0))
		requireDialsFreeTheirContext(newEndpointTest(t, s), b == labRXE)
	}
}

func TestLabNoDeviceReachesAStoppedListenerOnRXE(t *testing.T) {
	guest := lab.Guest(t, 1)
	addr := netip.AddrPortFrom(guest.Addr(lab.RXE1), lab.Port(t))
	peer := guest.Start(t, "%s", rstreamPingPong.ServerCommand(addr))
	peer.WaitFor("^name")
	stopFor(t, peer, 1500*time.Millisecond)
	start := time.Now()
	c, err := conn.Dial("rdma", addr.String())
	require.NoError(t, err)
	defer c.Close()
	require.Greater(t, time.Since(start), time.Second, "the listener was not stopped")
	_, err = rstreamPingPong.Client(c)
	require.NoError(t, err)
	peer.Wait()
}

func TestLabRefusalIsPrompt(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	link := lab.NewLink(t, lab.Shape{RoundTrip: time.Millisecond})
	address := netip.AddrPortFrom(link.Far, 7471).String()
	_, err := net.Dial("tcp", address)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)

	d := conn.Dialer{Source: link.Near, FailureTimeout: time.Minute}
	for _, protocol := range []int{syscall.IPPROTO_UDP, syscall.IPPROTO_ICMP} {
		restore := link.Drop(func(p lab.Packet) bool { return p.Protocol == protocol })
		start := time.Now()
		_, err = d.Dial("rdma", address)
		requireFatal(t, err, "dial", conn.ErrNoListener)
		require.ErrorContains(t, err, "peer unreachable [roce/software: connect]")
		_, err = d.DialEndpoint(t.Context(), "rdma", address, conn.EndpointConfig{})
		requireFatal(t, err, "dial", conn.ErrNoListener)
		t.Log("two dials took", time.Since(start))
		require.Less(t, time.Since(start), 10*time.Second)
		restore()
	}
}

func TestLabDialOverABadLink(t *testing.T) {
	for name, shape := range map[string]lab.Shape{
		"distant": {RoundTrip: 300 * time.Millisecond},
		"lossy":   {RoundTrip: 20 * time.Millisecond, LossPercent: 5},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if !lab.Isolate(t) {
				return
			}
			link := lab.NewLink(t, shape)
			t.Cleanup(func() { time.Sleep(2 * shape.RoundTrip) }) // disconnections have to cross before the link goes
			listen := func(network string, lc conn.ListenConfig) string {
				address := netip.AddrPortFrom(link.Far, 0).String()
				return conntest.Setup{Network: network, Address: address, Listen: lc}.Listener(t).Addr().String()
			}
			// Both ends of the link are on this host, so shared memory would go around it.
			require.NoError(t, dialEach(16, 16, listen("iwarp", conn.ListenConfig{}), "iwarp/software"))
			require.NoError(t, dialEach(16, 16, listen("roce", conn.ListenConfig{}), "roce/software"))
			if shape.LossPercent == 0 {
				// Software RoCE needs one round trip fewer, but is still the second choice.
				both := listen("rdma", conn.ListenConfig{Providers: conntest.WithoutSharedMemory()})
				require.NoError(t, dialEach(1, 1, both, "iwarp/software"))
			}
		})
	}
}
