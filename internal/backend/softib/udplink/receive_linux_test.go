package udplink

import (
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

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
	want := softib.Arrival{From: softib.Route{Addr: to.addr}, Packet: mad[:refusedPrefixLen], Err: softib.ErrPortClosed}
	require.Equal(t, []softib.Arrival{want}, arrivals)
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

// FuzzReceive sends arbitrary bytes from a plain socket, as one datagram or in segments.
func FuzzReceive(f *testing.F) {
	f.Add([]byte{}, uint16(0))
	f.Add(make([]byte, 100), uint16(7))
	f.Add(slices.Concat(makePackets(64, 64, 8)...), uint16(96))
	f.Add(make([]byte, 9000), uint16(0))
	from, to := openPort(f, Network{}), openPort(f, Network{})
	f.Fuzz(func(t *testing.T, data []byte, segment uint16) {
		closeIfStuck(t, to)
		fd := from.sendSockets[0].fd
		require.NoError(t, unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT, int(segment)))
		if unix.Sendto(fd, data, 0, from.sockaddr(to.addr, ib.UDPPort)) != nil {
			return // The input is more than a datagram holds.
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

func TestOverflowsAreCounted(t *testing.T) {
	from, to := openPort(t, Network{}), openPort(t, Network{Buffer: 64 << 10})
	sendAndReceive(t, from, to, makePackets(1024))
	require.Zero(t, to.Overflows())
	for range 100 {
		require.NoError(t, from.Send(softib.Route{Addr: to.addr}, makePackets(4096)))
	}
	require.Eventually(t, func() bool { return to.Overflows() > 0 }, time.Minute, time.Millisecond)
}
