//go:build lab

package conn_test

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
)

// setOption returns a Control function that sets an option of the socket level.
func setOption(option, value int) func(string, string, syscall.RawConn) error {
	return func(_, _ string, c syscall.RawConn) error {
		var setErr error
		err := c.Control(func(fd uintptr) { setErr = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, option, value) })
		return errors.Join(err, setErr)
	}
}

func TestLabControlHasTheEffectThatItHasOnTCP(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	// A socket with the mark 7 reaches 192.0.2.9 from another address than one without.
	lab.Host.Run(t, "ip addr add 192.0.2.1/32 dev lo && ip addr add 192.0.2.7/32 dev lo && "+
		"ip rule add pref 1 fwmark 7 lookup 7 && ip rule add pref 2 lookup local && ip rule del pref 0 && "+
		"ip route add local 192.0.2.9 dev lo src 192.0.2.1 && ip route add local 192.0.2.9 dev lo src 192.0.2.7 table 7")

	t.Run("Mark", func(t *testing.T) {
		l := conntest.Setup{Network: "rdma", Address: ":0"}.Listener(t)
		for mark, source := range map[int]string{0: "192.0.2.1", 7: "192.0.2.7"} {
			control := setOption(unix.SO_MARK, mark)
			for network, dial := range map[string]func(string, string) (net.Conn, error){
				"tcp":   (&net.Dialer{Control: control}).Dial,
				"rdma":  (&conn.Dialer{Control: control}).Dial,
				"iwarp": (&conn.Dialer{Control: control}).Dial,
			} {
				c, err := dial(network, at("192.0.2.9", l))
				require.NoError(t, err)
				require.Equal(t, source, c.LocalAddr().(*net.TCPAddr).IP.String(), network)
				c.Close()
			}
		}
	})

	t.Run("ReusePort", func(t *testing.T) {
		s := conntest.Setup{Network: "iwarp", Address: "192.0.2.1:7471"}
		s.Listen.Control = setOption(unix.SO_REUSEPORT, 1)
		old, next := s.Listener(t), s.Listener(t)
		require.NoError(t, old.Close())
		s.Dial(t, next)
		conntest.Accept(t, next)
	})

	t.Run("PortMapper", func(t *testing.T) {
		var calls callLog
		d := conn.Dialer{Control: calls.control(nil)}
		_, err := d.Dial("iwarp", "192.0.2.7:1")
		require.ErrorIs(t, err, conn.ErrNoListener)
		require.Equal(t, []string{"tcp4 192.0.2.7:1 socket=true", "udp4 192.0.2.7:3935 socket=true"}, calls.take())

		// From a firewall, this error would be a reason to ask the mapper.
		d.Control = calls.control(syscall.EACCES)
		_, err = d.Dial("iwarp", "192.0.2.1:1")
		require.ErrorIs(t, err, syscall.EACCES)
		require.Equal(t, []string{"tcp4 192.0.2.1:1 socket=true"}, calls.take())
	})
}

func TestLabControlOnDevices(t *testing.T) {
	withEchoPeer(t, func(here lab.Machine, peer echoPeer) {
		port := peer.listen(t, echoRequest{})
		for _, b := range labDevices {
			address := peer.address(b, port)
			var controls, hooks callLog
			d := conn.Dialer{Backend: provider.Adapter, FailureTimeout: lab.Patience, Control: controls.control(nil)}
			c, err := d.DialStream(hooks.trace(t.Context()), "rdma", address)
			require.NoError(t, err)
			require.Equal(t, b.rail.Network()+"/adapter", providerName(c))
			require.Equal(t, []string{"tcp4 " + address + " socket=false"}, slices.Compact(controls.take()))
			require.Equal(t, connectPair(address, "<nil>"), hooks.take())
			requireEchoes(t, c, 100)
			c.Abort()

			d.Backend, d.Control = "", forbid(peer.Addr(b.rail))
			_, err = d.Dial("rdma", address)
			require.ErrorIs(t, err, errForbidden)

			d.Control = setOption(unix.SO_MARK, 7)
			c, err = d.DialStream(t.Context(), "rdma", address)
			require.NoError(t, err)
			require.Equal(t, "iwarp/software", providerName(c))
			require.True(t, c.Info().FellBack)
			requireEchoes(t, c, 100)
			c.Abort()
		}

		// Software takes the addresses of an iWARP device that is ruled out.
		s := conntest.Setup{Network: "rdma4", Address: fmt.Sprint(":", lab.Port(t))}
		s.Listen.Control = setOption(unix.SO_REUSEPORT, 1)
		s.Listener(t)
		l := s.Listener(t)
		for _, binding := range l.Bindings() {
			require.Equal(t, binding.Provider.Backend() == provider.Software, binding.Err == nil, binding)
		}
		tcp, err := net.Dial("tcp", at(here.Addr(lab.SIW).String(), l))
		require.NoError(t, err)
		tcp.Close()
	})
}
