package conn_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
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
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

var errForbidden = errors.New("that address is forbidden")

// A callLog holds a line for each call of a hook.
type callLog struct {
	mu    sync.Mutex
	lines []string
}

func (l *callLog) add(format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, fmt.Sprintf(format, args...))
}

// take returns the lines, and forgets them.
func (l *callLog) take() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	lines := l.lines
	l.lines = nil
	return lines
}

// control returns a Control function that logs its calls, and returns err.
func (l *callLog) control(err error) func(string, string, syscall.RawConn) error {
	return func(network, address string, c syscall.RawConn) error {
		l.add("%s %s socket=%v", network, address, conn.HasSocket(c))
		return err
	}
}

// forbid returns a Control function that refuses one host.
func forbid(host netip.Addr) func(string, string, syscall.RawConn) error {
	return func(_, address string, _ syscall.RawConn) error {
		if netip.MustParseAddrPort(address).Addr() == host {
			return errForbidden
		}
		return nil
	}
}

// Control functions that use the socket.
var socketUsers = map[string]func(string, string, syscall.RawConn) error{
	"ReturnsTheError": func(_, _ string, c syscall.RawConn) error { return c.Control(func(uintptr) {}) },
	"DropsTheError": func(_, _ string, c syscall.RawConn) error {
		_ = c.Control(func(uintptr) {})
		return nil
	},
}

// besideLoopback returns two simulated hosts that also have software iWARP, in real time.
// The listener has every address, and the dialer reaches it over TCP only on loopback.
func besideLoopback(t *testing.T) (s conntest.Setup, adapter netip.Addr) {
	f, a, b := simfabric.Pair(simfabric.Config{}, 1)
	t.Cleanup(f.Close)
	software := iwarp.Software(iwarp.Config{DisablePortMapper: true})
	return conntest.Setup{
		Network: "rdma", Address: ":0",
		Dialer: conn.Dialer{Providers: append(a.Providers(), software), Upgrade: true},
		Listen: conn.ListenConfig{Providers: append(b.Providers(), software), Upgrade: true},
	}, b.Port(0).Addr()
}

// at returns host with l's port.
func at(host string, l net.Listener) string {
	return net.JoinHostPort(host, fmt.Sprint(l.Addr().(*net.TCPAddr).Port))
}

func TestControlSeesWhatNetWouldShowIt(t *testing.T) {
	t.Parallel()
	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		var ours, nets callLog
		s := softwareIWARP()
		s.Address = address
		s.Listen.Control, s.Dialer.Control = ours.control(nil), ours.control(nil)
		l := s.Listener(t)
		tcp, err := (&net.ListenConfig{Control: nets.control(nil)}).Listen(t.Context(), "tcp", address)
		require.NoError(t, err)
		tcp.Close()
		// Package net calls Control again if it finds that the system has no Multipath TCP.
		require.Equal(t, slices.Compact(nets.take()), ours.take())

		s.Dial(t, l)
		c, err := (&net.Dialer{Control: nets.control(nil)}).Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		c.Close()
		require.Equal(t, nets.take(), ours.take())
	}
}

func TestARefusalByControlIsNotTakenForTheNetworks(t *testing.T) {
	t.Parallel()
	s := conntest.Setup{Network: "rdma", Address: "127.0.0.1:0"}
	l := s.Listener(t)
	bindError := os.NewSyscallError("bind", syscall.EADDRINUSE)
	for _, refusal := range []error{errForbidden, syscall.ECONNREFUSED, syscall.EACCES, bindError} {
		var calls callLog
		d := conn.Dialer{Control: calls.control(refusal)}
		_, err := d.Dial("rdma", l.Addr().String())
		require.ErrorIs(t, err, refusal)
		require.NotErrorIs(t, err, conn.ErrNoListener)
		require.ErrorContains(t, err, ": Control: "+refusal.Error())
		require.Contains(t, calls.take(), fmt.Sprintf("tcp4 %v socket=true", l.Addr()))

		lc := conn.ListenConfig{Control: calls.control(refusal)}
		_, err = lc.Listen(t.Context(), "iwarp", "127.0.0.1:1")
		require.ErrorIs(t, err, refusal)
		require.ErrorContains(t, err, ": Control: "+refusal.Error())
	}
	require.False(t, s.Dial(t, l).Info().Remembered)
}

func TestControlRefusesWhereThereIsNoSocket(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, h *twoHosts) {
		var calls callLog
		address := netip.AddrPortFrom(h.b.Port(0).Addr(), 7).String()
		h.Dialer.Control, h.Listen.Control = calls.control(errForbidden), calls.control(errForbidden)
		refused := func(op, network string, err error) {
			t.Helper()
			requireFatal(t.T, err, op, errForbidden)
			require.Equal(t, []string{network + " " + address + " socket=false"}, calls.take())
		}
		_, err := h.Dialer.DialStream(t.ctx, "rdma", address)
		refused("dial", "tcp4", err)
		_, err = h.Dialer.DialEndpoint(t.ctx, "rdma", address, conn.EndpointConfig{})
		refused("dial", "tcp4", err)
		_, err = h.Dialer.DialPacket(t.ctx, "rdma", address)
		refused("dial", "udp4", err)
		_, err = h.Listen.Listen(t.ctx, "rdma", address)
		refused("listen", "tcp4", err)
		_, err = h.Listen.ListenEndpoint(t.ctx, "rdma", address)
		refused("listen", "tcp4", err)
		_, err = h.Listen.ListenPacket(t.ctx, "rdma", address)
		refused("listen", "udp4", err)
		require.Zero(t, h.Stats())
	})
}

func TestAFailedControlLeavesNothingListening(t *testing.T) {
	t.Parallel()
	s, adapter := besideLoopback(t)
	var calls callLog
	s.Listen.Control = calls.control(nil)
	s.Listener(t)
	require.Equal(t, "tcp6 [::]:0 socket=false", calls.take()[0], "an adapter's addresses stand for the wildcard")

	s.Listen.Control = func(network, _ string, c syscall.RawConn) error {
		if conn.HasSocket(c) && network == "tcp6" {
			return errForbidden
		}
		return nil
	}
	_, err := s.Listen.Listen(t.Context(), "rdma", ":7")
	require.ErrorIs(t, err, errForbidden, "neither IPv4 alone nor the adapter alone will do")

	s.Listen.Providers, s.Listen.Upgrade = s.Listen.Providers[:1], false
	s.Address = netip.AddrPortFrom(adapter, 7).String()
	s.Listener(t)
}

func TestAProviderThatCannotTakeSocketOptionsIsNotUsed(t *testing.T) {
	t.Parallel()
	for name, control := range socketUsers {
		t.Run(name, func(t *testing.T) {
			s, _ := besideLoopback(t)
			l := s.Listener(t)
			s.Dialer.Control = control
			c, err := s.Dialer.DialStream(t.Context(), "rdma", at("127.0.0.1", l))
			require.NoError(t, err)
			defer c.Close()
			info := c.Info()
			assert.Equal(t, provider.Software, info.Backend)
			assert.True(t, info.FellBack)
			assert.Contains(t, fmt.Sprint(info.Others), "conn.HasSocket")

			s.Listen.Control = control
			bindings := s.Listener(t).Bindings()
			require.Len(t, bindings, 2)
			assert.ErrorContains(t, bindings[0].Err, "conn.HasSocket")
			assert.NoError(t, bindings[1].Err)
		})
	}
}

func TestControlSeesTheAddressOfAnUpgrade(t *testing.T) {
	t.Parallel()
	s, adapter := besideLoopback(t)
	l := s.Listener(t)
	dial := func() conn.Info {
		c, err := s.Dialer.DialStream(t.Context(), "rdma", at("127.0.0.1", l))
		require.NoError(t, err)
		defer c.Close()
		return c.Info()
	}
	s.Dialer.Control = forbid(adapter)
	info := dial()
	require.False(t, info.Upgraded)
	require.Contains(t, fmt.Sprint(info.Others), errForbidden.Error())

	s.Dialer.Control = forbid(netip.Addr{})
	require.True(t, dial().Upgraded)
}

func TestControlSeesProbes(t *testing.T) {
	withTwoHosts(t, 2, func(t *testing.T, h *twoHosts) {
		h.Address = ":0"
		first, second := h.b.Port(0), h.b.Port(1)
		address := at(first.Addr().String(), h.Listener(t))
		h.Dialer.Paths = pathsel.Require(qos.Requirements{Survive: qos.Port})

		h.Dialer.Control = forbid(first.Addr())
		_, err := h.Dialer.Dial("rdma", address)
		require.ErrorIs(t, err, errForbidden)
		require.Zero(t, h.Stats())

		h.Dialer.Control = forbid(second.Addr()) // which the listener advertises
		_, err = h.Dialer.Dial("rdma", address)
		require.ErrorIs(t, err, errForbidden)
		require.Zero(t, second.Link().Stats())
	})
}

func TestAListingThatControlCutShortIsNotShared(t *testing.T) {
	withTwoHosts(t, 2, func(t *testing.T, h *twoHosts) {
		h.Address = ":0"
		near, far := h.b.Port(0), h.b.Port(1)
		far.Link().Impair(simfabric.Faults{Delay: 5 * time.Millisecond})
		address := at(far.Addr().String(), h.Listener(t))
		h.Dialer.Paths = pathsel.Require(qos.Requirements{})
		reached := func(forbidden netip.Addr) netip.Addr {
			h.Dialer.Control = forbid(forbidden)
			c, err := h.Dialer.DialStream(t.Context(), "rdma", address)
			require.NoError(t, err)
			defer c.Close()
			return c.Info().Path.Remote.Addr()
		}
		require.Equal(t, far.Addr(), reached(near.Addr()))
		require.Equal(t, near.Addr(), reached(netip.Addr{}))
		require.Equal(t, far.Addr(), reached(near.Addr()), "the listing is shared, and the refusal still holds")
	})
}

func TestControlContextAlwaysHasTheDialsValues(t *testing.T) {
	type key struct{}
	setUp := func(t *testing.T, h *twoHosts) (context.Context, *callLog) {
		var calls callLog
		h.Dialer.Control = calls.control(errForbidden)
		h.Dialer.ControlContext = func(ctx context.Context, _, address string, _ syscall.RawConn) error {
			assert.Equal(t, "tenant", ctx.Value(key{}))
			calls.add("%s", address)
			return ctx.Err()
		}
		return context.WithValue(t.Context(), key{}, "tenant"), &calls
	}
	t.Run("AnAdapterThatMayOutliveTheDial", func(t *testing.T) {
		withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
			h.adapterAndSoftware(nil)
			ctx, calls := setUp(t, h)
			c, err := h.Dialer.DialStream(ctx, "rdma", h.Listener(t).Addr().String())
			require.NoError(t, err)
			defer c.Close()
			require.Len(t, calls.take(), 1)
		})
	})
	t.Run("APathThatIsDialedAgain", func(t *testing.T) {
		withTwoHosts(t, 2, func(t *testing.T, h *twoHosts) {
			h.Address = ":0"
			l := h.Listener(t)
			h.Dialer.Paths = pathsel.Require(qos.Requirements{Survive: qos.Port})
			ctx, calls := setUp(t, h)
			ctx, cancel := context.WithCancel(ctx)
			c, err := h.Dialer.DialStream(ctx, "rdma", at(h.b.Port(0).Addr().String(), l))
			cancel()
			require.NoError(t, err)
			defer c.Close()
			conntest.Accept(t, l)

			second := h.b.Port(1)
			calls.take()
			second.Link().Cut()
			time.Sleep(20 * time.Second)
			second.Link().Mend()
			time.Sleep(time.Minute)
			require.Contains(t, calls.take(), at(second.Addr().String(), l))
		})
	})
}
