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

// A labBackend is one of our back ends, facing a device in guest 1. Software
// runs on the host, and the device back end in guest 2.
type labBackend struct {
	name    string
	rail    lab.Rail
	backend provider.Backend
}

var (
	labSoftwareIWARP = labBackend{"SoftwareIWARP", lab.SIW, provider.Software}
	labSoftwareRoCE  = labBackend{"SoftwareRoCE", lab.RXE1, provider.Software}
	labRXE           = labBackend{"rxe", lab.RXE1, provider.Adapter}
	labSIW           = labBackend{"siw", lab.SIW, provider.Adapter}

	labDevices  = []labBackend{labRXE, labSIW}
	labBackends = []labBackend{labSoftwareIWARP, labSoftwareRoCE, labRXE, labSIW}
)

// enter reports whether this is the machine that has b, which it returns. If
// not, it has run the test there.
func (b labBackend) enter(t *testing.T, options ...lab.Option) (lab.Machine, bool) {
	if b.backend == provider.Software {
		return lab.Host, true
	}
	guest := lab.Guest(t, 2)
	return guest, guest.Enter(t, options...)
}

// eachLabBackend runs test for each back end, on the machine that has it.
func eachLabBackend(t *testing.T, test func(t *testing.T, b labBackend, here lab.Machine)) {
	for _, b := range labBackends {
		t.Run(b.name, func(t *testing.T) {
			if here, ok := b.enter(t); ok {
				test(t, b, here)
			}
		})
	}
}

func (b labBackend) setup(addr netip.AddrPort) conntest.Setup {
	return conntest.Setup{
		Network: b.rail.Network(), Address: addr.String(),
		Listen: conn.ListenConfig{Backend: b.backend}, Dialer: conn.Dialer{Backend: b.backend},
	}
}

func (b labBackend) dial(t *testing.T, addr netip.AddrPort) *conn.Conn {
	t.Helper()
	s := b.setup(addr)
	c, err := s.Dialer.Dial(s.Network, s.Address)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return b.checked(t, c.(*conn.Conn))
}

func (b labBackend) accept(t *testing.T, l *conn.Listener) *conn.Conn {
	t.Helper()
	return b.checked(t, conntest.Accept(t, l))
}

func (b labBackend) checked(t *testing.T, c *conn.Conn) *conn.Conn {
	t.Helper()
	require.Equal(t, b.rail.Network(), c.Info().Network)
	require.Equal(t, b.backend, c.Info().Backend)
	require.NoError(t, c.SetDeadline(time.Now().Add(lab.Patience/2)))
	return c
}

// A labFamily gives a machine's IPv4 or its IPv6 address.
type labFamily func(lab.Machine, lab.Rail) netip.Addr

// holdEarlyData keeps a C program in guest 1 from upsetting the handshake of our
// siw device, until release is called. The other back ends need no such help.
func (b labBackend) holdEarlyData(t *testing.T) (release func()) {
	if b != labSIW {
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
	// rstream speaks first, and then waits.
	require.Eventually(t, func() bool { return c.Stats().BytesReceived > 0 }, lab.Patience/2, 10*time.Millisecond)
	return c, peer
}

// dialRstream dials rstream in guest 1.
func (b labBackend) dialRstream(t *testing.T, family labFamily, run rstream.Test) (*conn.Conn, *lab.Process) {
	guest := lab.Guest(t, 1)
	addr := netip.AddrPortFrom(family(guest, b.rail), lab.Port(t))
	peer := guest.Start(t, "%s", run.ServerCommand(addr))
	peer.WaitFor("^name") // its table's heading comes once it listens
	return b.dial(t, addr), peer
}

// The runs pass rstream's 384 credits and 1 MiB ring several times.
var (
	rstreamPingPong = rstream.Test{Size: 63, Count: 1, Iterations: 100, Verify: true}
	rstreamFlood    = rstream.Test{Size: 7, Count: 1000, Iterations: 1, Verify: true}
	rstreamBulk     = rstream.Test{Size: 300_001, Count: 4, Iterations: 2, Verify: true}
)

// againstRstream plays run as rstream's client, and then as its server.
func (b labBackend) againstRstream(t *testing.T, here lab.Machine, family labFamily, run rstream.Test) {
	finish := func(t *testing.T, c *conn.Conn, peer *lab.Process) {
		require.NoError(t, c.Close())
		_, err := run.Elapsed(peer.Wait())
		require.NoError(t, err)
	}
	t.Run("Client", func(t *testing.T) {
		if b.rail == lab.SIW && run.Count > 1 {
			// rstream would close with data in its socket, and lose that. So it is
			// left waiting for more. It answers only what it has verified.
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

// TestLabDevicePeer runs each back end against our own device back end, in both
// roles and both families, and then kills that peer.
func TestLabDevicePeer(t *testing.T) {
	run := rstream.Test{Size: 200_001, Count: 3, Iterations: 2, Verify: true}
	// Both ends run this, with the other's addresses at hand.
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

// TestLabStreams runs nettest.TestConn, net/http, TLS and the other checks of a
// stream with both ends on one device.
func TestLabStreams(t *testing.T) {
	for _, b := range labDevices {
		t.Run(b.name, func(t *testing.T) {
			if guest := lab.Guest(t, 1); guest.Enter(t) {
				conntest.Run(t, func(*testing.T) conntest.Setup { return b.setup(netip.AddrPortFrom(guest.Addr(b.rail), 0)) })
			}
		})
	}
}
