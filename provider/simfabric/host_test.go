package simfabric_test

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// requireEnds waits for a crowd of one connection, and checks how and when its
// dialer's end and its listener's end failed.
func (w *crowd) requireEnds(t *testing.T, since time.Time, want [2]error, within [2]time.Duration) {
	t.Helper()
	w.wg.Wait()
	for i, e := range w.ends {
		require.ErrorIs(t, e.err, want[i])
		require.LessOrEqual(t, e.at.Sub(since), within[i], e.err)
	}
}

func TestAHostThatDies(t *testing.T) {
	const timeout = time.Second
	for name, c := range map[string]struct {
		die     func(*simfabric.Host)
		noticed time.Duration
	}{
		"Restart": {(*simfabric.Host).Restart, timeout},
		"Kill":    {(*simfabric.Host).Kill, timeout / 8}, // behind what is queued
	} {
		for load, uses := range loads {
			t.Run(name+"/"+load, func(t *testing.T) {
				onBoth(t, func(t *testing.T, cfg simfabric.Config) {
					r, s := scaled(t, cfg.Kind, timeout)
					s.Address = at(r.b, 0, 7471).String()
					w := busy(t, s, uses)
					time.Sleep(timeout / 3)
					r.uplink().Impair(simfabric.Faults{}) // so that no full queue drops the word
					r.b.Port(0).Link().Impair(simfabric.Faults{Queue: time.Minute})
					c.die(r.b)
					w.requireEnds(t, time.Now(), [2]error{conn.ErrPeerLost, conn.ErrDeviceRemoved}, [2]time.Duration{c.noticed, 0})

					_, err := s.Dialer.Dial(s.Network, s.Address)
					require.ErrorIs(t, err, conn.ErrNoListener)
					_, err = s.Listen.Listen(t.Context(), s.Network, s.Address)
					require.ErrorIs(t, err, conn.ErrNoDevice)
					require.ErrorContains(t, err, "restarted")
					s.Listen.Providers = r.b.Providers()
					transfer(t, s, 1000)
					require.Zero(t, r.b.Port(0).Device().QueuePairs())
				})
			})
		}
	}
}

func TestADeviceIsRemovedUnderLoadAndRestored(t *testing.T) {
	const timeout = time.Second
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		r, s := scaled(t, cfg.Kind, timeout)
		s.Address = ":7471"
		l, address, device := s.Listener(t), at(r.b, 0, 7471).String(), r.b.Port(0).Device()
		for range 3 {
			client, err := s.Dialer.Dial(s.Network, address)
			require.NoError(t, err)
			w := new(crowd)
			w.start(client.(*conn.Conn), duplex)
			w.start(conntest.Accept(t, l), duplex)
			time.Sleep(timeout / 3)

			device.Remove()
			w.requireEnds(t, time.Now(), [2]error{conn.ErrPeerLost, conn.ErrDeviceRemoved}, [2]time.Duration{timeout, 0})
			w.stop()
			require.Zero(t, device.QueuePairs())
			_, err = s.Dialer.Dial(s.Network, address)
			require.ErrorIs(t, err, conn.ErrUnreachable)
			_, err = (&conn.Dialer{Providers: r.b.Providers()}).Dial(s.Network, at(r.a, 0, 1).String())
			require.ErrorIs(t, err, conn.ErrNoDevice)

			device.Restore()
			time.Sleep(100 * time.Millisecond) // A listener lets changes settle.
		}
	})
}

func TestQueuePairLimits(t *testing.T) {
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		r := pair(t, cfg, 1)
		s, near, far := r.streams(), r.a.Port(0).Device(), r.b.Port(0).Device()
		l := s.Listener(t)
		near.LimitQueuePairs(1)
		client, server := s.Dial(t, l), conntest.Accept(t, l)
		_, err := s.Dialer.Dial(s.Network, l.Addr().String())
		require.ErrorIs(t, err, conn.ErrNoQueuePairs)

		near.LimitQueuePairs(-1)
		far.LimitQueuePairs(1)
		_, err = s.Dialer.Dial(s.Network, l.Addr().String())
		require.ErrorIs(t, err, conn.ErrRejected)
		require.ErrorContains(t, err, conn.ErrNoQueuePairs.Error())

		exchange(t, client, server, 1000)
		exchange(t, s.Dial(t, l), conntest.Accept(t, l), 1000)
		requireNothingLeft(t, r)
	})
}

func TestALinkThatGoesDown(t *testing.T) {
	const timeout = time.Second
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		r, s := scaled(t, cfg.Kind, timeout)
		w, changes := busy(t, s, loads["both ways"]), watch(t, r.a)
		for _, down := range []bool{true, false} {
			map[bool]func(){true: r.uplink().Down, false: r.uplink().Up}[down]()
			require.Contains(t, changes(), verbs.Change{Kind: verbs.LinkChanged, Interface: "sim0p1", Down: down})
			devices, err := r.a.Providers()[0].Devices()
			require.NoError(t, err)
			require.Equal(t, !down, devices[0].Up)
		}
		time.Sleep(2 * timeout)

		r.Switch("rail1").Down()
		w.requireLost(t)
		l := s.Listener(t)
		_, err := s.Dialer.Dial(s.Network, l.Addr().String())
		require.ErrorIs(t, err, conn.ErrUnreachable)
		require.ErrorContains(t, err, "the link of sim0p1 is down")

		time.AfterFunc(timeout/2, r.Switch("rail1").Up)
		exchange(t, s.Dial(t, l), conntest.Accept(t, l), 1000)
	})
}

func TestAnAddressMovesToAnotherHost(t *testing.T) {
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		r := pair(t, cfg, 1)
		s, addr := r.within(time.Second), r.b.Port(0).Addr()
		w, changes := busy(t, s, loads["idle"]), watch(t, r.a)

		standby := r.Host("standby")
		port := standby.AddDevice().AddPort(r.Switch("rail1"))
		port.RemoveAddr(port.Addr())
		port.AddAddr(addr)
		start := time.Now()
		require.False(t, r.b.Port(0).Addr().IsValid())
		require.Contains(t, changes(), verbs.Change{Kind: verbs.NeighbourChanged, Addr: addr})
		w.requireEnds(t, start, [2]error{conn.ErrPeerLost, conn.ErrDeviceRemoved}, [2]time.Duration{time.Second, 0})

		s.Listen.Providers = standby.Providers()
		transfer(t, s, 1000)
	})
}

func TestIPv6AndOnesOwnAddress(t *testing.T) {
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		r := pair(t, cfg, 0)
		for i, h := range []*simfabric.Host{r.a, r.b} {
			h.AddDevice().AddPort(r.Switch("s"), netip.MustParseAddr(fmt.Sprint("fd00::", i+1)))
		}
		transfer(t, r.streams(), 10_000)
		r.uplink().Impair(simfabric.Faults{Loss: 1})
		transfer(t, rig{r.Fabric, r.a, r.a}.streams(), 10_000)
	})
}

func TestClosingTheFabricEndsEverything(t *testing.T) {
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.Rate = qos.Mbps
		r := pair(t, cfg, 1)
		s := r.streams()
		w := busy(t, s, loads["upload"])
		time.Sleep(time.Second)
		r.Close()
		w.requireEnds(t, time.Now(), [2]error{conn.ErrDeviceRemoved, conn.ErrDeviceRemoved}, [2]time.Duration{})
		_, err := s.Dialer.Dial(s.Network, at(r.b, 0, 1).String())
		require.ErrorIs(t, err, conn.ErrNoDevice)
	})
}
