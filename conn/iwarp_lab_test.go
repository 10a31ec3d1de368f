//go:build lab

package conn_test

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/qos"
)

// connectSIW connects the host, set up as s says, with rstream on guest 1's siw.
func connectSIW(t *testing.T, s conntest.Setup, family labFamily, dial bool, run rstream.Test) (*conn.Conn, *lab.Process) {
	t.Helper()
	guest := lab.Guest(t, 1)
	if !dial {
		s.Address = netip.AddrPortFrom(family(lab.Host, lab.SIW), 0).String()
		l := s.Listener(t)
		peer := guest.Start(t, "%s", run.ClientCommand(l.Addr().(*net.TCPAddr).AddrPort()))
		return labSoftwareIWARP.accept(t, l), peer
	}
	// If rstream finished, it would close with unsent data in its socket and lose it.
	// One more iteration keeps it waiting. It replies only to data that it has
	// verified, so the data is still checked.
	run.Iterations++
	addr := netip.AddrPortFrom(family(guest, lab.SIW), lab.Port(t))
	peer := guest.Start(t, "%s", run.ServerCommand(addr))
	peer.WaitFor("^name")
	return labSoftwareIWARP.checked(t, dialSetup(t, s, addr)), peer
}

func dialSetup(t *testing.T, s conntest.Setup, addr netip.AddrPort) *conn.Conn {
	t.Helper()
	c, err := s.Dialer.Dial(s.Network, addr.String())
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c.(*conn.Conn)
}

// runSIW performs run to its end on a connection from connectSIW.
func runSIW(t *testing.T, c net.Conn, peer *lab.Process, dialed bool, run rstream.Test) {
	t.Helper()
	play := run.Server
	if dialed {
		play = run.Client
	}
	_, err := play(c)
	require.NoError(t, err)
	require.NoError(t, c.Close())
	if !dialed {
		_, err = run.Elapsed(peer.Wait())
		require.NoError(t, err)
	}
}

// TestLabIWARPDialects runs each form of the handshake against siw, and reads
// from a capture what was agreed.
func TestLabIWARPDialects(t *testing.T) {
	run := rstream.Test{Size: 70_001, Count: 2, Iterations: 1, Verify: true}
	cases := []struct {
		name   string
		config iwarp.Config
		family labFamily
		dial   bool
		// What the Reply must say. siw never asks for CRCs or for peer-to-peer.
		revision   int
		crc, p2p   bool
		clientPort string
	}{
		{name: "Dial", family: lab.Machine.Addr6, dial: true, revision: 2, crc: true, p2p: true},
		{name: "DialNoCRC", config: iwarp.Config{DisableCRC: true}, family: lab.Machine.Addr, dial: true, revision: 2, p2p: true},
		{name: "DialRevision1", config: iwarp.Config{MPARevision: 1}, family: lab.Machine.Addr, dial: true, revision: 1, crc: true},
		{name: "DialRevision1NoCRC", config: iwarp.Config{MPARevision: 1, DisableCRC: true}, family: lab.Machine.Addr6, dial: true, revision: 1},
		{name: "DialSmallFrames", config: iwarp.Config{MaxFPDU: 1448}, family: lab.Machine.Addr, dial: true, revision: 2, crc: true, p2p: true},
		{name: "Accept", family: lab.Machine.Addr, revision: 2, crc: true},
		{name: "AcceptNoCRC", config: iwarp.Config{DisableCRC: true}, family: lab.Machine.Addr6, revision: 2},
	}
	capture := lab.Guest(t, 1).Capture(t, lab.SIW)
	for i := range cases {
		c := &cases[i]
		t.Run(c.name, func(t *testing.T) {
			stream, peer := connectSIW(t, over(iwarp.Software(c.config), ""), c.family, c.dial, run)
			client := stream.RemoteAddr()
			if c.dial {
				client = stream.LocalAddr()
			}
			c.clientPort = strconv.Itoa(client.(*net.TCPAddr).Port)
			runSIW(t, stream, peer, c.dial, run)
		})
	}

	got, want := map[string]string{}, map[string]string{}
	for _, row := range capture.Fields("iwarp_mpa.rep", "tcp.dstport", "iwarp_mpa.rev", "iwarp_mpa.crc_flag", "iwarp_mpa.privatedata") {
		got[row[0]] = fmt.Sprint("revision ", row[1], " CRC ", row[2] == "1", " peer-to-peer ", row[1] == "2" && strings.HasPrefix(row[3], "8"))
	}
	for _, c := range cases {
		if c.clientPort != "" {
			want[c.clientPort] = fmt.Sprint("revision ", c.revision, " CRC ", c.crc, " peer-to-peer ", c.p2p)
		}
	}
	require.Equal(t, want, got)
	require.Empty(t, capture.Malformed(lab.Host.Addr(lab.SIW)))
	require.Empty(t, capture.Malformed(lab.Host.Addr6(lab.SIW)))
}

func TestLabIWARPRoughNetwork(t *testing.T) {
	run := rstream.Test{Size: 300_001, Count: 2, Iterations: 1, Verify: true}
	t.Run("MTUsDiffer", func(t *testing.T) {
		lab.Guest(t, 1).SetMTU(t, lab.SIW, 1500)
		labSoftwareIWARP.againstRstream(t, lab.Host, lab.Machine.Addr, run)
	})
	// Segments of 1,398 bytes, as in a VXLAN, can end anywhere in a frame.
	t.Run("OddMTU", func(t *testing.T) {
		lab.SIW.SetMTU(t, 1450)
		labSoftwareIWARP.againstRstream(t, lab.Host, lab.Machine.Addr, rstream.Test{Size: 9, Count: 2000, Iterations: 1, Verify: true})
	})
	t.Run("Loss", func(t *testing.T) {
		lab.SIW.Lose(t, 1)
		labSoftwareIWARP.againstRstream(t, lab.Host, lab.Machine.Addr, run)
	})
}

// TestLabIWARPClass reads the DSCP of every packet with data, in each direction.
func TestLabIWARPClass(t *testing.T) {
	if serveSoftwareEcho(t) {
		return
	}
	own, err := qos.NewClass(21, 0)
	require.NoError(t, err)
	there := lab.Namespace(t)
	capture := there.Capture(t, lab.SIW)
	_, port := startIWARPEcho(t, there, 0)
	want := map[string]map[string]bool{}
	for _, addr := range []netip.Addr{there.Addr(lab.SIW), there.Addr6(lab.SIW)} {
		for _, class := range []qos.Class{qos.LowLatency, own, qos.DefaultClass} {
			s := iwarpWithTimeout(0)
			s.Dialer.Class = class
			c := dialSetup(t, s, netip.AddrPortFrom(addr, port))
			require.True(t, c.Info().ClassApplied)
			require.NoError(t, conntest.Echo(c, conntest.Bytes(1, 20_000)))
			require.NoError(t, c.Close())
			local, dscp := c.LocalAddr().(*net.TCPAddr).Port, map[string]bool{fmt.Sprint(class.DSCP()): true}
			want[fmt.Sprint(local, ">", port)], want[fmt.Sprint(port, ">", local)] = dscp, dscp
		}
	}
	got := map[string]map[string]bool{}
	for _, row := range capture.Fields("tcp.len > 0", "tcp.srcport", "tcp.dstport", "ip.dsfield.dscp", "ipv6.tclass.dscp") {
		flow := row[0] + ">" + row[1]
		if got[flow] == nil {
			got[flow] = map[string]bool{}
		}
		got[flow][row[2]+row[3]] = true
	}
	require.Equal(t, want, got)
}
