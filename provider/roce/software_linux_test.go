package roce_test

import (
	"bytes"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

func TestSoftwareConformance(t *testing.T) {
	fresh := func(*testing.T) conformance.Setup {
		cfg := roce.Config{SocketBuffer: udplink.StockBuffer}
		return conformance.Setup{Client: software(cfg), Server: software(cfg), ListenAddr: conntest.Loopback()}
	}
	conformance.Run(t, fresh)
	conformance.RunDatagram(t, fresh)
}

func TestSoftwareStreams(t *testing.T) { conntest.Run(t, stockStreams) }

func TestSoftwareOffloadOnEitherEnd(t *testing.T) {
	with, without := roce.Config{}, roce.Config{DisableOffload: true}
	for _, ends := range [][2]roce.Config{{without, without}, {with, without}, {without, with}} {
		s := streams(software(ends[0]), conntest.Loopback())
		s.Dialer = conn.Dialer{Providers: []provider.Provider{software(ends[1])}, Source: conntest.Loopback()}
		client, server := s.Pair(t)
		go func() { _ = echo(server) }()
		requireEcho(t, client, 2<<20)
	}
}

func TestSoftwareDialsItsOwnAddress(t *testing.T) {
	s := stockStreams(t)
	s.Dialer.Source = netip.MustParseAddrPort(s.Address).Addr()
	client, server := s.Pair(t)
	go func() { _ = echo(server) }()
	requireEcho(t, client, 1<<20)
}

func TestSoftwareAddressIsExclusive(t *testing.T) {
	s := stockStreams(t)
	udp := net.UDPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddrPort(s.Address).Addr(), ib.UDPPort))
	other, err := net.ListenUDP("udp", udp)
	require.NoError(t, err)
	_, err = s.Listen.Listen(t.Context(), s.Network, s.Address)
	require.ErrorIs(t, err, conn.ErrNoDevice)
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	require.ErrorContains(t, err, "UDP port 4791")
	require.NoError(t, other.Close())

	require.NoError(t, s.Listener(t).Close())
	other, err = net.ListenUDP("udp", udp)
	require.NoError(t, err, "the last close frees the port")
	require.NoError(t, other.Close())
}

func TestSoftwareCountsBadPackets(t *testing.T) {
	client, server := stockStreams(t).Pair(t)
	go func() { _ = echo(server) }()
	to := netip.AddrPortFrom(server.LocalAddr().(*net.TCPAddr).AddrPort().Addr(), ib.UDPPort)
	otherSender, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(conntest.Loopback(), 0)))
	require.NoError(t, err)
	defer otherSender.Close()

	var envelope ib.Envelope
	envelope.Reset(otherSender.LocalAddr().(*net.UDPAddr).AddrPort(), to.Addr())
	sealed := func(b []byte) []byte {
		envelope.Seal(b, 0)
		return b
	}
	send := func() []byte {
		return (&ib.Packet{Opcode: ib.SendOnly, DestQP: 7, Payload: []byte("data")}).Append(nil)
	}
	damaged := sealed(send())
	// Change the packet until its ICRC is wrong for every IPv4 ID.
	for {
		if _, ok := envelope.Solve(damaged, 0); !ok {
			break
		}
		damaged[ib.BTHLen]++
	}

	before := roce.SoftwareStats()
	for _, packet := range [][]byte{
		{}, {1, 2, 3}, sealed((&ib.Packet{Opcode: ib.WriteOnly}).Append(nil)[:20]),
		damaged,
		sealed(append([]byte{0xff}, send()[1:]...)),
		sealed(send()),
	} {
		_, err := otherSender.WriteToUDPAddrPort(packet, to)
		require.NoError(t, err)
	}
	requireEcho(t, client, 1000) // The echo arrives after those packets, so they have been counted.
	after := roce.SoftwareStats()
	require.EqualValues(t, 3, after.Truncated-before.Truncated)
	require.EqualValues(t, 1, after.Corrupt-before.Corrupt)
	require.EqualValues(t, 1, after.Malformed-before.Malformed)
	require.Greater(t, after.Unsolicited, before.Unsolicited)
}

// Many senders, each with a socket of its own, all get through one small buffer.
func TestSoftwareSharesOneBuffer(t *testing.T) {
	s := stockStreams(t)
	l := s.Listener(t)
	data := conntest.Bytes(1, 512<<10)
	var clients, servers []*conn.Conn
	for range 32 {
		s.Dialer.Source = conntest.Loopback()
		clients = append(clients, s.Dial(t, l))
		servers = append(servers, conntest.Accept(t, l))
	}
	var group errgroup.Group
	got := make([][]byte, len(servers))
	for i, c := range clients {
		require.NoError(t, servers[i].SetDeadline(time.Now().Add(testTimeout)))
		group.Go(func() (err error) {
			got[i], err = io.ReadAll(servers[i])
			return err
		})
		group.Go(func() error {
			_, _ = c.Write(data) // Close reports any failure.
			return c.Close()
		})
	}
	require.NoError(t, group.Wait())
	for _, b := range got {
		require.True(t, bytes.Equal(data, b))
	}
}
