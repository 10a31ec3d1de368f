//go:build lab

package conn_test

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
)

// TestLabPlainDialWaitsForAStoppedSIWListener shows that siw answers port checks while its
// application is stopped, and that rsockets ignores the line end in the Request.
func TestLabPlainDialWaitsForAStoppedSIWListener(t *testing.T) {
	guest := lab.Guest(t, 1)
	run := rstream.Test{Size: 1000, Count: 1, Iterations: 2, Verify: true}
	addr := netip.AddrPortFrom(guest.Addr(lab.SIW), lab.Port(t))
	peer := guest.Start(t, "%s", run.ServerCommand(addr))
	peer.WaitFor("^name")
	peer.Signal("STOP")
	release := guest.HoldIWARPData(t)

	d := plainDialer()
	var sockets atomic.Int64
	d.Control = func(string, string, syscall.RawConn) error {
		// The first is the Request's. A check begins only once the one before has been answered.
		if sockets.Add(1) == 4 {
			peer.Signal("CONT")
		}
		return nil
	}
	c, err := d.DialStream(t.Context(), "tcp", addr.String())
	release()
	require.NoError(t, err)
	defer c.Close()
	run.Iterations-- // see connectSIW
	runSIW(t, labSoftwareIWARP.checked(t, c), peer, true, run)
}

// TestLabPlainDialFromAdapters dials plain servers from a machine that has an adapter for the route.
func TestLabPlainDialFromAdapters(t *testing.T) {
	if lab.Role() == "client" {
		for address := range strings.FieldsSeq(os.Getenv("SERVERS")) {
			d := conn.Dialer{PlainTCP: true}
			for _, remembered := range []bool{false, true} {
				start := time.Now()
				c := dialPlain(t, &d, net.TCPAddrFromAddrPort(netip.MustParseAddrPort(address)))
				fmt.Println(address, time.Since(start))
				require.True(t, c.Info().FellBack)
				require.Equal(t, remembered, c.Info().Remembered)
				requireAnswer(t, c, "hello\n", "hello\n")
			}
		}
		return
	}
	// siw gets no answer from a server that waits for the end of the stream.
	echoesAtEnd := func(c net.Conn) {
		all, _ := io.ReadAll(c)
		_, _ = c.Write(all)
	}
	servers := fmt.Sprint(
		startOldServer(t, lab.Host.Addr(lab.RXE1).String()+":0", echoes).Addr(),
		startOldServer(t, lab.Host.Addr(lab.SIW).String()+":0", echoesAtEnd).Addr(),
	)
	t.Log(lab.Guest(t, 2).Spawn(t, "client", lab.Env("SERVERS", servers)).Wait())
}
