package conn_test

import (
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

const steadyGap = 20 * time.Millisecond

// TestPacketRestart restarts the receiver at many phases of the sender's probes,
// after outages short and long.
func TestPacketRestart(t *testing.T) {
	for _, kind := range []simfabric.Kind{simfabric.Ethernet, simfabric.InfiniBand} {
		for _, policy := range []conn.ConnectPolicy{conn.NeverConnect, conn.ConnectOrFail} {
			t.Run(fmt.Sprint(kind, "/", policy), func(t *testing.T) {
				onFabric(t, simfabric.Config{Kind: kind}, 1, func(t *testing.T, n packetNet) {
					n.Filter(func(p simfabric.Packet) simfabric.Verdict {
						isSteady := len(p.Payload) == steadyLen && string(p.Payload[:len(steadyTag)]) == steadyTag
						if p.Type == simfabric.Datagram && !isSteady {
							t.Errorf("the datagram %q is not the application's", p.Payload)
						}
						return simfabric.Verdict{}
					})
					cfg := conn.PacketConfig{Connect: policy}
					a, b := n.pair(cfg)
					a.sendSteadily(b.LocalAddr(), 5*steadyGap)
					const restarts = 12
					for i := range time.Duration(restarts) {
						b.drain(false)
						time.Sleep(time.Second + i*330*time.Millisecond)
						n.b.Restart()
						if i%2 == 0 {
							n.b.Port(0).Link().Cut()
						}
						time.Sleep(i * i * 200 * time.Millisecond)
						n.b.Port(0).Link().Mend()
						b = n.listen(n.b, packetPort, cfg)
						b.awaitSteady(time.Now().Add(packetTimeout))
					}
					synctest.Wait()
					require.Len(t, a.eventsOf(conn.PeerChanged), restarts)
					require.Equal(t, a.Stats().Losses, a.Stats().Returns)
				})
			})
		}
	}
}

func TestPacketChangedLID(t *testing.T) {
	for _, policy := range []conn.ConnectPolicy{conn.NeverConnect, conn.ConnectOrFail} {
		for _, whose := range []string{"receiver", "sender"} {
			t.Run(fmt.Sprint(whose, "/", policy), func(t *testing.T) {
				onFabric(t, simfabric.Config{Kind: simfabric.InfiniBand}, 1, func(t *testing.T, n packetNet) {
					a, b := n.pair(conn.PacketConfig{Connect: policy})
					a.reaches(b, 1)
					moved, notified := n.b, a
					if whose == "sender" {
						moved, notified = n.a, b
					}
					moved.Port(0).ChangeLID()
					start := time.Now()
					a.sendSteadily(b.LocalAddr(), steadyGap)
					for time.Since(start) < time.Second {
						b.awaitSteady(time.Now().Add(time.Second)) // the subnet manager reports the change before a probe is due
					}
					require.Len(t, notified.eventsOf(conn.PeerChanged), 1)
					_, from, err := b.ReadFrom(make([]byte, steadyLen))
					require.NoError(t, err)
					require.Equal(t, a.LocalAddr().String(), from.String())
					b.send([]byte("reply"), from)
					a.expect([]byte("reply"))
				})
			})
		}
	}
}

func TestPacketChangedLIDWithoutTrap(t *testing.T) {
	for _, policy := range []conn.ConnectPolicy{conn.NeverConnect, conn.ConnectOrFail} {
		onFabric(t, simfabric.Config{Kind: simfabric.InfiniBand}, 1, func(_ *testing.T, n packetNet) {
			a, b := n.pair(conn.PacketConfig{Connect: policy})
			a.reaches(b, 1)
			n.a.Port(0).Link().Cut()
			n.b.Port(0).ChangeLID()
			time.Sleep(2 * time.Second)
			n.a.Port(0).Link().Mend()
			a.sendSteadily(b.LocalAddr(), steadyGap)
			b.awaitSteady(time.Now().Add(packetTimeout))
		})
	}
}

func TestPacketAddressMoves(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		a, b := n.pair(conn.PacketConfig{})
		a.reaches(b, 1)
		standby := n.Host("standby")
		standby.AddDevice().AddPort(n.Switch("rail1")).AddAddr(n.b.Port(0).Addr())
		successor := listenPacket(t, conn.ListenConfig{Providers: standby.Providers()}, "roce", b.LocalAddr().String())
		synctest.Wait()
		a.reaches(successor, 1) // not even the first message goes to the old place
		a.requireEvents(conn.PeerChanged)
	})
}

func TestPacketLinkChanges(t *testing.T) {
	onBothKinds(t, func(t *testing.T, n packetNet) {
		a, b := n.pair(conn.PacketConfig{})
		a.reaches(b, 1)
		n.a.Port(0).Link().Down()
		synctest.Wait()
		a.Confirm(b.LocalAddr()) // a probe is still needed after the change
		_, _ = a.WriteTo(nil, b.LocalAddr())
		require.Positive(t, a.Stats().Probes)
		time.Sleep(packetTimeout * 3 / 4)
		_, err := a.WriteTo(nil, b.LocalAddr())
		requireFatal(t, err, "write", conn.ErrUnreachable)
		n.a.Port(0).Link().Up()
		synctest.Wait()
		a.reaches(b, 1)
		a.requireEvents(conn.PeerLost, conn.PeerReturned)
	})
}

func TestPacketPeerVanishes(t *testing.T) {
	onBothKinds(t, func(t *testing.T, n packetNet) {
		a, b := n.pair(conn.PacketConfig{})
		b.drain(false)
		sender := a.sendSteadily(b.LocalAddr(), steadyGap)
		link := n.b.Port(0).Link()
		for range 4 {
			time.Sleep(3100 * time.Millisecond)
			link.Cut()
			time.Sleep(packetTimeout / 4)
			link.Mend()
		}
		time.Sleep(packetTimeout)
		a.requireEvents() // a short outage is survived

		link.Cut()
		time.Sleep(packetTimeout)
		requireFatal(t, sender.err(), "write", conn.ErrUnreachable)
		require.ErrorIs(t, a.info(b).Err, conn.ErrUnreachable)
		a.requireEvents(conn.PeerLost)

		time.Sleep(packetTimeout)
		before := n.Stats().SIDRRequests
		time.Sleep(time.Minute)
		require.InDelta(t, 15, n.Stats().SIDRRequests-before, 5, "requests back off to about one in 4 s")
		start := time.Now()
		for time.Since(start) < packetTimeout {
			began := time.Now()
			_, err := a.WriteTo(nil, b.LocalAddr())
			require.Error(t, err)
			require.Zero(t, time.Since(began), "a silent peer holds up no write")
			time.Sleep(steadyGap / 3)
		}

		link.Mend()
		time.Sleep(packetTimeout / 2)
		require.NoError(t, sender.err())
		require.NoError(t, b.Close())
		time.Sleep(packetTimeout / 2)
		requireFatal(t, sender.err(), "write", conn.ErrNoListener)
		a.requireEvents(conn.PeerLost, conn.PeerReturned, conn.PeerLost)
	})
}

func TestPacketOldErrorIsNotReturned(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		a, b := n.pair(conn.PacketConfig{})
		n.b.Port(0).Link().Cut()
		sender := a.sendSteadily(b.LocalAddr(), steadyGap)
		time.Sleep(2 * packetTimeout)
		sender.stop()
		require.ErrorIs(t, sender.err(), conn.ErrUnreachable)
		time.Sleep(time.Minute)
		n.b.Port(0).Link().Mend()
		a.reaches(b, 1)
	})
}

func TestPacketProbesUnderLoss(t *testing.T) {
	for seed := range uint64(testsize.Count(10)) {
		cfg := simfabric.Config{Seed: seed, Faults: simfabric.Faults{Loss: 0.02, Duplicate: 0.1}}
		onFabric(t, cfg, 1, func(t *testing.T, n packetNet) {
			a, b := n.pair(conn.PacketConfig{})
			a.sendSteadily(b.LocalAddr(), time.Second)
			time.Sleep(5 * time.Minute)
			a.requireEvents()
			require.Greater(t, a.Stats().Probes, int64(70))
		})
	}
}

func TestPacketTenThousandPeersCostNoProbes(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		const firstPort = 1000
		peers := testsize.Count(10000)
		a, buf := n.listen(n.a, packetPort, conn.PacketConfig{}), make([]byte, 1)
		qps := make([]verbs.DatagramQP, peers)
		for i := range qps {
			qps[i] = n.foreign(n.b, firstPort+i, verbs.DatagramConfig{})
		}
		const answers, confirmed, idle = 0, 1, 2
		for round := range 3 {
			for i, qp := range qps {
				if i%3 == idle && round > 0 {
					continue
				}
				to := udpAt(n.b, firstPort+i)
				a.send(buf, to)
				switch i % 3 {
				case answers:
					d, err := qp.Receive(buf)
					require.NoError(t, err)
					require.NoError(t, qp.Send(d.From, buf, 0, false))
					_, _, err = a.ReadFrom(buf)
					require.NoError(t, err)
				case confirmed:
					a.Confirm(to)
				}
			}
			time.Sleep(10 * time.Minute)
		}
		require.Equal(t, peers, a.Stats().Peers)
		require.Equal(t, peers, n.Stats().SIDRRequests, "one request for each peer")

		a.send(buf, udpAt(n.b, firstPort+idle))
		time.Sleep(time.Minute)
		require.Equal(t, peers+1, n.Stats().SIDRRequests, "one that is written to and never heard from is probed")
		require.EqualValues(t, 1, a.Stats().Probes)
	})
}

func TestPacketPeerThatAnswersOnce(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		var asked atomic.Int32
		n.foreign(n.b, packetPort, verbs.DatagramConfig{
			Answer: func(netip.AddrPort, []byte) ([]byte, bool) { return nil, asked.Add(1) == 1 },
		})
		a, once := n.listen(n.a, packetPort, conn.PacketConfig{MaxPeers: 1}), udpAt(n.b, packetPort)
		require.NoError(t, a.SetProbing(once, false))
		sender := a.sendSteadily(once, steadyGap)
		time.Sleep(time.Minute)
		n.a.Port(0).Link().Down()
		n.a.Port(0).Link().Up()
		_, err := a.WriteTo(nil, udpAt(n.b, 9))
		require.ErrorIs(t, err, syscall.ENOBUFS, "the entry is not evicted")
		time.Sleep(time.Minute)
		require.NoError(t, sender.err())
		require.EqualValues(t, 1, asked.Load())

		require.NoError(t, a.SetProbing(once, true))
		time.Sleep(packetTimeout)
		require.ErrorIs(t, sender.err(), conn.ErrRejected)
	})
}

func TestPacketNegativeKeepaliveStopsProbes(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		lc := conn.ListenConfig{Providers: n.a.Providers()}
		lc.Timers.Keepalive = -1
		b := n.listen(n.b, packetPort, conn.PacketConfig{})
		listenPacket(t, lc, "roce", ":0").sendSteadily(b.LocalAddr(), time.Second)
		time.Sleep(time.Minute)
		require.Equal(t, 1, n.Stats().SIDRRequests)
	})
}

func TestPacketTableIsBounded(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		a := n.listen(n.a, packetPort, conn.PacketConfig{MaxPeers: 2})
		var others []*packetEnd
		for range 8 {
			others = append(others, n.listen(n.b, 0, conn.PacketConfig{}))
		}
		for _, i := range []int{0, 1, 0, 2} {
			a.reaches(others[i], 1)
		}
		a.requireEvents(conn.PeerEvicted)
		require.Equal(t, others[1].LocalAddr().String(), a.eventsOf()[0].Peer.Addr.String())

		// Requests from new peers do not evict peers in use, but the new peers get replies.
		for _, other := range others[3:] {
			a.send([]byte("reply"), other.reaches(a, 1))
			other.expect([]byte("reply"))
		}
		a.requireEvents(conn.PeerEvicted)
		require.Equal(t, 2, a.Stats().Peers)

		a.Forget(others[0].LocalAddr())
		_, known := a.Peer(others[0].LocalAddr())
		require.False(t, known)
		require.Equal(t, 1, a.Stats().Peers)
		before := a.Stats().Resolutions
		a.reaches(others[0], 1)
		require.Equal(t, before+1, a.Stats().Resolutions)
	})
}

func TestPacketWritersShareOneResolution(t *testing.T) {
	onBothKinds(t, func(t *testing.T, n packetNet) {
		a, b := n.pair(conn.PacketConfig{})
		var writers sync.WaitGroup
		for range 50 {
			writers.Go(func() { _, _ = a.WriteTo([]byte("x"), b.LocalAddr()) })
		}
		writers.Wait()
		for range 50 {
			b.expect([]byte("x"))
		}
		require.Equal(t, 1, n.Stats().SIDRRequests)
	})
}

func TestPacketEventHandlerMayBlockAndClose(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		var (
			c       net.PacketConn
			handled int64
		)
		release := make(chan struct{})
		lc := conn.ListenConfig{Providers: n.a.Providers(), Packet: conn.PacketConfig{MaxPeers: 1, OnEvent: func(conn.PeerEvent) {
			<-release
			handled++
			c.Close()
		}}}
		c, err := lc.ListenPacket(t.Context(), "roce", ":0")
		require.NoError(t, err)
		for port := range 1100 {
			_, err := c.WriteTo(nil, udpAt(n.b, 1+port))
			require.ErrorIs(t, err, conn.ErrNoListener)
		}
		stats := c.(*conn.PacketConn).Stats()
		require.Positive(t, stats.DroppedEvents)
		close(release)
		synctest.Wait()
		require.Equal(t, stats.Evictions, handled+stats.DroppedEvents)
		require.ErrorIs(t, c.Close(), net.ErrClosed)
	})
}
