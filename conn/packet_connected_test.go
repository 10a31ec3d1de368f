package conn_test

import (
	"fmt"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// defaultMaxBackoff is the documented default of PacketConfig.MaxBackoff.
const defaultMaxBackoff = 4 * time.Minute

var (
	connectOrFail = conn.PacketConfig{Connect: conn.ConnectOrFail}
	stays         = conn.PacketConfig{Connect: conn.FallBackAndStay}
	recovers      = conn.PacketConfig{Connect: conn.FallBackAndRecover}
)

// requireMode checks the mode of a peer, and that its size limit is exact.
func (e *packetEnd) requireMode(peer *packetEnd, mode conn.PacketMode) {
	e.t.Helper()
	info := e.info(peer)
	require.Equal(e.t, mode, info.Mode)
	require.Equal(e.t, mode == conn.ConnectedMode, info.MaxSize == maxMessage)
	e.reaches(peer, info.MaxSize)
	_, err := e.WriteTo(make([]byte, info.MaxSize+1), peer.LocalAddr())
	requireTooLong(e.t, err, info.MaxSize+1, info.MaxSize)
}

// exhaust leaves a host with no queue pair to spare, until relieve is called.
func exhaust(h *simfabric.Host) (relieve func()) {
	d := h.Port(0).Device()
	d.LimitQueuePairs(0)
	return func() { d.LimitQueuePairs(-1) }
}

// atEitherEnd runs test with a shortage at the sender, and at the receiver.
func atEitherEnd(t *testing.T, test func(t *testing.T, n packetNet, short *simfabric.Host)) {
	t.Run("sender", func(t *testing.T) { onBothKinds(t, func(t *testing.T, n packetNet) { test(t, n, n.a) }) })
	t.Run("receiver", func(t *testing.T) { onBothKinds(t, func(t *testing.T, n packetNet) { test(t, n, n.b) }) })
}

func TestPacketConnected(t *testing.T) {
	onBothKinds(t, func(t *testing.T, n packetNet) {
		lc := conn.ListenConfig{Providers: n.b.Providers()}
		streams, err := lc.Listen(t.Context(), "rdma", portOf(n.b, packetPort).String())
		require.NoError(t, err)
		defer streams.Close()
		a, b := n.pair(connectOrFail)
		for _, size := range []int{0, 1, 4097, maxMessage} {
			require.Equal(t, a.LocalAddr().String(), a.reaches(b, size).String())
			require.Equal(t, b.LocalAddr().String(), b.reaches(a, size).String())
		}
		a.requireMode(b, conn.ConnectedMode)
		b.requireMode(a, conn.ConnectedMode)
		require.Equal(t, 2, n.a.Port(0).Device().QueuePairs(), "one connection serves both ways")

		a.sendSteadily(b.LocalAddr(), time.Second)
		time.Sleep(time.Minute)
		require.Equal(t, 1, n.Stats().SIDRRequests, "a connected peer is not probed")
		a.requireEvents(conn.PeerModeChanged)
		require.Equal(t, "10.1.0.2:7471: mode changed to connected", a.eventsOf()[0].String())

		requireNoneWaiting(t, streams.(*conn.Listener))
		c, err := (&conn.Dialer{Providers: n.a.Providers()}).Dial("rdma", streams.Addr().String())
		require.NoError(t, err)
		defer c.Close()
		require.Equal(t, c.LocalAddr(), conntest.Accept(t, streams.(*conn.Listener)).RemoteAddr())
	})
}

func TestPacketConnectedOnlyIfBothOffer(t *testing.T) {
	onBothKinds(t, func(t *testing.T, n packetNet) {
		a, b := n.listen(n.a, packetPort, connectOrFail), n.listen(n.b, packetPort, conn.PacketConfig{})
		a.reaches(b, 1)
		a.requireMode(b, conn.DatagramMode)
		b.requireMode(a, conn.DatagramMode)
		n.foreign(n.b, 9, verbs.DatagramConfig{})
		a.send(nil, udpAt(n.b, 9))
		require.Zero(t, n.Stats().ConnectRequests)
	})
}

func TestPacketConnectedToItself(t *testing.T) {
	onBothKinds(t, func(t *testing.T, n packetNet) {
		a := n.listen(n.a, packetPort, connectOrFail)
		require.Equal(t, a.LocalAddr().String(), a.reaches(a, maxMessage).String())
		require.NoError(t, a.Close())
	})
}

// When both ends start at once, over a link that loses and reorders, they end up
// with one connection and every message in order.
func TestPacketCrossedRequests(t *testing.T) {
	for seed := range uint64(testsize.Count(100)) {
		faults := simfabric.Faults{Loss: float64(seed%3) * 0.03, Reorder: 0.2, Duplicate: 0.05}
		cfg := simfabric.Config{Seed: seed, Faults: faults}
		onFabric(t, cfg, 1, func(t *testing.T, n packetNet) {
			a, b := n.pair(connectOrFail)
			exchange := func(e, peer *packetEnd) {
				for i := range 4 {
					e.send(conntest.Bytes(byte(i), 5000), peer.LocalAddr())
				}
				for i := range 4 {
					e.expect(conntest.Bytes(byte(i), 5000))
				}
			}
			var other sync.WaitGroup
			other.Go(func() { exchange(b, a) })
			time.Sleep(time.Duration(seed%10) * 10 * time.Microsecond)
			exchange(a, b)
			other.Wait()
			time.Sleep(packetTimeout)
			for _, e := range []*packetEnd{a, b} {
				require.Equal(t, 1, e.Stats().Connections, "seed %d", seed)
				e.requireEvents(conn.PeerModeChanged)
			}
		})
	}
}

// fill writes numbered messages until one times out, and returns their number.
func (e *packetEnd) fill(to net.Addr) (written int) {
	for ; ; written++ {
		require.NoError(e.t, e.SetWriteDeadline(time.Now().Add(2*packetTimeout)))
		if _, err := e.WriteTo(conntest.Bytes(byte(written), maxMessage-7), to); err != nil {
			requireExpired(e.t, err)
			require.NoError(e.t, e.SetWriteDeadline(time.Time{}))
			return written
		}
	}
}

func TestPacketPausedReaderLosesNothing(t *testing.T) {
	for name, end := range map[string]func(a, b *packetEnd){
		"reads on":       func(_, _ *packetEnd) {},
		"sender closes":  func(a, _ *packetEnd) { _ = a.Close() },
		"sender forgets": func(a, b *packetEnd) { a.Forget(b.LocalAddr()) },
		"reader forgets": func(a, b *packetEnd) { b.Forget(a.LocalAddr()) },
	} {
		t.Run(name, func(t *testing.T) {
			onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
				a, b := n.pair(connectOrFail)
				written := a.fill(b.LocalAddr())
				require.Empty(t, a.eventsOf(conn.PeerLost))
				go end(a, b)
				time.Sleep(time.Second)
				for i := range written {
					b.expect(conntest.Bytes(byte(i), maxMessage-7))
				}
				require.NoError(t, b.SetReadDeadline(time.Now().Add(time.Minute)))
				_, _, err := b.ReadFrom(nil)
				requireExpired(t, err) // the write that timed out sent nothing
				require.Equal(t, name == "reads on", b.Stats().Connections == 1)
			})
		})
	}
}

func TestPacketCloseReportsUndelivered(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		a, b := n.pair(connectOrFail)
		a.reaches(b, 1)
		n.b.Port(0).Link().Cut()
		a.send([]byte("never arrives"), b.LocalAddr())
		start := time.Now()
		require.ErrorIs(t, a.Close(), conn.ErrPeerLost)
		require.LessOrEqual(t, time.Since(start), packetTimeout)

		n.b.Port(0).Link().Mend()
		a = n.listen(n.a, packetPort, connectOrFail)
		a.fill(b.LocalAddr())
		start = time.Now()
		require.ErrorContains(t, a.Close(), "was not taken")
		require.LessOrEqual(t, time.Since(start), packetTimeout)
	})
}

func TestPacketCloseDoesNotWaitForARestartedPeer(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		a, b := n.pair(connectOrFail)
		a.reaches(b, 1)
		n.b.Restart()
		a.send([]byte("never arrives"), b.LocalAddr())
		n.listen(n.b, packetPort, connectOrFail).reaches(a, 1)
		require.Len(t, a.eventsOf(conn.PeerChanged), 1)
		time.Sleep(20 * time.Millisecond)
		start := time.Now()
		require.NoError(t, a.Close())
		require.Zero(t, time.Since(start))
	})
}

func TestPacketCloseWaitsForASlowPeer(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		a, b := n.pair(connectOrFail)
		a.reaches(b, 1)
		b.drain(false)
		n.b.Port(0).Link().Impair(simfabric.Faults{Rate: 64 * qos.Kbps, Queue: time.Second})
		for range 3 {
			a.send(make([]byte, maxMessage), b.LocalAddr())
		}
		start := time.Now()
		require.NoError(t, a.Close())
		require.Greater(t, time.Since(start), packetTimeout)
		time.Sleep(time.Second)
		require.EqualValues(t, 4, b.Stats().Received)
	})
}

func TestPacketCloseThatInterruptsARead(t *testing.T) {
	for name, write := range map[string]func(n packetNet, a, b *packetEnd) int{
		"cut off": func(n packetNet, a, b *packetEnd) int {
			n.b.Port(0).Link().Cut()
			a.send(make([]byte, 1000), b.LocalAddr())
			return 1
		},
		"not reading": func(_ packetNet, a, b *packetEnd) int { return a.fill(b.LocalAddr()) },
	} {
		t.Run(name, func(t *testing.T) {
			onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
				a, b := n.pair(connectOrFail)
				a.reaches(b, 1)
				a.drain(false)
				written := write(n, a, b)
				time.Sleep(100 * time.Millisecond)
				start := time.Now()
				require.ErrorIs(t, a.Close(), conn.ErrUnproven)
				require.Less(t, time.Since(start), 300*time.Millisecond)

				n.b.Port(0).Link().Mend()
				b.drain(false)
				require.NoError(t, conn.WaitForCloses(t.Context()))
				time.Sleep(time.Second)
				require.EqualValues(t, 1+written, b.Stats().Received)
			})
		})
	}
}

func TestPacketConnectedPeerVanishes(t *testing.T) {
	onBothKinds(t, func(t *testing.T, n packetNet) {
		a, b := n.pair(stays)
		b.drain(false)
		sender := a.sendSteadily(b.LocalAddr(), steadyGap)
		time.Sleep(time.Second)
		n.b.Port(0).Link().Cut()
		time.Sleep(packetTimeout)
		require.ErrorIs(t, a.eventsOf(conn.PeerLost)[0].Cause, conn.ErrPeerLost)
		require.Error(t, sender.err())
		n.b.Port(0).Link().Mend()
		time.Sleep(packetTimeout)
		require.NoError(t, sender.err())
		a.requireEvents(conn.PeerModeChanged, conn.PeerModeChanged, conn.PeerLost, conn.PeerReturned, conn.PeerModeChanged)

		require.NoError(t, b.Close())
		time.Sleep(time.Second)
		requireFatal(t, sender.err(), "write", conn.ErrNoListener)
	})
}

// What a peer advertised may be out of date by the time that it is used.
func TestPacketOldAdvert(t *testing.T) {
	onBothKinds(t, func(t *testing.T, n packetNet) {
		a, b := n.pair(connectOrFail)
		relieve := exhaust(n.a)
		_, err := a.Resolve(t.Context(), b.LocalAddr())
		require.ErrorIs(t, err, conn.ErrNoQueuePairs)
		relieve()
		require.NoError(t, b.Close())
		time.Sleep(time.Second)
		a.reaches(n.listen(n.b, packetPort, connectOrFail), maxMessage)
	})
}

func TestPacketConnectOrFail(t *testing.T) {
	atEitherEnd(t, func(t *testing.T, n packetNet, short *simfabric.Host) {
		a, b := n.pair(connectOrFail)
		relieve := exhaust(short)
		for range 100 {
			_, err := a.WriteTo([]byte("x"), b.LocalAddr())
			requireFatal(t, err, "write", conn.ErrNoQueuePairs)
		}
		require.ErrorIs(t, a.info(b).Err, conn.ErrNoQueuePairs)
		a.requireEvents(conn.PeerShortage)
		if short == n.b {
			require.ErrorContains(t, a.eventsOf()[0].Cause, "the peer is out of queue pairs")
			b.requireEvents(conn.PeerShortage)
		}
		relieve()
		time.Sleep(time.Second)
		a.reaches(b, maxMessage) // none of the failed writes arrives before this one
		a.requireEvents(conn.PeerShortage, conn.PeerModeChanged)
	})
}

func TestPacketFallBackAndStay(t *testing.T) {
	atEitherEnd(t, func(t *testing.T, n packetNet, short *simfabric.Host) {
		a, b := n.pair(stays)
		relieve := exhaust(short)
		a.reaches(b, 1)
		_, err := a.WriteTo(make([]byte, maxMessage), b.LocalAddr())
		require.ErrorContains(t, err, "out of queue pairs")
		relieve()
		time.Sleep(time.Hour)
		a.requireMode(b, conn.DatagramMode)

		b.reaches(a, maxMessage) // the peer has not fallen back, and may connect
		a.requireMode(b, conn.DatagramMode)
		a.requireEvents(conn.PeerShortage)

		a.Forget(b.LocalAddr())
		a.reaches(b, maxMessage)
	})
}

func TestPacketFallBackAndRecover(t *testing.T) {
	atEitherEnd(t, func(t *testing.T, n packetNet, short *simfabric.Host) {
		a, b := n.pair(recovers)
		relieve := exhaust(short)
		a.reaches(b, 1)
		a.requireMode(b, conn.DatagramMode)

		var gaps []time.Duration
		last := time.Now()
		seen := int64(1)
		for len(gaps) < 12 {
			if a.Stats().Shortages > seen {
				gaps = append(gaps, time.Since(last))
				last = time.Now()
				seen++
			}
			time.Sleep(50 * time.Millisecond)
		}
		for i, gap := range gaps {
			backoff := min(time.Second<<i, defaultMaxBackoff)
			require.InDelta(t, backoff*3/4, gap, float64(backoff/4+50*time.Millisecond), "the waits are %v", gaps)
		}
		require.False(t, gaps[9] == gaps[10] && gaps[10] == gaps[11], "no jitter in %v", gaps)

		relieve()
		time.Sleep(defaultMaxBackoff) // with nothing written
		a.requireMode(b, conn.ConnectedMode)
		require.EqualValues(t, 1, a.Stats().ModeChanges)
	})
}

func TestPacketRecoversWithRestartedPeer(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		a, b := n.pair(recovers)
		relieve := exhaust(n.b)
		a.sendSteadily(b.LocalAddr(), time.Second)
		time.Sleep(5 * time.Minute)
		relieve()
		n.b.Restart()
		b = n.listen(n.b, packetPort, recovers)
		time.Sleep(packetTimeout)
		require.Equal(t, conn.ConnectedMode, a.info(b).Mode)
	})
}

// A shortage comes and goes every second for ten minutes. In the harsh form there is
// a shortage only while a connection is being taken away. Every attempt to recover then
// succeeds, whatever its jitter, so only the hold-down time stops the mode from flapping.
func TestPacketFlappingShortage(t *testing.T) {
	for _, harsh := range []bool{false, true} {
		t.Run(fmt.Sprint("harsh=", harsh), func(t *testing.T) {
			atEitherEnd(t, func(t *testing.T, n packetNet, short *simfabric.Host) {
				a, b := n.pair(recovers)
				b.drain(false)
				relieve := exhaust(short)
				a.sendSteadily(b.LocalAddr(), 300*time.Millisecond)
				for range 300 {
					switch {
					case !harsh:
						exhaust(short)
					case b.Stats().Connections > 0:
						exhaust(short)
						b.Forget(a.LocalAddr())
					}
					time.Sleep(time.Second)
					relieve()
					time.Sleep(time.Second)
				}
				stats := a.Stats()
				t.Logf("%d changes of mode, %d shortages", stats.ModeChanges, stats.Shortages)
				require.LessOrEqual(t, stats.ModeChanges, int64(10))
				require.True(t, !harsh || stats.ModeChanges >= 8, "the connection was taken away")
				require.GreaterOrEqual(t, stats.Sent, int64(1990), "writes went on")
				time.Sleep(defaultMaxBackoff - time.Second)
				require.Equal(t, conn.ConnectedMode, a.info(b).Mode)
				synctest.Wait()
				require.Len(t, a.eventsOf(conn.PeerModeChanged), int(a.Stats().ModeChanges))
			})
		})
	}
}

func TestPacketMaxConnections(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		a := n.listen(n.a, packetPort, conn.PacketConfig{Connect: conn.FallBackAndRecover, MaxConnections: 1})
		first, second := n.listen(n.b, 0, recovers), n.listen(n.b, 0, connectOrFail)
		a.reaches(first, maxMessage)
		a.reaches(second, 1)
		a.requireMode(second, conn.DatagramMode)
		require.ErrorContains(t, a.eventsOf(conn.PeerShortage)[0].Cause, "MaxConnections")
		_, err := second.WriteTo(nil, a.LocalAddr())
		require.ErrorIs(t, err, conn.ErrNoQueuePairs)

		require.NoError(t, first.Close())
		time.Sleep(time.Second)
		a.requireMode(second, conn.ConnectedMode)
	})
}

func TestStreamsNeverFallBack(t *testing.T) {
	atEitherEnd(t, func(t *testing.T, n packetNet, short *simfabric.Host) {
		n.listen(n.b, packetPort, recovers)
		lc := conn.ListenConfig{Providers: n.b.Providers(), Packet: recovers}
		l, err := lc.Listen(t.Context(), "rdma", portOf(n.b, packetPort).String())
		require.NoError(t, err)
		defer l.Close()
		exhaust(short)
		_, err = (&conn.Dialer{Providers: n.a.Providers(), Packet: recovers}).Dial("rdma", l.Addr().String())
		require.ErrorContains(t, err, "out of queue pairs")
		require.Zero(t, n.Stats().SIDRRequests)
	})
}

func TestPacketSecondCloseWaitsForThePort(t *testing.T) {
	onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
		a, b := n.pair(connectOrFail)
		a.reaches(b, 1)
		go a.Close()
		synctest.Wait() // until the first Close is waiting for the peer
		require.ErrorIs(t, a.Close(), net.ErrClosed)
		n.listen(n.a, packetPort, connectOrFail)
	})
}

// A connection that is being shut down may still hold messages that have not arrived.
func TestPacketLossAfterTheConnectionWasGivenUp(t *testing.T) {
	t.Run("forgotten", func(t *testing.T) {
		onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
			a, b := n.pair(connectOrFail)
			a.reaches(b, 1)
			n.b.Port(0).Link().Cut()
			a.send([]byte("never arrives"), b.LocalAddr())
			a.Forget(b.LocalAddr())
			time.Sleep(packetTimeout)
			a.requireEvents(conn.PeerModeChanged, conn.PeerModeChanged, conn.PeerLost)
			require.ErrorIs(t, a.eventsOf(conn.PeerLost)[0].Cause, conn.ErrPeerLost)
		})
	})
	t.Run("replaced", func(t *testing.T) {
		onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
			a := n.listen(n.a, packetPort, connectOrFail)
			shortTimeout := conn.ListenConfig{
				Providers: n.b.Providers(), Packet: connectOrFail, FailureTimeout: 200 * time.Millisecond,
			}
			b := listenPacket(t, shortTimeout, "rdma", portOf(n.b, packetPort).String())
			a.reaches(b, 1)
			n.b.Port(0).Link().Cut()
			a.send([]byte("never arrives"), b.LocalAddr())
			time.Sleep(2 * time.Second) // only b gives up
			n.b.Port(0).Link().Mend()
			b.reaches(a, maxMessage)
			time.Sleep(packetTimeout)
			a.requireEvents(conn.PeerModeChanged, conn.PeerLost, conn.PeerReturned)
			a.reaches(b, maxMessage)
		})
	})
	t.Run("replaced in mid-message", func(t *testing.T) {
		onFabric(t, simfabric.Config{}, 1, func(t *testing.T, n packetNet) {
			a, b := n.pair(connectOrFail)
			toB, toA := a.fill(b.LocalAddr()), b.fill(a.LocalAddr())
			b.Forget(a.LocalAddr())
			b.send(nil, a.LocalAddr()) // a has not read as far as the end of the old one
			time.Sleep(time.Second)
			a.drain(false)
			b.drain(false)
			time.Sleep(packetTimeout)
			require.EqualValues(t, toA+1, a.Stats().Received)
			require.EqualValues(t, toB, b.Stats().Received)
			a.requireEvents(conn.PeerModeChanged)
		})
	})
}
