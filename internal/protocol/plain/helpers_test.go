package plain_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

func TestMain(m *testing.M) { conntest.Main(m) }

// A noRDMA provider finds that every server speaks another protocol.
type noRDMA struct{ verbs.TCPProvider }

func (*noRDMA) NewQP(context.Context, provider.Path, verbs.QPConfig) (verbs.ActiveQP, error) {
	return nil, verbs.ErrOtherProtocol
}

// plainSetup makes connections that are plain at both ends.
func plainSetup() conntest.Setup {
	software := iwarp.Software(iwarp.Config{})
	return conntest.Setup{
		Network: "rdma", Address: "127.0.0.1:0",
		Dialer: conn.Dialer{PlainTCP: true, Providers: []provider.Provider{&noRDMA{software.(verbs.TCPProvider)}}},
		Listen: conn.ListenConfig{PlainTCP: true, PlainTCPWait: time.Millisecond, Providers: []provider.Provider{software}},
	}
}

// tcpPair returns the ends of a connection of package net.
func tcpPair(t *testing.T) (near, far *net.TCPConn) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer l.Close()
	near, err = net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	t.Cleanup(func() { near.Close() })
	far, err = l.AcceptTCP()
	require.NoError(t, err)
	t.Cleanup(func() { far.Close() })
	return near, far
}

func write(t *testing.T, c interface{ Write([]byte) (int, error) }, data []byte) {
	t.Helper()
	_, err := c.Write(data)
	require.NoError(t, err)
}

// fill writes to c until its peer, which must not read, has no room.
func fill(t *testing.T, c net.Conn) (written int) {
	for block := make([]byte, 1<<20); ; {
		require.NoError(t, c.SetWriteDeadline(time.Now().Add(10*time.Millisecond)))
		n, err := c.Write(block)
		written += n
		if err != nil && written > len(block) {
			require.NoError(t, c.SetWriteDeadline(time.Time{}))
			return written
		}
	}
}

// A wrapper hides all but the methods of a net.Conn. An openWrapper gives what it wraps.
type (
	wrapper     struct{ net.Conn }
	openWrapper struct{ net.Conn }
)

func (w openWrapper) NetConn() net.Conn { return w.Conn }
