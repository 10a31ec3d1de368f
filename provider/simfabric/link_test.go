package simfabric_test

import (
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// impaired sends n datagrams, 10 µs apart, over one direction with faults.
func impaired(t *testing.T, cfg simfabric.Config, x simfabric.Faults, n int) (r simtest.Rig, order []int, took []time.Duration) {
	r = simtest.Pair(t, cfg, 1)
	p := newProbe(t, r.A, r.B)
	r.Uplink().From(r.A.Port(0)).Impair(x)
	order, took = p.run(n, 1000, 10*time.Microsecond)
	return r, order, took
}

func TestFaultsHaveTheirStatedEffect(t *testing.T) {
	const n = 2000
	const fifth, spread = n / 5, n / 25 // over four standard deviations
	type result struct {
		simfabric.LinkStats
		simfabric.HostStats
		order []int
		took  []time.Duration
	}
	for name, c := range map[string]struct {
		faults simfabric.Faults
		check  func(*testing.T, result)
	}{
		"none": {simfabric.Faults{}, func(t *testing.T, r result) {
			assert.Len(t, r.order, n)
			assert.IsIncreasing(t, r.order)
			assert.Less(t, slices.Max(r.took), time.Microsecond)
		}},
		"loss": {simfabric.Faults{Loss: 0.2}, func(t *testing.T, r result) {
			assert.InDelta(t, fifth, r.Lost, spread)
			assert.Len(t, r.order, n-int(r.Lost))
		}},
		"corruption": {simfabric.Faults{Corrupt: 0.2}, func(t *testing.T, r result) {
			assert.InDelta(t, fifth, r.Corrupted, spread)
			assert.Equal(t, r.Corrupted, r.Corrupt)
			assert.Len(t, r.order, n-int(r.Corrupted))
		}},
		"duplication": {simfabric.Faults{Duplicate: 0.2}, func(t *testing.T, r result) {
			assert.InDelta(t, fifth, r.Duplicated, spread)
			assert.Len(t, r.order, n+int(r.Duplicated))
			assert.Len(t, slices.Compact(r.order), n)
		}},
		"reordering": {simfabric.Faults{Reorder: 0.2}, func(t *testing.T, r result) {
			assert.InDelta(t, fifth, r.Reordered, spread)
			assert.Len(t, r.order, n)
			assert.False(t, slices.IsSorted(r.order))
			assert.InDelta(t, 95*time.Microsecond, slices.Max(r.took), float64(6*time.Microsecond))
		}},
		"delay": {simfabric.Faults{Delay: 7 * time.Millisecond}, func(t *testing.T, r result) {
			assert.Equal(t, 7*time.Millisecond, slices.Min(r.took))
			assert.Less(t, slices.Max(r.took), 7*time.Millisecond+time.Microsecond)
		}},
		"jitter": {simfabric.Faults{Delay: time.Millisecond, Jitter: 50 * time.Microsecond}, func(t *testing.T, r result) {
			assert.IsIncreasing(t, r.order)
			assert.Greater(t, slices.Min(r.took), time.Millisecond)
			assert.InDelta(t, 25*time.Microsecond, slices.Max(r.took)-slices.Min(r.took), float64(26*time.Microsecond))
			assert.Greater(t, slices.Max(r.took), 1045*time.Microsecond)
		}},
		// What is offered is a little over 800 Mb/s.
		"rate": {simfabric.Faults{Rate: 200 * qos.Mbps, Queue: time.Millisecond}, func(t *testing.T, r result) {
			assert.InDelta(t, n/4, len(r.order), n/50)
			assert.Len(t, r.order, n-int(r.LinkStats.Overflowed))
			assert.InDelta(t, time.Millisecond, slices.Max(r.took), float64(50*time.Microsecond))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
				r, order, took := impaired(t, cfg, c.faults, n)
				c.check(t, result{r.Uplink().Stats(), r.B.Stats(), order, took})
			})
		})
	}
}

func TestASeedDecidesTheFaults(t *testing.T) {
	run := func(seed uint64) (order []int) {
		synctest.Test(t, func(t *testing.T) {
			_, order, _ = impaired(t, simfabric.Config{Seed: seed}, simfabric.Faults{Loss: 0.1, Duplicate: 0.1, Reorder: 0.1}, 200)
		})
		return order
	}
	first := run(1)
	require.Equal(t, first, run(1))
	require.NotEqual(t, first, run(2))
}

func TestAStreamFillsALimitedLink(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.Rate, cfg.Faults = 80*qos.Mbps, simfabric.Faults{Delay: 100 * time.Microsecond, Queue: time.Second}
		client, server := simtest.Pair(t, cfg, 1).Setup().Pair(t)
		require.Equal(t, cfg.Rate, client.Info().Path.Bandwidth.Value)
		start := time.Now()
		go func() { _ = simtest.Send(client, conntest.Bytes(1, 2e6)) }()
		conntest.RequireStream(t, server, conntest.Bytes(1, 2e6))
		require.InDelta(t, 210*time.Millisecond, time.Since(start), float64(10*time.Millisecond))
	})
}

func TestCutsAreSilentAndHaveADirection(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r := simtest.Pair(t, cfg, 1)
		out, back, changes := newProbe(t, r.A, r.B), newProbe(t, r.B, r.A), watch(t, r.A)
		link, port, rail := r.Uplink(), r.A.Port(0), r.Switch("rail1")
		for _, step := range []struct {
			do        func()
			out, back bool
		}{
			{link.From(port).Cut, false, true},
			{link.To(rail).Mend, true, true},
			{link.To(port).Cut, true, false},
			{link.Cut, false, false},
			{link.Mend, true, true},
			{rail.Cut, false, false},
			{rail.Mend, true, true},
		} {
			step.do()
			require.Equal(t, [2]bool{step.out, step.back}, [2]bool{out.passes(), back.passes()})
		}
		require.Empty(t, changes())
		require.EqualValues(t, 5, link.Stats().Blocked)
	})
}

func TestACutTakesThePacketsInFlight(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.Faults.Delay = 10 * time.Millisecond
		r := simtest.Pair(t, cfg, 1)
		p := newProbe(t, r.A, r.B)
		time.AfterFunc(5*time.Millisecond, r.Uplink().Cut)
		require.False(t, p.passes())
	})
}

func TestTheNarrowestLinkSetsTheMTU(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r := simtest.Pair(t, cfg, 1)
		r.B.Port(0).Link().SetMTU(512)
		client, server := r.Setup().Pair(t)
		require.Equal(t, [2]int{512, 512}, [2]int{client.Info().Path.MTU.Value, server.Info().Path.MTU.Value})
		simtest.Exchange(t, client, server, 100_000)
	})
}

func TestAnMTUThatFallsEndsAConnectionAndIsNamed(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r := simtest.Pair(t, cfg, 1)
		client, _ := r.Setup().Pair(t)
		r.B.Port(0).Link().SetMTU(1024)
		err := simtest.WriteForever(client, 0)
		require.ErrorIs(t, err, conn.ErrPeerLost)
		require.ErrorContains(t, err, "MTU")
		require.Positive(t, r.B.Port(0).Link().Stats().Oversized)
		simtest.Transfer(t, r.Setup(), 100_000)
	})
}

func TestImpossibleNetworksPanic(t *testing.T) {
	r, other := simtest.Pair(t, simfabric.Config{}, 1), simtest.Pair(t, simfabric.Config{Kind: simfabric.InfiniBand}, 1)
	build := func(cfg simfabric.Config) func() { return func() { simfabric.New(cfg) } }
	for want, call := range map[string]func(){
		"unknown kind 7":                               build(simfabric.Config{Kind: 7}),
		"LMC 8 is outside 0 to 7":                      build(simfabric.Config{LMC: 8}),
		"service level 16 is over 15":                  build(simfabric.Config{ServiceLevels: map[uint16]uint8{1: 16}}),
		"MTU 1500 is not 256, 512, 1024, 2048 or 4096": build(simfabric.Config{MTU: 1500}),
		"a chance of 10 is outside 0 to 1":             func() { r.Uplink().Impair(simfabric.Faults{Loss: 10}) },
		"a rate of 0 bits a second is not positive":    func() { r.Uplink().SetRate(0) },
		"the Ethernet port a/sim0/1 has no LID":        r.A.Port(0).ChangeLID,
		"two ports with the address 10.1.0.2":          func() { r.A.Port(0).Device().AddPort(r.Switch("rail1"), r.B.Port(0).Addr()) },
		`switch "rail1" belongs to another fabric`:     func() { r.A.Port(0).Device().AddPort(other.Switch("rail1")) },
		`a link from switch "rail1" to itself`:         func() { r.Connect(r.Switch("rail1"), r.Switch("rail1")) },
		"host a has no port with the index 1":          func() { r.A.Port(1) },

		"b/sim0/1 is at neither end of the link from a/sim0/1 to rail1": func() { r.Uplink().From(r.B.Port(0)) },
		"a second address for the InfiniBand port a/sim0/1":             func() { other.A.Port(0).AddAddr(other.B.Port(0).Addr()) },
	} {
		assert.PanicsWithValue(t, "simfabric: "+want, call)
	}
	// None has left a trace.
	require.Len(t, r.Links(), 2)
	simtest.Transfer(t, r.Setup(), 10)
	simtest.Transfer(t, other.Setup(), 10)
}

func TestTheLongestDelayDoesNotOverflow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, order, _ := impaired(t, simfabric.Config{}, simfabric.Faults{Delay: math.MaxInt64, Jitter: math.MaxInt64, Reorder: 1}, 10)
		require.Empty(t, order)
	})
}
