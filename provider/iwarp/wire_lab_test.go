//go:build lab

package iwarp_test

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/iwpmd"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

func listenSoftware(t *testing.T, c iwarp.Config, addr netip.Addr) *conn.Listener {
	s := conntest.Setup{Network: "iwarp", Address: netip.AddrPortFrom(addr, lab.Port(t)).String()}
	s.Listen.Providers = []provider.Provider{iwarp.Software(c)}
	return s.Listener(t)
}

// serveRstream has rstream dial l from guest 1's siw, and returns l's port.
func serveRstream(t *testing.T, l *conn.Listener, run rstream.Test) uint16 {
	addr := l.Addr().(*net.TCPAddr).AddrPort()
	peer := lab.Guest(t, 1).Start(t, "%s", run.ClientCommand(addr))
	c := conntest.Accept(t, l)
	_, err := run.Server(c)
	require.NoError(t, err)
	require.NoError(t, c.Close())
	_, err = run.Elapsed(peer.Wait())
	require.NoError(t, err)
	return addr.Port()
}

// TestLabWireToSIW has siw dial software iWARP while iwpmd runs beside it, and reads a capture.
func TestLabWireToSIW(t *testing.T) {
	guest := lab.Guest(t, 1)
	guest.SetMTU(t, lab.SIW, 1500)
	// SACK blocks would shorten some segments.
	guest.Run(t, "echo 0 >/proc/sys/net/ipv4/tcp_sack")
	t.Cleanup(func() { guest.Run(t, "echo 1 >/proc/sys/net/ipv4/tcp_sack") })
	iwpmd.Start(t, guest)
	capture := guest.Capture(t, lab.SIW)
	host, host6 := lab.Host.Addr(lab.SIW), lab.Host.Addr6(lab.SIW)
	run := rstream.Test{Size: 100_001, Count: 2, Iterations: 1, Verify: true}

	const request, accept, ack, reject = "0", "1", "2", "3"
	want := map[uint16][]string{}
	want[serveRstream(t, listenSoftware(t, iwarp.Config{}, host6), run)] = []string{request, accept, ack}
	// The responder does not know this listener, as it would not know another process's.
	unknown := listenSoftware(t, iwarp.Config{DisablePortMapper: true}, host)
	listenSoftware(t, iwarp.Config{}, host)
	want[serveRstream(t, unknown, run)] = []string{request, reject}

	got, askedAt := map[uint16][]string{}, map[string]float64{}
	segments := 0
	filter := fmt.Sprintf("udp.port == 3935 || tcp.flags == 2 || ((%s || %s) && tcp.len > 0 && tcp.seq > 1)",
		lab.From(host), lab.From(host6))
	for _, row := range capture.Fields(filter, "frame.time_relative", "udp.payload", "tcp.payload", "tcp.dstport") {
		at, err := strconv.ParseFloat(row[0], 64)
		require.NoError(t, err)
		payload, err := hex.DecodeString(row[1] + row[2])
		require.NoError(t, err)
		switch {
		case row[1] != "":
			port, kind := binary.BigEndian.Uint16(payload[4:]), row[1][:1]
			if got[port] == nil {
				askedAt[fmt.Sprint(port)] = at
			}
			if !slices.Contains(got[port], kind) { // a slow guest may repeat itself
				got[port] = append(got[port], kind)
			}
		case row[2] == "":
			require.Less(t, at-askedAt[row[3]], 8.0, "seconds until the SYN; the kernel gives up asking after 10")
		default:
			segments++
			requireWholeFrames(t, payload)
		}
	}
	require.Equal(t, want, got)
	require.Greater(t, segments, 2*run.Size*run.Count/1500)
}

func requireWholeFrames(t *testing.T, segment []byte) {
	require.LessOrEqual(t, len(segment), 1460)
	for len(segment) > 0 {
		require.Greater(t, len(segment), 2)
		size := (2+int(binary.BigEndian.Uint16(segment))+3)&^3 + 4
		require.LessOrEqual(t, size, len(segment), "a frame goes on in the next segment")
		crc := crc32.Checksum(segment[:size-4], crc32.MakeTable(crc32.Castagnoli))
		require.Equal(t, crc, binary.LittleEndian.Uint32(segment[size-4:]), "the segment does not begin with a frame")
		segment = segment[size:]
	}
}
