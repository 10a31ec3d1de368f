//go:build unix

package conn_test

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// serveOneByte echoes one byte on each of l's connections, and counts them.
func serveOneByte(l net.Listener, served *atomic.Int64) {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		handlers.Go(func() {
			defer c.Close()
			n, _ := io.CopyN(c, c, 1) // the client reports a failure
			served.Add(n)
		})
	}
}

func TestRestartsOnAnInheritedSocketLoseNoClient(t *testing.T) {
	s := besideTCP(time.Minute)
	l := s.Listener(t)
	file, err := l.File()
	require.NoError(t, err)
	defer file.Close()

	var clients, servers sync.WaitGroup
	var stop atomic.Bool
	var served atomic.Int64
	for network, dial := range map[string]func(string, string) (net.Conn, error){"tcp": net.Dial, "iwarp": s.Dialer.Dial} {
		address := l.Addr().String()
		clients.Go(func() {
			for !stop.Load() {
				c, err := dial(network, address)
				if err == nil {
					err = conntest.Echo(c, []byte("x"))
					c.Close()
				}
				if !assert.NoError(t, err, network) {
					return
				}
			}
		})
	}
	for range 10 {
		old := l
		servers.Go(func() { serveOneByte(old, &served) })
		for goal := served.Load() + 3; served.Load() < goal && !t.Failed(); {
			time.Sleep(time.Millisecond)
		}
		inherited, err := net.FileListener(file)
		require.NoError(t, err)
		l = adopt(t, s, inherited)
		require.NoError(t, old.Close())
	}
	servers.Go(func() { serveOneByte(l, &served) })
	stop.Store(true)
	clients.Wait()
	require.NoError(t, l.Close())
	servers.Wait()
}

func TestListenersShareAPortWithSOReusePort(t *testing.T) {
	reuse := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) (err error) {
		controlErr := c.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
		return errors.Join(controlErr, err)
	}}
	lc := conn.ListenConfig{PlainTCP: true, PlainTCPWait: time.Minute, SoftwareRoCE: true}
	s := conntest.Setup{Network: "rdma", Listen: lc}
	address := conntest.Loopback().String() + ":0"
	var listeners [2]*conn.Listener
	for i := range listeners {
		ln, err := reuse.Listen(t.Context(), "tcp", address)
		require.NoError(t, err)
		listeners[i], address = adopt(t, s, ln), ln.Addr().String()
	}
	require.Equal(t, []string{"iwarp", "roce", "tcp"}, servedNetworks(listeners[0]))
	require.Equal(t, []string{"iwarp", "tcp"}, servedNetworks(listeners[1]))

	require.NoError(t, listeners[0].Close())
	l := listeners[1]
	s.Network = "iwarp"
	requireTalk(t, s.Dial(t, l), conntest.Accept(t, l))
	plainClient(t, l.Addr(), "x")
	requireText(t, conntest.Accept(t, l), "x")
}

func TestTheListeningSocket(t *testing.T) {
	l := besideTCP(0).Listener(t)
	raw, err := l.SyscallConn()
	require.NoError(t, err)
	var bound unix.Sockaddr
	require.NoError(t, raw.Control(func(fd uintptr) { bound, err = unix.Getsockname(int(fd)) }))
	require.NoError(t, err)
	require.Equal(t, l.Addr().(*net.TCPAddr).Port, bound.(*unix.SockaddrInet4).Port)
	require.NoError(t, l.Close())
	_, err = l.File()
	requireFatal(t, err, "file", net.ErrClosed)

	_, err = adopt(t, softwareIWARP(), netutil.LimitListener(listenTCP(t, "127.0.0.1:0"), 1)).File()
	requireFatal(t, err, "file", errors.ErrUnsupported)
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		_, err := h.Listener(t).SyscallConn()
		require.ErrorIs(t, err, errors.ErrUnsupported)
	})
}

func TestUsingAListenersFileDoesNotMakeItBlock(t *testing.T) {
	file, err := besideTCP(time.Minute).Listener(t).File()
	require.NoError(t, err)
	defer file.Close()
	flags, err := unix.FcntlInt(file.Fd(), unix.F_GETFL, 0)
	require.NoError(t, err)
	require.NotZero(t, flags&unix.O_NONBLOCK)
}
