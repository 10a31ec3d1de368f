package conn_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

var (
	_ net.PacketConn = (*conn.PacketConn)(nil)
	_ net.Conn       = (*conn.PacketConn)(nil)
)

func TestPacketReply(t *testing.T) {
	onBothKinds(t, func(t *testing.T, n packetNet) {
		a, b := n.pair(conn.PacketConfig{})
		second := n.listen(n.a, 0, conn.PacketConfig{})
		for _, sender := range []*packetEnd{a, second} {
			for _, size := range []int{0, 1, 4096} {
				from := sender.reaches(b, size)
				require.Equal(t, sender.LocalAddr().(*net.UDPAddr).AddrPort(), from.AddrPort())
				require.Equal(t, "rdma", from.Network())
				b.send([]byte("reply"), from)
				require.Equal(t, b.LocalAddr().String(), sender.expect([]byte("reply")).String())
			}
		}
		require.Equal(t, 2, n.Stats().SIDRRequests, "a reply needs no resolution")
		require.Equal(t, conn.PacketStats{Peers: 1, Sent: 3, Received: 3, Resolutions: 1}, a.Stats())
		a.requireEvents()
	})
}

// If a port has several LIDs, a peer can receive at one of them and send from another.
func TestPacketReplyWithSeveralLIDs(t *testing.T) {
	onFabric(t, simfabric.Config{Kind: simfabric.InfiniBand, LMC: 2}, 1, func(t *testing.T, n packetNet) {
		a, b := n.pair(conn.PacketConfig{})
		require.Equal(t, a.LocalAddr().String(), a.reaches(b, 10).String())
		require.Equal(t, b.LocalAddr().String(), b.reaches(a, 10).String())
	})
}

func TestPacketForeignSender(t *testing.T) {
	onBothKinds(t, func(t *testing.T, n packetNet) {
		ours := n.listen(n.b, packetPort, connectOrFail)
		buf := make([]byte, 64)
		var senders []*conn.PacketAddr
		for range 2 {
			c := n.foreign(n.a, 0, verbs.DatagramConfig{})
			to, _, err := c.Resolve(t.Context(), portOf(n.b, packetPort), nil)
			require.NoError(t, err)
			require.NoError(t, c.Send(to, []byte("ping"), 0, false))
			from := ours.expect([]byte("ping"))
			require.Zero(t, from.AddrPort().Port())
			require.Regexp(t, `^(10\.1\.0\.1|lid\d+)/qp\d+$`, from.String())
			senders = append(senders, from)

			ours.send([]byte("pong"), from)
			d, err := c.Receive(buf)
			require.NoError(t, err)
			require.Equal(t, "pong", string(buf[:d.Len]), "the payload has no header")
			require.True(t, d.HasImm)
			require.Equal(t, to.QPN, d.Imm)
			info, _ := ours.Peer(from)
			require.Equal(t, conn.PeerInfo{Addr: from, MaxSize: 4096, QueuePair: c.QPN()}, info)
		}
		require.NotEqual(t, senders[0].String(), senders[1].String())
		require.Zero(t, ours.Stats().Peers)

		_, err := n.listen(n.b, 0, conn.PacketConfig{}).WriteTo(nil, senders[0])
		require.ErrorIs(t, err, syscall.EINVAL)
	})
}

func TestPacketSizes(t *testing.T) {
	onBothKinds(t, func(t *testing.T, n packetNet) {
		n.b.Port(0).Link().SetMTU(1024)
		a, b := n.pair(conn.PacketConfig{})
		info, err := a.Resolve(t.Context(), b.LocalAddr())
		require.NoError(t, err)
		require.Equal(t, 1024, info.MaxSize)
		_, err = a.WriteTo(make([]byte, 1025), b.LocalAddr())
		requireTooLong(t, err, 1025, 1024)
		_, err = b.WriteTo(make([]byte, 1025), a.reaches(b, 1024))
		requireTooLong(t, err, 1025, 1024)
		require.EqualValues(t, 1, a.Stats().Oversized)

		a.send([]byte("too long"), b.LocalAddr())
		buf := make([]byte, 3)
		got, from, err := b.ReadFrom(buf)
		requireTooLong(t, err, 8, 3)
		require.Equal(t, "too", string(buf[:got]))
		require.Equal(t, a.LocalAddr().String(), from.String())
		require.EqualValues(t, 1, b.Stats().Truncated)
	})
}

// eachReadPath runs test for both ways of reading. Readers wait in the queue pair if it
// is the only source of messages, and otherwise for the table's inbox.
func eachReadPath(t *testing.T, test func(*testing.T, packetNet, conn.PacketConfig)) {
	for name, policy := range map[string]conn.ConnectPolicy{"datagrams": conn.NeverConnect, "connected": conn.ConnectOrFail} {
		t.Run(name, func(t *testing.T) {
			onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) { test(t, n, conn.PacketConfig{Connect: policy}) })
		})
	}
}

func requireExpired(t *testing.T, err error) {
	t.Helper()
	var op *net.OpError
	require.ErrorAs(t, err, &op)
	require.Equal(t, os.ErrDeadlineExceeded, op.Err)
}

func TestPacketDeadlines(t *testing.T) {
	eachReadPath(t, func(t *testing.T, n packetNet, cfg conn.PacketConfig) {
		a, b := n.pair(cfg)
		start := time.Now()
		require.NoError(t, b.SetDeadline(start.Add(time.Hour)))
		time.AfterFunc(time.Second, func() { _ = b.SetReadDeadline(start.Add(2 * time.Second)) })
		_, _, err := b.ReadFrom(nil)
		requireExpired(t, err)
		require.Equal(t, 2*time.Second, time.Since(start))

		a.send([]byte("kept"), b.LocalAddr())
		time.Sleep(time.Second)
		_, _, err = b.ReadFrom(nil)
		requireExpired(t, err)
		b.expect([]byte("kept"))

		n.b.Port(0).Link().Cut()
		start = time.Now()
		require.NoError(t, a.SetWriteDeadline(start.Add(time.Second)))
		for _, to := range []net.Addr{udpAt(n.b, 9), b.LocalAddr()} {
			_, err = a.WriteTo(nil, to)
			requireExpired(t, err)
			require.Equal(t, time.Second, time.Since(start))
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = a.Resolve(ctx, udpAt(n.b, 9))
		require.ErrorIs(t, err, context.DeadlineExceeded)

		n.b.Port(0).Link().Mend()
		require.NoError(t, a.SetWriteDeadline(time.Time{}))
		a.reaches(b, 1)
	})
}

func TestPacketClose(t *testing.T) {
	eachReadPath(t, func(t *testing.T, n packetNet, cfg conn.PacketConfig) {
		a, b := n.pair(cfg)
		a.reaches(b, 1)
		n.Filter(func(p simfabric.Packet) simfabric.Verdict {
			return simfabric.Verdict{Drop: p.Type == simfabric.SIDRReq}
		})
		errs := make(chan error)
		for range 2 {
			go func() {
				_, _, err := a.ReadFrom(nil)
				errs <- err
			}()
			go func() {
				_, err := a.WriteTo(nil, udpAt(n.b, 9))
				errs <- err
			}()
		}
		synctest.Wait()
		start := time.Now()
		require.NoError(t, a.Close())
		for range 4 {
			require.ErrorIs(t, <-errs, net.ErrClosed)
		}
		require.Less(t, time.Since(start), time.Millisecond)
		_, err := a.WriteTo(nil, b.LocalAddr())
		for _, err := range []error{err, a.Close(), a.SetDeadline(time.Time{}), a.SetProbing(b.LocalAddr(), false)} {
			require.ErrorIs(t, err, net.ErrClosed)
		}
		require.Zero(t, n.a.Port(0).Device().QueuePairs())
		n.listen(n.a, packetPort, cfg)
	})
}

func TestPacketBadInput(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		a := n.listen(n.a, packetPort, conn.PacketConfig{})
		for _, to := range []net.Addr{
			nil, &net.TCPAddr{}, (*net.UDPAddr)(nil), (*conn.PacketAddr)(nil), &conn.PacketAddr{}, udpAt(n.b, 0),
			&net.UDPAddr{IP: net.IPv4zero, Port: 9}, &net.UDPAddr{IP: net.IPv4allsys, Port: 9},
		} {
			_, err := a.WriteTo(nil, to)
			require.ErrorIs(t, err, syscall.EINVAL, "%#v", to)
			require.NotEmpty(t, err.Error())
		}
		_, err := a.Write(nil)
		require.ErrorIs(t, err, syscall.EDESTADDRREQ)
		require.Zero(t, a.Stats())
		_, err = a.WriteTo(nil, &net.UDPAddr{IP: net.ParseIP("fd00::1"), Port: 9})
		require.ErrorContains(t, err, "different families")

		lc := conn.ListenConfig{Providers: n.a.Providers()}
		_, err = lc.ListenPacket(t.Context(), "rdma", a.LocalAddr().String())
		require.ErrorIs(t, err, syscall.EADDRINUSE)
		op, _ := errors.AsType[*net.OpError](err)
		require.Equal(t, a.LocalAddr(), op.Addr)
		for name, cfg := range map[string]conn.PacketConfig{
			"MaxPeers": {MaxPeers: -1}, "Connect": {Connect: 4}, "MaxConnections": {MaxConnections: 1 << 17},
			"MaxBackoff": {MaxBackoff: time.Nanosecond}, "HoldDown": {MaxBackoff: time.Second, HoldDown: time.Minute},
		} {
			lc.Packet = cfg
			_, err = lc.ListenPacket(t.Context(), "rdma", ":0")
			require.ErrorContains(t, err, "Packet."+name)
			_, err = (&conn.Dialer{Providers: lc.Providers, Packet: cfg}).DialPacket(t.Context(), "rdma", "10.1.0.2:9")
			require.ErrorContains(t, err, "Packet."+name)
		}
		_, err = (&conn.Dialer{Providers: lc.Providers, Paths: pathsel.Use()}).DialPacket(t.Context(), "rdma", "10.1.0.2:9")
		require.ErrorIs(t, err, errors.ErrUnsupported)
	})
}

func TestPacketIWARPSaysSo(t *testing.T) {
	only := []provider.Provider{iwarp.Software(iwarp.Config{})}
	_, listenErr := conn.ListenPacket("iwarp", "127.0.0.1:0")
	_, dialErr := conn.DialPacket("iwarp", "127.0.0.1:9")
	_, givenListenErr := (&conn.ListenConfig{Providers: only}).ListenPacket(t.Context(), "rdma", "127.0.0.1:0")
	_, givenDialErr := (&conn.Dialer{Providers: only}).DialPacket(t.Context(), "rdma", "127.0.0.1:9")
	_, defaultErr := (&conn.ListenConfig{Backend: provider.Software}).ListenPacket(t.Context(), "rdma", "127.0.0.1:0")
	for _, err := range []error{listenErr, dialErr, givenListenErr, givenDialErr, defaultErr} {
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorContains(t, err, "iWARP has no datagrams")
	}
	require.ErrorContains(t, defaultErr, "set SoftwareRoCE")
}

func (n packetNet) dial(port int, cfg conn.PacketConfig) (*packetEnd, error) {
	e := &packetEnd{t: n.t}
	cfg.OnEvent = e.record
	c, err := (&conn.Dialer{Providers: n.a.Providers(), Packet: cfg}).DialPacket(n.t.Context(), "rdma", portOf(n.b, port).String())
	e.PacketConn = c
	if err == nil {
		n.t.Cleanup(func() { c.Close() })
	}
	return e, err
}

func TestDialPacket(t *testing.T) {
	eachReadPath(t, func(t *testing.T, n packetNet, cfg conn.PacketConfig) {
		_, err := n.dial(packetPort, cfg)
		requireFatal(t, err, "dial", conn.ErrNoListener)
		require.Zero(t, n.a.Port(0).Device().QueuePairs())

		server, other := n.listen(n.b, packetPort, cfg), n.listen(n.b, 0, cfg)
		server.drain(true)
		c, err := n.dial(packetPort, cfg)
		require.NoError(t, err)
		require.Equal(t, server.LocalAddr(), c.RemoteAddr())

		_, err = c.WriteTo(nil, other.LocalAddr())
		require.ErrorIs(t, err, net.ErrWriteToConnected)
		_, err = other.WriteTo(nil, c.LocalAddr())
		require.ErrorIs(t, err, conn.ErrRejected)
		info, _ := server.Peer(c.LocalAddr())
		stray := verbs.Destination{Addr: n.a.Port(0).Addr(), QPN: info.QueuePair, QKey: 0x01234567, MTU: 256}
		require.NoError(t, n.foreign(n.b, 0, verbs.DatagramConfig{}).Send(stray, []byte("stray"), 0, false))

		_, err = c.Write([]byte("echo"))
		require.NoError(t, err)
		buf := make([]byte, 16)
		got, err := c.Read(buf)
		require.NoError(t, err)
		require.Equal(t, "echo", string(buf[:got]))
		require.EqualValues(t, 1, c.Stats().Filtered)

		time.AfterFunc(time.Second, n.a.Port(0).Device().Remove)
		_, err = c.Read(buf)
		requireFatal(t, err, "read", conn.ErrDeviceRemoved)
		_, err = c.Write(buf)
		requireFatal(t, err, "write", conn.ErrDeviceRemoved)
	})
}

// A PacketConn on the wildcard address replies from the address that the peer wrote
// to, even if one peer writes to two of its addresses.
func TestPacketWildcard(t *testing.T) {
	eachReadPath(t, func(t *testing.T, n packetNet, cfg conn.PacketConfig) {
		a := n.listen(n.a, packetPort, cfg)
		b := listenPacket(t, conn.ListenConfig{Providers: n.b.Providers(), Packet: cfg}, "roce", ":7471")
		b.drain(true)
		synctest.Wait()
		added := netip.MustParseAddr("10.1.0.99")
		n.b.Port(0).AddAddr(added)
		time.Sleep(time.Second)
		require.Len(t, b.Bindings(), 2)
		for range 2 {
			for _, to := range []net.Addr{udpAt(n.b, packetPort), net.UDPAddrFromAddrPort(netip.AddrPortFrom(added, packetPort))} {
				a.send([]byte("which"), to)
				require.Equal(t, to.String(), a.expect([]byte("which")).String())
			}
		}
		require.Equal(t, 2, b.Stats().Peers)
		n.b.Port(0).RemoveAddr(added)
		time.Sleep(time.Second)
		require.Equal(t, 1, b.Stats().Peers)
	})
}

func TestPacketWildcardRoutes(t *testing.T) {
	onFabric(t, simfabric.Config{}, 2, func(t *testing.T, n packetNet) {
		a := listenPacket(t, conn.ListenConfig{Providers: n.a.Providers()}, "roce", ":7471")
		for i, port := range n.b.Ports() {
			b := listenPacket(t, conn.ListenConfig{Providers: n.b.Providers()}, "roce", port.Addr().String()+":0")
			require.Equal(t, n.a.Port(i).Addr(), a.reaches(b, 1).AddrPort().Addr())
		}
	})
}

func TestPacketDeviceReturns(t *testing.T) {
	eachReadPath(t, func(t *testing.T, n packetNet, cfg conn.PacketConfig) {
		a, b := n.pair(cfg)
		a.reaches(b, 1)
		got := make(chan error)
		go func() {
			_, _, err := a.ReadFrom(make([]byte, 16))
			got <- err
		}()
		n.a.Port(0).Device().Remove()
		time.Sleep(time.Second)
		_, err := a.WriteTo(nil, b.LocalAddr())
		requireFatal(t, err, "write", conn.ErrNoDevice)

		n.a.Port(0).Device().Restore()
		time.Sleep(packetTimeout + time.Second)
		b.send([]byte("back"), a.reaches(b, 1))
		require.NoError(t, <-got, "the read that waited all along")
	})
}

func TestPacketRetriesAddressResolution(t *testing.T) {
	onBothKinds(t, func(_ *testing.T, n packetNet) {
		a, b := n.pair(conn.PacketConfig{})
		n.a.LoseResolutions(3)
		a.reaches(b, 1)
	})
}

func TestPacketClass(t *testing.T) {
	eachReadPath(t, func(t *testing.T, n packetNet, cfg conn.PacketConfig) {
		var carried atomic.Int32
		n.Filter(func(p simfabric.Packet) simfabric.Verdict {
			if bytes.HasSuffix(p.Payload, []byte("marked")) && p.TrafficClass == qos.LowLatency.TrafficClass() {
				carried.Add(1)
			}
			return simfabric.Verdict{}
		})
		listen := func(h *simfabric.Host) *packetEnd {
			return listenPacket(t, conn.ListenConfig{Providers: h.Providers(), Class: qos.LowLatency, Packet: cfg}, "roce", ":7471")
		}
		a, b := listen(n.a), listen(n.b)
		a.send([]byte("marked"), udpAt(n.b, packetPort))
		b.send([]byte("marked"), b.expect([]byte("marked")))
		a.expect([]byte("marked"))
		require.EqualValues(t, 2, carried.Load())
	})
}
