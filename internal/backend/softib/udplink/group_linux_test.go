package udplink

import (
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// enlarge gives p a group, and waits until the kernel has begun to stamp packets as they arrive.
func enlarge(t *testing.T, from, p *port) {
	p.Enlarge()
	_, err := p.Receive(false)
	require.NoError(t, err)
	require.Len(t, p.group.Load().members, maxGroupSockets)
	// The kernel turns stamping on in the background. Until then it stamps a packet when that is read.
	m := &p.group.Load().members[0]
	require.Eventually(t, func() bool {
		_ = from.Send(softib.Route{Addr: p.addr}, makePackets(0))
		sent := time.Now().UnixNano()
		for n := 0; n == 0; {
			n, _ = mmsg(unix.SYS_RECVMMSG, m.fd, m.headers[:1])
		}
		defer m.reset(0)
		return m.arrivedAt(0) <= sent
	}, time.Minute, time.Millisecond)
}

func TestGroupHoldsSeveralBuffersInOrder(t *testing.T) {
	eachOffload(t, func(t *testing.T, from, to *port, _ bool) {
		enlarge(t, from, to)
		for range 3 {
			sendAndReceive(t, from, to, makePackets(slices.Repeat([]int{1024}, 4*StockBuffer/1024)...))
		}
		require.Zero(t, to.Overflows())
	})
}

func TestGroupKeepsTheOrderWhilePacketsArrive(t *testing.T) {
	from, to := openPort(t, Network{}), openPort(t, Network{Buffer: StockBuffer})
	enlarge(t, from, to)
	const count = 400
	for range 20 {
		packets := makePackets(make([]int, count)...)
		sent := make(chan struct{})
		go func() {
			defer close(sent)
			for batch := range slices.Chunk(packets, 7) {
				_ = from.Send(softib.Route{Addr: to.addr}, batch)
			}
		}()
		for next := uint32(0); next < count; {
			arrivals, err := to.Receive(true)
			require.NoError(t, err)
			for _, a := range arrivals {
				var p ib.Packet
				require.NoError(t, p.Parse(a.Packet))
				require.Equal(t, next, p.PSN)
				next++
			}
		}
		<-sent
	}
}

func TestGroupStillOwnsItsAddressAndHearsRefusals(t *testing.T) {
	from, p := openPort(t, Network{}), openPort(t, Network{Buffer: StockBuffer})
	enlarge(t, from, p)
	_, err := Network{}.Open(p.addr)
	require.ErrorIs(t, err, softib.ErrTaken)

	// The kernel gives each error to a socket that it chooses by the address.
	for range 4 * maxGroupSockets {
		closed := RandomLoopback()
		request := (&ib.Packet{Opcode: ib.UDSend, DestQP: ib.ManagementQPN}).Append(nil)
		require.NoError(t, p.Send(softib.Route{Addr: closed}, [][]byte{request}))
		var arrivals []softib.Arrival
		for len(arrivals) == 0 {
			arrivals, err = p.Receive(true)
			require.NoError(t, err)
		}
		require.Equal(t, softib.ErrPortClosed, arrivals[0].Err)
		require.Equal(t, closed, arrivals[0].From.Addr)
	}
}

func TestGroupIsInterruptedAndClosed(t *testing.T) {
	from := openPort(t, Network{})
	descriptors := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(entries)
	}
	before := descriptors()
	p := openPort(t, Network{Buffer: StockBuffer})
	enlarge(t, from, p)
	time.AfterFunc(10*time.Millisecond, p.Interrupt)
	arrivals, err := p.Receive(true)
	require.NoError(t, err)
	require.Empty(t, arrivals)

	time.AfterFunc(10*time.Millisecond, func() { _ = p.Close() })
	_, err = p.Receive(true)
	require.ErrorIs(t, err, net.ErrClosed)
	require.NoError(t, p.Close())
	require.Equal(t, before, descriptors())
}
