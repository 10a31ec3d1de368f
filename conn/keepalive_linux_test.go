package conn_test

import (
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// probesOf returns the idle time, interval and count of c's probes, or nil if they are off.
func probesOf(t *testing.T, c net.Conn) (probes []int) {
	raw, err := c.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) {
		get := func(level, option int) int {
			value, err := unix.GetsockoptInt(int(fd), level, option)
			require.NoError(t, err)
			return value
		}
		if get(unix.SOL_SOCKET, unix.SO_KEEPALIVE) != 0 {
			for _, option := range []int{unix.TCP_KEEPIDLE, unix.TCP_KEEPINTVL, unix.TCP_KEEPCNT} {
				probes = append(probes, get(unix.IPPROTO_TCP, option))
			}
		}
	}))
	return probes
}

func TestKeepAliveIsNetsOnAPlainConnection(t *testing.T) {
	t.Parallel()
	address := greeter(t).Addr().String()
	for _, want := range []net.Dialer{{KeepAlive: 30 * time.Second}, {KeepAliveConfig: redisKeepAlive}, {KeepAlive: -1}} {
		d := conn.Dialer{PlainTCP: true, KeepAlive: want.KeepAlive, KeepAliveConfig: want.KeepAliveConfig}
		dialed, err := d.Dial("tcp", address)
		require.NoError(t, err)
		defer dialed.Close()

		lc := conn.ListenConfig{PlainTCP: true, KeepAlive: want.KeepAlive, KeepAliveConfig: want.KeepAliveConfig}
		l := conntest.Setup{Network: "tcp", Address: "127.0.0.1:0", Listen: lc}.Listener(t)
		tcp, err := want.Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		defer tcp.Close()
		_, err = io.WriteString(tcp, "GET")
		require.NoError(t, err)

		require.Equal(t, probesOf(t, tcp), probesOf(t, dialed))
		require.Equal(t, probesOf(t, tcp), probesOf(t, conntest.Accept(t, l)))
	}

	asGRPC, err := (&conn.Dialer{PlainTCP: true, KeepAlive: -1, Control: allowAll}).Dial("tcp", address)
	require.NoError(t, err)
	defer asGRPC.Close()
	require.NotEmpty(t, probesOf(t, asGRPC))
}
