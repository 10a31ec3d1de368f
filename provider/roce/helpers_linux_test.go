package roce_test

import (
	"bytes"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

const testTimeout = 30 * time.Second

func software(cfg roce.Config) verbs.Provider { return roce.Software(cfg).(verbs.Provider) }

// streams returns the settings for streams that use p at both ends.
func streams(p provider.Provider, listenAt netip.Addr) conntest.Setup {
	only := []provider.Provider{p}
	return conntest.Setup{
		Network: "roce", Address: netip.AddrPortFrom(listenAt, 0).String(),
		Listen: conn.ListenConfig{Providers: only}, Dialer: conn.Dialer{Providers: only},
	}
}

// stockStreams returns the settings for loopback streams with the socket buffer that
// Linux grants by default.
func stockStreams(*testing.T) conntest.Setup {
	return streams(software(roce.Config{SocketBuffer: udplink.StockBuffer}), conntest.Loopback())
}

// requireEcho sends n bytes on c, and checks that they come back.
func requireEcho(t *testing.T, c net.Conn, n int) {
	t.Helper()
	sent, got := conntest.Bytes(byte(n), n), make([]byte, n)
	var writer errgroup.Group
	writer.Go(func() error {
		_, err := c.Write(sent)
		return err
	})
	_, err := io.ReadFull(c, got)
	require.NoError(t, err)
	require.NoError(t, writer.Wait())
	require.True(t, bytes.Equal(sent, got), "the echo differs")
}

func echo(c net.Conn) error {
	_, err := io.Copy(c, c)
	return err
}
