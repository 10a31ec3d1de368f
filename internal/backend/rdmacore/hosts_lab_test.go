//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// These tests use the library as a program does, on the hosts of docs/containers.md.

// settleTime bounds the wait for a listener to follow a change.
const settleTime = 15 * time.Second

// An echoServer is a listener that sends back what it receives.
type echoServer struct {
	*conn.Listener
	network string
}

func serveEcho(t *testing.T, lc conn.ListenConfig, network, host string) echoServer {
	t.Helper()
	l, err := lc.Listen(t.Context(), network, net.JoinHostPort(host, "0"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.(*conn.Conn).Abort()
				_, _ = io.Copy(c, c) // the client checks the echo
			}()
		}
	}()
	return echoServer{l.(*conn.Listener), network}
}

var onAdapters = conn.ListenConfig{Backend: provider.Adapter}

func (s echoServer) at(host string) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr(host), s.Addr().(*net.TCPAddr).AddrPort().Port())
}

// backendAt returns the back end that serves an address, or "".
func (s echoServer) backendAt(host string) provider.Backend {
	for _, b := range s.Bindings() {
		if b.Err == nil && (b.Addr == s.at(host) || b.Addr.Addr().IsUnspecified()) {
			return b.Provider.Backend()
		}
	}
	return ""
}

// dial returns a connection that has echoed some data. The caller aborts it.
func (s echoServer) dial(backend provider.Backend, host string) (*conn.Conn, error) {
	d := conn.Dialer{Backend: backend, Providers: conntest.WithoutSharedMemory()}
	c, err := d.Dial(s.network, s.at(host).String())
	if err != nil {
		return nil, err
	}
	if err := conntest.Echo(c, []byte("hello")); err != nil {
		c.(*conn.Conn).Abort()
		return nil, err
	}
	return c.(*conn.Conn), nil
}

// requireServedOn waits until host can be reached on the named device.
func (s echoServer) requireServedOn(t *testing.T, host, device string) {
	t.Helper()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		c, err := s.dial(provider.Adapter, host)
		require.NoError(t, err)
		defer c.Abort()
		require.Equal(t, device, c.Info().Path.Device)
	}, settleTime, 100*time.Millisecond)
}

// addLinks runs lines in guest 1. When the test ends it deletes the named interfaces,
// and with them their RDMA devices.
func addLinks(t *testing.T, names []string, lines ...string) {
	t.Helper()
	guest := lab.Guest(t, 1)
	t.Cleanup(func() {
		guest.Run(t, "for l in %s; do ip link delete $l; done; %s", strings.Join(names, " "), awaitOnlyRails)
	})
	guest.Run(t, "set -e; %s", strings.Join(lines, "; "))
}

// awaitOnlyRails waits until the guest has only its own three devices.
const awaitOnlyRails = "until set -- /sys/class/infiniband/*; (($# == 3)); do sleep 0.05; done"

// roceDeviceOf returns the name of the RoCE device that is listed for host, or "".
func roceDeviceOf(t *testing.T, host string) string {
	t.Helper()
	devices, err := rdmacore.New(rdmacore.RoCE, nil).Devices()
	require.NoError(t, err)
	for _, d := range devices {
		if slices.Contains(d.Addrs, netip.MustParseAddr(host)) {
			return d.Name
		}
	}
	return ""
}

func TestLabHostTopologies(t *testing.T) {
	guest := lab.Guest(t, 1)
	if !guest.Enter(t) {
		return
	}
	t.Run("Failover", func(t *testing.T) {
		const onBond, onVLAN = "198.19.1.1", "198.19.2.1"
		// The devices come last, because rxe does not survive its interface's going down.
		addLinks(t, []string{"bond7", "member0", "member1"},
			"ip link add bond7 up type bond mode active-backup",
			"for i in 1 0; do ip link add member$i master bond7 type dummy; done",
			"ip link add bond7.5 link bond7 up type vlan id 5",
			"for i in 0 1; do rdma link add bonded$i type rxe netdev member$i; done",
			"ip addr add "+onBond+"/24 dev bond7", "ip addr add "+onVLAN+"/24 dev bond7.5")
		servers := map[string]echoServer{
			onBond: serveEcho(t, onAdapters, "roce", onBond),
			onVLAN: serveEcho(t, onAdapters, "roce", onVLAN),
		}
		packets, err := onAdapters.ListenPacket(t.Context(), "roce", onBond+":0")
		require.NoError(t, err)
		defer packets.Close()
		received := make(chan error, 1)
		go func() {
			_, _, err := packets.ReadFrom(make([]byte, 10))
			received <- err
		}()
		for host, s := range servers {
			s.requireServedOn(t, host, "bonded1")
		}

		guest.Run(t, "ip link set bond7 type bond active_slave member0")
		for host, s := range servers {
			s.requireServedOn(t, host, "bonded0")
		}
		require.EventuallyWithT(t, func(c *assert.CollectT) {
			d := conn.Dialer{Backend: provider.Adapter}
			sender, err := d.DialPacket(t.Context(), "roce", packets.LocalAddr().String())
			require.NoError(c, err)
			defer sender.Close()
			_, err = sender.Write([]byte("hello"))
			require.NoError(c, err)
		}, settleTime, 100*time.Millisecond)
		require.NoError(t, packets.SetReadDeadline(time.Now().Add(settleTime)))
		require.NoError(t, <-received)
	})

	// Both members have the address, and Linux takes the device that appeared first.
	t.Run("BothMembersActive", func(t *testing.T) {
		const host = "198.19.3.1"
		addLinks(t, []string{"bond7", "member0", "member1"},
			"ip link add bond7 up type bond mode balance-xor",
			"for i in 1 0; do ip link add member$i type dummy; rdma link add bonded$i type rxe netdev member$i; "+
				"ip link set member$i master bond7; done",
			"ip addr add "+host+"/24 dev bond7")
		serveEcho(t, onAdapters, "roce", host).requireServedOn(t, host, "bonded1")
	})

	t.Run("Rename", func(t *testing.T) {
		addLinks(t, []string{"plug0"}, "ip link add plug0 up type dummy", "ip addr add 198.19.4.1/24 dev plug0",
			"rdma link add before type rxe netdev plug0")
		s := serveEcho(t, onAdapters, "roce", "")
		old, err := s.dial(provider.Adapter, "198.19.4.1")
		require.NoError(t, err)
		defer old.Abort()

		guest.Run(t, "rdma dev set before name after; ip addr add 198.19.4.2/24 dev plug0")
		s.requireServedOn(t, "198.19.4.2", "after")
		s.requireServedOn(t, "198.19.4.1", "after")
		require.NoError(t, conntest.Echo(old, []byte("still here")))
	})
}

// inContainer returns the options that run a test as nobody, with a /dev/infiniband that
// has only rdma_cm and the files of the given devices. lines run first, as root.
func inContainer(unshare string, devices []string, lines ...string) []lab.Option {
	lines = append(lines,
		"mount -t tmpfs none /mnt", "cp -a /dev/infiniband/rdma_cm /mnt",
		fmt.Sprintf("for f in $(grep -lxE '%s' /sys/class/infiniband_verbs/*/ibdev); do "+
			"f=${f%%/ibdev}; cp -a /dev/infiniband/${f##*/} /mnt; done", strings.Join(devices, "|")),
		"mount --bind /mnt /dev/infiniband", `exec "$@"`)
	wrapper := fmt.Sprintf("unshare %s bash -ec %s container", unshare, lab.Quote(strings.Join(lines, "\n")))
	return []lab.Option{lab.Unprivileged(64 << 20), lab.Wrap(wrapper)}
}

func TestLabContainerOnTheHostsNetwork(t *testing.T) {
	guest := lab.Guest(t, 1)
	if !guest.Enter(t, inContainer("--mount", []string{"rxe1"})...) {
		return
	}
	given := guest.Addr(lab.RXE1).String()
	serveEcho(t, conn.ListenConfig{}, "roce", given).requireServedOn(t, given, "rxe1")

	t.Run("SoftwareServesAWithheldDevicesAddress", func(t *testing.T) {
		withheld := guest.Addr(lab.SIW).String()
		s := serveEcho(t, conn.ListenConfig{}, "iwarp", withheld)
		require.Regexp(t, `/dev/infiniband/uverbs\d+ is missing`, s.Bindings()[0].Err)
		c, err := s.dial("", withheld)
		require.NoError(t, err)
		defer c.Abort()
		require.True(t, c.Info().FellBack)
	})
	t.Run("PrivilegedPort", func(t *testing.T) {
		_, err := onAdapters.Listen(t.Context(), "roce", given+":443")
		require.ErrorIs(t, err, syscall.EACCES)
		require.ErrorContains(t, err, "CAP_NET_BIND_SERVICE")
	})
}

func TestLabContainerWithItsOwnNetwork(t *testing.T) {
	guest := lab.Guest(t, 1)
	options := inContainer("--mount --net", []string{"rxe1", "rxe2", "siw3", "own0", "own1"},
		`nsenter -t 1 -n ip -batch - <<-END
			link add name net1 link rail1 netns $$ type macvlan
			link add name net2 link rail2 netns $$ type ipvlan
			link add name net3 link rail1 netns $$ type vlan id 5
			link add name net4 link rail3 netns $$ type macvlan
		END`,
		`ip -batch - <<-END
			link set lo up
			link add net5 type dummy
			link add net6 type dummy
			link add rail1 type dummy
			$(i=1; for l in net1 net2 net3 net4 net5 net6 rail1; do
				echo link set $l up; echo addr add 198.19.$((i++)).1/24 dev $l
			done)
		END`,
		"rdma link add own0 type rxe netdev net5", "rdma link add own1 type siw netdev net6",
		"mount -t sysfs sys /sys")
	if os.Getenv("LAB_ROLE") == "" {
		defer guest.Run(t, "%s", awaitOnlyRails)
	}
	if !guest.Enter(t, append(options, adapters.Layer(t))...) {
		// A handshake that rxe tried to send from the container would have broken the device.
		guest.Run(t, "rping -s -a %[1]v -p 7999 -C 1 & trap 'kill $! || true' EXIT; "+
			"timeout 20 sh -c 'until rping -c -a %[1]v -p 7999 -C 1; do sleep 0.1; done'", guest.Addr(lab.RXE1))
		return
	}

	for name, host := range map[string]string{"Macvlan": "198.19.1.1", "IPvlan": "198.19.2.1", "VLAN": "198.19.3.1"} {
		t.Run("RXERefuses"+name, func(t *testing.T) { requireRXERefuses(t, host) })
	}

	t.Run("VirtualFunctionOfIWARP", func(t *testing.T) {
		serveEcho(t, conn.ListenConfig{}, "iwarp", "198.19.6.1").requireServedOn(t, "198.19.6.1", "own1")
	})
	t.Run("MacvlanOfIWARP", func(t *testing.T) {
		c, err := serveEcho(t, conn.ListenConfig{}, "iwarp", "198.19.4.1").dial("", "198.19.4.1")
		require.NoError(t, err)
		defer c.Abort()
		require.Equal(t, provider.Software, c.Info().Backend)
		require.False(t, c.Info().FellBack)
	})
	t.Run("NamedAsTheHostsInterface", func(t *testing.T) {
		require.Empty(t, roceDeviceOf(t, "198.19.7.1"))
		_, err := (&conn.Dialer{Backend: provider.Adapter}).Dial("roce", "198.19.7.2:7471")
		require.ErrorIs(t, err, conn.ErrNoDevice)
		require.ErrorContains(t, err, "is on interface rail1, which has no RoCE port")
	})

	// Under an adapter's profile the device still is rxe, so these stop short of sending.
	adapters.Use(t, adapters.MLX5)
	for name, tc := range map[string]struct{ host, device string }{
		"Macvlan":         {"198.19.1.1", "rxe1"},
		"IPvlan":          {"198.19.2.1", "rxe2"},
		"VLAN":            {"198.19.3.1", "rxe1"},
		"VirtualFunction": {"198.19.5.1", "own0"},
	} {
		t.Run(name, func(t *testing.T) {
			require.Equal(t, tc.device, roceDeviceOf(t, tc.host))
			s := serveEcho(t, conn.ListenConfig{}, "roce", tc.host)
			require.Equal(t, provider.Adapter, s.backendAt(tc.host))
			requireReadyToConnect(t, s.at(tc.host), tc.device)
		})
	}
}

// requireRXERefuses checks that nothing is sent from host through its rxe device.
func requireRXERefuses(t *testing.T, host string) {
	t.Helper()
	const reason = "whose parent is in another network namespace"
	s := serveEcho(t, conn.ListenConfig{}, "rdma", host)
	require.Equal(t, provider.Software, s.backendAt(host))
	_, err := onAdapters.ListenPacket(t.Context(), "roce", host+":0")
	require.ErrorContains(t, err, reason)
	_, err = s.dial(provider.Adapter, host)
	require.ErrorIs(t, err, conn.ErrNoDevice)
	require.ErrorContains(t, err, reason)
	c, err := s.dial("", host)
	require.NoError(t, err)
	defer c.Abort()
	require.True(t, c.Info().FellBack)
}

// requireReadyToConnect checks that a dial gets as far as a queue pair on the device.
func requireReadyToConnect(t *testing.T, remote netip.AddrPort, device string) {
	t.Helper()
	p := rdmacore.New(rdmacore.RoCE, nil)
	path, err := p.Route(t.Context(), verbs.Query{Remote: remote})
	require.NoError(t, err)
	qp, err := p.NewQP(t.Context(), path, conformance.Config())
	require.NoError(t, err)
	defer qp.Close()
	require.Equal(t, device, qp.Info().Path.Device)
}

// TestLabSandbox takes away one thing after another, in one process.
func TestLabSandbox(t *testing.T) {
	guest := lab.Guest(t, 1)
	if !guest.Enter(t) {
		return
	}
	host := guest.Addr(lab.RXE1).String()

	// The first listen loads the libraries and their drivers, so each step of that fails in turn.
	t.Run("FewDescriptors", func(t *testing.T) {
		for spare := 0; ; spare++ {
			restore := lab.LeaveDescriptors(t, spare)
			l, err := onAdapters.Listen(t.Context(), "roce", host+":0")
			restore()
			if err == nil {
				t.Logf("a listener needs %d descriptors", spare)
				require.NoError(t, l.Close())
				break
			}
			require.ErrorIs(t, err, syscall.EMFILE, "with %d", spare)
			require.NotErrorIs(t, err, conn.ErrNoDevice, "with %d", spare)
			require.ErrorContains(t, err, "ulimit -n")
			require.Less(t, spare, 30)
		}
	})

	t.Run("BindingsOutlastAShortage", func(t *testing.T) {
		const added = "198.19.8.1"
		s := serveEcho(t, onAdapters, "roce", "")
		adder := guest.Start(t, "read; ip addr add %s/32 dev rail1; sleep 0.5; echo added", added)
		defer guest.Run(t, "ip addr delete %s/32 dev rail1", added)
		restore := lab.LeaveDescriptors(t, 0)
		adder.Send("")
		adder.WaitFor("added")
		during := s.backendAt(host)
		_, err := s.dial(provider.Adapter, host)
		restore()
		require.Equal(t, provider.Adapter, during)
		require.ErrorIs(t, err, syscall.EMFILE)
		require.ErrorContains(t, err, "ulimit -n")
		s.requireServedOn(t, added, "rxe1")
	})

	t.Run("DroppedPrivileges", func(t *testing.T) {
		siw := guest.Addr(lab.SIW).String()
		s := serveEcho(t, conn.ListenConfig{}, "iwarp", siw)
		require.Equal(t, provider.Adapter, s.backendAt(siw))
		require.NoError(t, syscall.Setuid(65534))

		// The listener finds out when it cannot read a request.
		guest.Start(t, "rping -c -a %s -p %d -C 1", siw, s.at(siw).Port())
		require.Eventually(t, func() bool { return s.backendAt(siw) == provider.Software }, settleTime, 50*time.Millisecond)
		const remedy = "drop privileges before the program starts"
		require.ErrorContains(t, s.Bindings()[0].Err, remedy)
		_, err := s.dial(provider.Adapter, siw)
		require.ErrorIs(t, err, syscall.EACCES)
		require.ErrorContains(t, err, remedy)
		c, err := s.dial("", siw)
		require.NoError(t, err)
		c.Abort()
	})
}

func TestLabDevicesWithoutNetlink(t *testing.T) {
	guest := lab.Guest(t, 1)
	if !guest.Enter(t) {
		return
	}
	lab.DenyNetlink(t)
	t.Run("SoftwareStandsInForSIW", func(t *testing.T) {
		s := serveEcho(t, conn.ListenConfig{}, "iwarp", "")
		require.ErrorContains(t, s.Bindings()[0].Err, "no driver for siw3 without netlink")
		c, err := s.dial("", guest.Addr(lab.SIW).String())
		require.NoError(t, err)
		require.True(t, c.Info().FellBack)
		require.NoError(t, c.Close())
	})
	t.Run("Replug", func(t *testing.T) {
		const host, plug = "198.19.9.1", "rdma link add rxe7 type rxe netdev plug0"
		addLinks(t, []string{"plug0"}, "ip link add plug0 up type dummy", "ip addr add "+host+"/24 dev plug0", plug)
		s := serveEcho(t, onAdapters, "roce", host)
		s.requireServedOn(t, host, "rxe7")
		guest.Run(t, "timeout 20 rdma link delete rxe7; %s", plug)
		s.requireServedOn(t, host, "rxe7")
	})

	// Each call then works only if it runs on the right thread.
	t.Run("DroppedPrivilegesBeforeOpening", func(t *testing.T) {
		require.NoError(t, syscall.Setuid(65534))
		d := conn.Dialer{Backend: provider.Adapter}
		closedPort := netip.AddrPortFrom(guest.Addr(lab.RXE2), 1).String()
		for try := 1; ; try++ {
			_, err := d.Dial("roce", closedPort)
			if !errors.Is(err, conn.ErrNoListener) {
				require.ErrorContains(t, err, "drop privileges before the program starts")
				t.Logf("dial %d was refused", try)
				return
			}
			require.Less(t, try, 1000)
		}
	})
}
