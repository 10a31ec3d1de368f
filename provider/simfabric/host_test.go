package simfabric_test

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestAHostThatDies(t *testing.T) {
	const timeout = time.Second
	for name, c := range map[string]struct {
		die     func(*simfabric.Host)
		noticed time.Duration
	}{
		"Restart": {(*simfabric.Host).Restart, timeout},
		"Kill":    {(*simfabric.Host).Kill, timeout / 8}, // behind what is queued
	} {
		for load, uses := range simtest.Loads {
			t.Run(name+"/"+load, func(t *testing.T) {
				simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
					r, s := simtest.SlowPair(t, cfg.Kind, timeout)
					s.Address = simtest.Addr(r.B, 0, 7471).String()
					w := simtest.StartLoads(t, s, uses)
					time.Sleep(timeout / 3)
					r.Uplink().Impair(simfabric.Faults{}) // so that no full queue drops the disconnect request
					r.B.Port(0).Link().Impair(simfabric.Faults{Queue: time.Minute})
					c.die(r.B)
					w.RequireFailures(t, time.Now(), [2]error{conn.ErrPeerLost, conn.ErrDeviceRemoved}, [2]time.Duration{c.noticed, 0})

					_, err := s.Dialer.Dial(s.Network, s.Address)
					require.ErrorIs(t, err, conn.ErrNoListener)
					_, err = s.Listen.Listen(t.Context(), s.Network, s.Address)
					require.ErrorIs(t, err, conn.ErrNoDevice)
					require.ErrorContains(t, err, "restarted")
					s.Listen.Providers = r.B.Providers()
					simtest.Transfer(t, s, 1000)
					require.Zero(t, r.B.Port(0).Device().QueuePairs())
				})
			})
		}
	}
}

func TestADeviceIsRemovedUnderLoadAndRestored(t *testing.T) {
	const timeout = time.Second
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r, s := simtest.SlowPair(t, cfg.Kind, timeout)
		s.Address = ":7471"
		l, address, device := s.Listener(t), simtest.Addr(r.B, 0, 7471).String(), r.B.Port(0).Device()
		for range 3 {
			client, err := s.Dialer.Dial(s.Network, address)
			require.NoError(t, err)
			w := new(simtest.Group)
			w.Start(client.(*conn.Conn), simtest.ReadAndWrite)
			w.Start(conntest.Accept(t, l), simtest.ReadAndWrite)
			time.Sleep(timeout / 3)

			device.Remove()
			w.RequireFailures(t, time.Now(), [2]error{conn.ErrPeerLost, conn.ErrDeviceRemoved}, [2]time.Duration{timeout, 0})
			w.Stop()
			require.Zero(t, device.QueuePairs())
			_, err = s.Dialer.Dial(s.Network, address)
			require.ErrorIs(t, err, conn.ErrUnreachable)
			_, err = (&conn.Dialer{Providers: r.B.Providers()}).Dial(s.Network, simtest.Addr(r.A, 0, 1).String())
			require.ErrorIs(t, err, conn.ErrNoDevice)

			device.Restore()
			time.Sleep(100 * time.Millisecond) // A listener lets changes settle.
		}
	})
}

func TestQueuePairLimits(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r := simtest.Pair(t, cfg, 1)
		s, near, far := r.Setup(), r.A.Port(0).Device(), r.B.Port(0).Device()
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

		simtest.Exchange(t, client, server, 1000)
		simtest.Exchange(t, s.Dial(t, l), conntest.Accept(t, l), 1000)
		simtest.RequireNothingLeft(t, r)
	})
}

func TestALinkThatGoesDown(t *testing.T) {
	const timeout = time.Second
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r, s := simtest.SlowPair(t, cfg.Kind, timeout)
		w, changes := simtest.StartLoads(t, s, simtest.Loads["both ways"]), watch(t, r.A)
		for _, down := range []bool{true, false} {
			map[bool]func(){true: r.Uplink().Down, false: r.Uplink().Up}[down]()
			require.Contains(t, changes(), verbs.Change{Kind: verbs.LinkChanged, Interface: "sim0p1", Down: down})
			devices, err := r.A.Providers()[0].Devices()
			require.NoError(t, err)
			require.Equal(t, !down, devices[0].Up)
		}
		time.Sleep(2 * timeout)

		r.Switch("rail1").Down()
		w.RequireLost(t)
		l := s.Listener(t)
		_, err := s.Dialer.Dial(s.Network, l.Addr().String())
		require.ErrorIs(t, err, conn.ErrUnreachable)
		require.ErrorContains(t, err, "the link of sim0p1 is down")

		time.AfterFunc(timeout/2, r.Switch("rail1").Up)
		simtest.Exchange(t, s.Dial(t, l), conntest.Accept(t, l), 1000)
	})
}

func TestAnAddressMovesToAnotherHost(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r := simtest.Pair(t, cfg, 1)
		s, addr := r.SetupWithTimeout(time.Second), r.B.Port(0).Addr()
		w, changes := simtest.StartLoads(t, s, simtest.Loads["idle"]), watch(t, r.A)

		standby := r.Host("standby")
		port := standby.AddDevice().AddPort(r.Switch("rail1"))
		port.RemoveAddr(port.Addr())
		port.AddAddr(addr)
		start := time.Now()
		require.False(t, r.B.Port(0).Addr().IsValid())
		require.Contains(t, changes(), verbs.Change{Kind: verbs.NeighbourChanged, Addr: addr})
		w.RequireFailures(t, start, [2]error{conn.ErrPeerLost, conn.ErrDeviceRemoved}, [2]time.Duration{time.Second, 0})

		s.Listen.Providers = standby.Providers()
		simtest.Transfer(t, s, 1000)
	})
}

func TestIPv6AndOnesOwnAddress(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r := simtest.Pair(t, cfg, 0)
		for i, h := range []*simfabric.Host{r.A, r.B} {
			h.AddDevice().AddPort(r.Switch("s"), netip.MustParseAddr(fmt.Sprint("fd00::", i+1)))
		}
		simtest.Transfer(t, r.Setup(), 10_000)
		r.Uplink().Impair(simfabric.Faults{Loss: 1})
		simtest.Transfer(t, simtest.Rig{Fabric: r.Fabric, A: r.A, B: r.A}.Setup(), 10_000)
	})
}

func TestClosingTheFabricEndsEverything(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.Rate = qos.Mbps
		r := simtest.Pair(t, cfg, 1)
		s := r.Setup()
		w := simtest.StartLoads(t, s, simtest.Loads["upload"])
		time.Sleep(time.Second)
		r.Close()
		w.RequireFailures(t, time.Now(), [2]error{conn.ErrDeviceRemoved, conn.ErrDeviceRemoved}, [2]time.Duration{})
		_, err := s.Dialer.Dial(s.Network, simtest.Addr(r.B, 0, 1).String())
		require.ErrorIs(t, err, conn.ErrNoDevice)
	})
}
