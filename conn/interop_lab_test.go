//go:build lab

package conn_test

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
	"github.com/rdmaconn/rdmaconn/provider"
)

// holdEarlyData holds back what a C program in guest 1 sends until release is called,
// because data that arrives early breaks siw's handshake. The other back ends do not
// need this.
func (b labBackend) holdEarlyData(t *testing.T) (release func()) {
	if b.name != labSIW.name {
		return func() {}
	}
	return lab.Guest(t, 1).HoldIWARPData(t)
}

// serveRstream has rstream in guest 1 dial us.
func (b labBackend) serveRstream(t *testing.T, addr netip.Addr, run rstream.Test) (*conn.Conn, *lab.Process) {
	l := b.setup(netip.AddrPortFrom(addr, 0)).Listener(t)
	guest := lab.Guest(t, 1)
	release := b.holdEarlyData(t)
	peer := guest.Start(t, "%s", run.ClientCommand(l.Addr().(*net.TCPAddr).AddrPort()))
	c := b.accept(t, l)
	release()
	// rstream sends first, and then waits.
	require.Eventually(t, func() bool { return c.Stats().BytesReceived > 0 }, lab.Patience/2, 10*time.Millisecond)
	return c, peer
}

// dialRstream dials rstream in guest 1.
func (b labBackend) dialRstream(t *testing.T, family labFamily, run rstream.Test) (*conn.Conn, *lab.Process) {
	guest := lab.Guest(t, 1)
	addr := netip.AddrPortFrom(family(guest, b.rail), lab.Port(t))
	peer := guest.Start(t, "%s", run.ServerCommand(addr))
	peer.WaitFor("^name") // rstream prints this heading once it listens
	// rstream sends its credits as soon as it has accepted. If they failed the handshake,
	// the dial would be made again, and rstream serves only its first connection.
	release := b.holdEarlyData(t)
	defer release()
	return b.dial(t, addr), peer
}

// These runs use up rstream's 384 credits and wrap its 1 MiB ring several times.
var (
	rstreamPingPong = rstream.Test{Size: 63, Count: 1, Iterations: 100, Verify: true}
	rstreamFlood    = rstream.Test{Size: 7, Count: 1000, Iterations: 1, Verify: true}
	rstreamBulk     = rstream.Test{Size: 300_001, Count: 4, Iterations: 2, Verify: true}
)

// againstRstream performs run as rstream's client, and then as its server.
func (b labBackend) againstRstream(t *testing.T, here lab.Machine, family labFamily, run rstream.Test) {
	finish := func(t *testing.T, c *conn.Conn, peer *lab.Process) {
		require.NoError(t, c.Close())
		_, err := run.Elapsed(peer.Wait())
		require.NoError(t, err)
	}
	t.Run("Client", func(t *testing.T) {
		if b.rail == lab.SIW && run.Count > 1 {
			// If rstream finished, it would close with unsent data in its socket and
			// lose it. One more iteration keeps it waiting. It replies only to data
			// that it has verified, so the data is still checked.
			longer := run
			longer.Iterations++
			c, _ := b.dialRstream(t, family, longer)
			_, err := run.Client(c)
			require.NoError(t, err)
			require.NoError(t, c.Close())
			return
		}
		c, peer := b.dialRstream(t, family, run)
		_, err := run.Client(c)
		require.NoError(t, err)
		conntest.RequireStream(t, c, nil)
		finish(t, c, peer)
	})
	t.Run("Server", func(t *testing.T) {
		c, peer := b.serveRstream(t, family(here, b.rail), run)
		_, err := run.Server(c)
		require.NoError(t, err)
		finish(t, c, peer) // with data still on its way
	})
}

func TestLabRstream(t *testing.T) {
	eachLabBackend(t, func(t *testing.T, b labBackend, here lab.Machine) {
		against := func(family labFamily, run rstream.Test) func(*testing.T) {
			return func(t *testing.T) { b.againstRstream(t, here, family, run) }
		}
		capture := lab.Guest(t, 1).Capture(t, b.rail)
		t.Run("PingPong", against(lab.Machine.Addr, rstreamPingPong))
		t.Run("Flood", against(lab.Machine.Addr6, rstreamFlood))
		// These settings change only the handshake, so one run has them. rstream knows neither.
		b.besideTCP = true
		t.Run("Bulk", against(lab.Machine.Addr, rstreamBulk))
		require.Empty(t, capture.Malformed(here.Addr(b.rail)))
		require.Empty(t, capture.Malformed(here.Addr6(b.rail)))
	})
}

// requireReset reads what a killed peer had sent, and then an error.
func requireReset(t *testing.T, c net.Conn) {
	t.Helper()
	_, err := io.Copy(io.Discard, c)
	require.ErrorIs(t, err, syscall.ECONNRESET)
	require.NotErrorIs(t, err, io.EOF)
	require.IsType(t, &net.OpError{}, err)
	_, err = c.Write([]byte("anyone?"))
	require.Error(t, err)
}

func TestLabRstreamKilled(t *testing.T) {
	eachLabBackend(t, func(t *testing.T, b labBackend, here lab.Machine) {
		short := rstream.Test{Size: 63, Count: 1, Iterations: 3, Verify: true}
		long := short
		long.Iterations++

		c, peer := b.dialRstream(t, lab.Machine.Addr, long)
		_, err := short.Client(c)
		require.NoError(t, err)
		peer.Kill()
		requireReset(t, c)

		c, peer = b.serveRstream(t, here.Addr(b.rail), long)
		_, err = short.Server(c)
		require.NoError(t, err)
		peer.Kill()
		requireReset(t, c)
	})
}

// TestLabDevicePeer runs each back end against rdmaconn's device back end, in both
// roles and both families, and then kills that peer.
func TestLabDevicePeer(t *testing.T) {
	run := rstream.Test{Size: 200_001, Count: 3, Iterations: 2, Verify: true}
	// Both ends run this. others are the addresses of the other end.
	converse := func(t *testing.T, b labBackend, listeners []*conn.Listener, others []netip.AddrPort, dialFirst bool) *conn.Conn {
		for i, l := range listeners {
			for _, dials := range []bool{dialFirst, !dialFirst} {
				if dials {
					c := b.dial(t, others[i])
					_, err := run.Client(c)
					require.NoError(t, err)
					conntest.RequireStream(t, c, nil)
					require.NoError(t, c.Close())
				} else {
					c := b.accept(t, l)
					_, err := run.Server(c)
					require.NoError(t, err)
					require.NoError(t, c.Close())
				}
			}
		}
		if dialFirst {
			return b.dial(t, others[0])
		}
		return b.accept(t, listeners[0])
	}
	addrs := func(m lab.Machine, rail lab.Rail, port uint16) []netip.AddrPort {
		return []netip.AddrPort{netip.AddrPortFrom(m.Addr(rail), port), netip.AddrPortFrom(m.Addr6(rail), port)}
	}
	listen := func(t *testing.T, b labBackend, at []netip.AddrPort) []*conn.Listener {
		return []*conn.Listener{b.setup(at[0]).Listener(t), b.setup(at[1]).Listener(t)}
	}

	eachLabBackend(t, func(t *testing.T, b labBackend, here lab.Machine) {
		guest := lab.Guest(t, 1)
		if lab.Role() == "peer" {
			port, err := strconv.ParseUint(os.Getenv("PORT"), 10, 16)
			require.NoError(t, err)
			b.backend = provider.Adapter
			c := converse(t, b, listen(t, b, addrs(guest, b.rail, uint16(port))), addrs(here, b.rail, uint16(port)), true)
			fmt.Println("waiting to be killed")
			conntest.RequireStream(t, c, nil)
			return
		}
		port := lab.Port(t)
		listeners := listen(t, b, addrs(here, b.rail, port))
		peer := guest.Spawn(t, "peer", lab.Env("PORT", port))
		c := converse(t, b, listeners, addrs(guest, b.rail, port), false)
		peer.WaitFor("waiting to be killed")
		peer.Kill()
		requireReset(t, c)
	})
}
