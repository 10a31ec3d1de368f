//go:build unix

package conn_test

import (
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestABusyListenerHandsOverItsSocketWithNoLoss(t *testing.T) {
	t.Parallel()
	s := conntest.Setup{Network: "iwarp", Address: "127.0.0.1:0", Listen: conn.ListenConfig{PlainTCP: true}}
	old := s.Listener(t)
	file, err := old.File()
	require.NoError(t, err)
	defer file.Close()
	inherited, err := net.FileListener(file)
	require.NoError(t, err)

	const each = 20
	connectPlain := func() {
		for range each {
			c, err := net.Dial("tcp", old.Addr().String())
			require.NoError(t, err)
			t.Cleanup(func() { c.Close() })
			_, err = io.WriteString(c, "?")
			require.NoError(t, err)
		}
	}
	connectPlain()
	for range each {
		_, err := io.WriteString(s.Dial(t, old), "?")
		require.NoError(t, err)
	}
	require.NoError(t, old.Drain())
	require.ErrorIs(t, old.Drain(), net.ErrClosed)
	connectPlain()

	served := 0
	serve := func(c net.Conn) {
		defer c.Close()
		_, err := io.ReadFull(c, make([]byte, 1))
		require.NoError(t, err)
		served++
	}
	for c, err := old.Accept(); err == nil; c, err = old.Accept() {
		serve(c)
	}
	require.GreaterOrEqual(t, served, 2*each)
	require.NoError(t, old.Close())
	successor := adopt(t, s, inherited)
	for served < 3*each {
		serve(conntest.Accept(t, successor))
	}
}

func TestControlMayBindTheSocket(t *testing.T) {
	t.Parallel()
	source := netip.MustParseAddr("127.0.0.1")
	d := conn.Dialer{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		require.NoError(t, raw.Control(func(fd uintptr) {
			err = syscall.Bind(int(fd), &syscall.SockaddrInet4{Addr: source.As4()})
		}))
		return err
	}}
	client, _ := conntest.Setup{Network: "iwarp", Address: "127.0.0.1:0", Dialer: d}.Pair(t)
	require.Equal(t, source, client.LocalAddr().(*net.TCPAddr).AddrPort().Addr())
}
