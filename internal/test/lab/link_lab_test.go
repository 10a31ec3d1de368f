//go:build lab

package lab_test

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

func TestLabIsolate(t *testing.T) {
	t.Parallel()
	if lab.Role() == "child" {
		fmt.Println("running")
		time.Sleep(lab.Patience)
	}
	if !lab.Isolate(t) {
		return
	}
	interfaces, err := net.Interfaces()
	require.NoError(t, err)
	for _, i := range interfaces {
		require.Equal(t, i.Name == "lo", i.Flags&net.FlagUp != 0, i.Name)
	}
	child := lab.Host.Spawn(t, "child")
	child.WaitFor("running")
	child.Signal("STOP")
	lab.Host.Run(t, "until grep -q 'State:.T' /proc/*/status; do sleep 0.01; done")
}

func TestLabLink(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	link := lab.NewLink(t, lab.Shape{RoundTrip: 200 * time.Millisecond})
	near, far := listenUDP(t, link.Near), listenUDP(t, link.Far)
	// send returns how many of n packets of 1000 bytes arrive, and when the last does.
	send := func(n int) (arrived int, took time.Duration) {
		start, buf := time.Now(), make([]byte, 1000-28)
		for range n {
			_, err := near.WriteTo(buf, far.LocalAddr())
			require.NoError(t, err)
		}
		for ; arrived < n; arrived++ {
			require.NoError(t, far.SetReadDeadline(time.Now().Add(time.Second)))
			if _, err := far.Read(buf); err != nil {
				require.ErrorIs(t, err, os.ErrDeadlineExceeded)
				break
			}
			took = time.Since(start)
		}
		return arrived, took
	}

	arrived, took := send(1)
	require.Equal(t, 1, arrived)
	require.GreaterOrEqual(t, took, 100*time.Millisecond)

	link.Set(lab.Shape{BitsPerSecond: 80e3, Queue: 250 * time.Millisecond})
	arrived, took = send(50)
	require.GreaterOrEqual(t, took, time.Duration(arrived)*100*time.Millisecond)
	require.GreaterOrEqual(t, arrived, 3)
	require.Less(t, arrived, 25)
	require.EqualValues(t, 50-arrived, link.Overflows())

	link.Set(lab.Shape{LossPercent: 50})
	arrived, _ = send(80)
	require.InDelta(t, 40, arrived, 30)

	link.Set(lab.Shape{})
	restore := link.Drop(func(p lab.Packet) bool {
		return p.Protocol == syscall.IPPROTO_UDP && p.To.String() == far.LocalAddr().String() && len(p.Payload) == 1000-28
	})
	arrived, _ = send(1)
	require.Zero(t, arrived)
	restore()

	for _, network := range []string{"iwarp", "roce"} {
		client, server := conntest.Setup{Network: network, Address: link.Far.String() + ":0"}.Pair(t)
		require.Equal(t, link.Near, netip.MustParseAddrPort(client.LocalAddr().String()).Addr())
		go func(c *conn.Conn) { _, _ = c.WriteTo(c) }(server)
		require.NoError(t, conntest.Echo(client, conntest.Bytes(1, 1<<20)))
	}
}

func listenUDP(t *testing.T, addr netip.Addr) *net.UDPConn {
	c, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}
