package udplink

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func openPort(t testing.TB, n Network) *port {
	p, err := n.Open(RandomLoopback())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, p.Close()) })
	// A fuzzer's ports last as long as it runs, so each input has its own bound.
	if t, ok := t.(*testing.T); ok {
		closeIfStuck(t, p)
	}
	return p.(*port)
}

func closeIfStuck(t *testing.T, p io.Closer) {
	stuck := time.AfterFunc(time.Minute, func() { _ = p.Close() })
	t.Cleanup(func() { stuck.Stop() })
}

// train returns packets with payloads of the given sizes, end to end.
func train(sizes ...int) (packets [][]byte) {
	buf := make([]byte, 0, len(sizes)*(ib.MaxMTU+ib.MaxOverhead))
	for i, size := range sizes {
		start := len(buf)
		buf = (&ib.Packet{Opcode: ib.WriteOnly, DestQP: 99, PSN: uint32(i), Payload: make([]byte, size)}).Append(buf)
		packets = append(packets, buf[start:])
	}
	return packets
}

// cross sends packets before it reads any, and checks that all arrive. It
// returns the number of datagrams that they were read in.
func cross(t *testing.T, from, to *port, packets [][]byte) (datagrams int) {
	t.Helper()
	require.NoError(t, from.Send(softib.Route{Addr: to.addr}, packets))
	for len(packets) > 0 {
		arrivals, err := to.Receive(true)
		require.NoError(t, err, "%d packets are missing", len(packets))
		for _, a := range arrivals {
			require.Equal(t, softib.Arrival{From: softib.Route{Addr: from.addr}, Packet: packets[0]}, a)
			packets = packets[1:]
		}
		datagrams += to.filled
	}
	return datagrams
}

func eachOffload(t *testing.T, test func(t *testing.T, from, to *port, both bool)) {
	for _, sender := range []bool{true, false} {
		for _, receiver := range []bool{true, false} {
			t.Run(fmt.Sprintf("GSO=%v,GRO=%v", sender, receiver), func(t *testing.T) {
				from := openPort(t, Network{Buffer: StockBuffer, NoOffload: !sender})
				test(t, from, openPort(t, Network{Buffer: StockBuffer, NoOffload: !receiver}), sender && receiver)
			})
		}
	}
}

func TestRunsBecomeDatagrams(t *testing.T) {
	eachOffload(t, func(t *testing.T, from, to *port, both bool) {
		for _, test := range []struct {
			sizes     []int
			datagrams int
		}{
			{[]int{0}, 1},
			{[]int{1024, 1024, 1024, 8}, 1},
			{[]int{8, 1024, 1024, 512, 512}, 3},
			{slices.Repeat([]int{4096}, 16), 2},
			{slices.Repeat([]int{16}, 2*maxSegments+1), 3},
		} {
			if !both {
				test.datagrams = len(test.sizes)
			}
			require.Equal(t, test.datagrams, cross(t, from, to, train(test.sizes...)), "sizes %v", test.sizes)
		}
	})
}

func TestFallsBackWhenSegmentationFails(t *testing.T) {
	from, to := openPort(t, Network{}), openPort(t, Network{})
	sizes := slices.Repeat([]int{1024}, 10)
	require.Equal(t, 1, cross(t, from, to, train(sizes...)))

	// Linux segments nothing that is without a checksum.
	require.NoError(t, unix.SetsockoptInt(from.outlets[0].fd, unix.SOL_SOCKET, unix.SO_NO_CHECK, 1))
	require.Equal(t, len(sizes), cross(t, from, to, train(sizes...)))
	require.False(t, from.segments)
}

func TestCapacityFitsTheBufferGranted(t *testing.T) {
	for _, n := range []Network{{Buffer: 64 << 10}, {Buffer: StockBuffer}, {Buffer: StockBuffer, NoOffload: true}} {
		for _, mtu := range []int{1024, 4096} {
			from, to := openPort(t, n), openPort(t, n)
			require.GreaterOrEqual(t, to.Info().Capacity, n.Buffer/2)
			cross(t, from, to, train(slices.Repeat([]int{mtu}, to.Info().Capacity/mtu)...))
		}
	}
}

func TestPortTaken(t *testing.T) {
	p := openPort(t, Network{})
	_, err := Network{}.Open(p.addr)
	for _, kind := range []error{softib.ErrTaken, verbs.ErrNoDevice, syscall.EADDRINUSE} {
		require.ErrorIs(t, err, kind)
	}
	require.ErrorContains(t, err, "UDP port 4791 of "+p.addr.String())
}

func TestLoopbackSourceMovesIfTaken(t *testing.T) {
	source := func() netip.Addr {
		path, err := Network{}.Route(t.Context(), verbs.Query{Remote: netip.MustParseAddrPort("127.0.0.1:1")})
		require.NoError(t, err)
		return path.Local
	}
	first := source()
	require.Equal(t, first, source())
	other, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(first, ib.UDPPort)))
	require.NoError(t, err)
	defer other.Close()
	_, err = Network{}.Open(first)
	require.True(t, verbs.Retryable(err))
	require.NotEqual(t, first, source())
}

func TestClosedPortIsReported(t *testing.T) {
	from, to := openPort(t, Network{}), openPort(t, Network{})
	require.NoError(t, to.Close())
	mad := (&ib.Packet{Opcode: ib.UDSend, DestQP: ib.ManagementQPN, Payload: make([]byte, 256)}).Append(nil)
	require.NoError(t, from.Send(softib.Route{Addr: to.addr}, [][]byte{mad}))
	var arrivals []softib.Arrival
	for len(arrivals) == 0 {
		var err error
		arrivals, err = from.Receive(true)
		require.NoError(t, err)
	}
	require.Equal(t, []softib.Arrival{{From: softib.Route{Addr: to.addr}, Packet: mad[:quoteLen], Err: softib.ErrPortClosed}}, arrivals)
}

func TestInterruptAndClose(t *testing.T) {
	p := openPort(t, Network{})
	p.Interrupt()
	arrivals, err := p.Receive(true)
	require.NoError(t, err)
	require.Empty(t, arrivals)

	time.AfterFunc(time.Millisecond, func() { _ = p.Close() })
	_, err = p.Receive(true)
	require.ErrorIs(t, err, net.ErrClosed)
}

func TestFlowLabelsHaveBoundedSockets(t *testing.T) {
	p := openPort(t, Network{})
	for label := range uint32(2 * maxOutlets) {
		if o, ok := p.outlet(1 + label); ok {
			require.Equal(t, ib.SourcePort(1+label), o.port)
		}
	}
	require.InDelta(t, maxOutlets, len(p.outlets), 1)
}

// FuzzReceive has a plain socket send anything, as one datagram or in segments.
func FuzzReceive(f *testing.F) {
	f.Add([]byte{}, uint16(0))
	f.Add(make([]byte, 100), uint16(7))
	f.Add(slices.Concat(train(64, 64, 8)...), uint16(96))
	f.Add(make([]byte, 9000), uint16(0))
	from, to := openPort(f, Network{}), openPort(f, Network{})
	f.Fuzz(func(t *testing.T, data []byte, segment uint16) {
		closeIfStuck(t, to)
		fd := from.outlets[0].fd
		require.NoError(t, unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT, int(segment)))
		if unix.Sendto(fd, data, 0, from.sockaddr(to.addr, ib.UDPPort)) != nil {
			return // more than a datagram holds
		}
		arrivals, err := to.Receive(true)
		require.NoError(t, err)
		got := []byte{}
		for _, a := range arrivals {
			got = append(got, a.Packet...)
			require.True(t, a.Err != nil || len(a.Packet) >= ib.BTHLen+ib.ICRCLen)
		}
		require.Equal(t, string(data), string(got))
	})
}
