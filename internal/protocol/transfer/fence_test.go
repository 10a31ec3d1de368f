package transfer_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
	"github.com/rdmaconn/rdmaconn/transfer"
)

var quickFabric = simfabric.Config{Rate: qos.Gbps, Faults: simfabric.Faults{Delay: 25 * time.Microsecond}}

func TestASilentCutOfEachRailStallsATransferBriefly(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		const size = 2 * mib
		r := newOpenRig(t, quickFabric, 2, size)
		for _, port := range r.A.Ports() {
			randomize(r.initiator.memory)
			time.AfterFunc(3*ms, port.Link().Cut)
			took := timed(func() { require.NoError(t, r.write(t.Context(), r.lease(0, size), 0)) })
			require.Less(t, took, 50*ms)
			r.requireCopied(0, size)
			port.Link().Mend()
			time.Sleep(5 * time.Second)
			r.requireRailsUp(2)
		}
		for _, rail := range r.initiator.Stats().Rails {
			require.Equal(t, 2, rail.Dials)
			require.Positive(t, rail.BytesResent)
		}
	})
}

func TestEventsFollowARail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var states []transfer.RailState
		cfg := transfer.Config{RailChanged: func(rail transfer.Rail) {
			mu.Lock()
			defer mu.Unlock()
			if rail.Path.Device == "sim1" {
				states = append(states, rail.State)
				require.Equal(t, rail.State != transfer.RailUp, rail.Err != nil)
			}
		}}
		r := newRig(t, quickFabric, 2, 2*mib, cfg)
		l := r.lease(0, 2*mib)
		time.AfterFunc(5*ms, r.A.Port(1).Link().Cut)
		require.NoError(t, r.write(t.Context(), l, 0))
		r.mendAll()
		time.Sleep(5 * time.Second)
		require.NoError(t, r.initiator.Close())
		synctest.Wait()
		states = slices.DeleteFunc(states, func(s transfer.RailState) bool { return s == transfer.RailSuspect })
		require.Equal(t, []transfer.RailState{transfer.RailUp, transfer.RailDown, transfer.RailUp}, states)
	})
}

func TestATransferOutlastsAShortOutageAndNotALongOne(t *testing.T) {
	for _, rails := range []int{1, 2} {
		synctest.Test(t, func(t *testing.T) {
			r := newOpenRig(t, slowFabric, rails, 2*mib)
			l := r.lease(0, 2*mib)
			time.AfterFunc(20*ms, r.cutAll)
			time.AfterFunc(2*time.Second, r.mendAll)
			require.NoError(t, r.write(t.Context(), l, 0))
			r.requireCopied(0, 2*mib)

			time.Sleep(5 * time.Second)
			time.AfterFunc(20*ms, r.cutAll)
			var err error
			took := timed(func() { err = r.write(t.Context(), l, 0) })
			require.ErrorIs(t, err, conn.ErrPeerLost)
			require.ErrorIs(t, err, transfer.ErrUnsettled)
			require.LessOrEqual(t, took, qos.DefaultFailureTimeout+100*ms)

			r.mendAll()
			require.NoError(t, r.write(t.Context(), l, 0), "the lease is still good")
		})
	}
}

func TestARailThatFailsByItselfIsReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newOpenRig(t, slowFabric, 1, mib)
		until := time.Now().Add(3 * time.Second)
		r.Filter(func(p simfabric.Packet) simfabric.Verdict {
			return simfabric.Verdict{Drop: len(p.Payload) > 200 && time.Now().Before(until)}
		})
		require.NoError(t, r.write(t.Context(), r.lease(0, mib), 0))
		r.requireCopied(0, mib)
		require.Greater(t, r.initiator.Stats().Rails[0].Dials, 1)

		until = time.Now().Add(time.Hour)
		err := r.write(t.Context(), r.lease(0, mib), 0)
		require.ErrorIs(t, err, conn.ErrPeerLost)
		require.ErrorContains(t, err, "no rail has carried anything")
	})
}

func TestAPathThatWasDownAtFirstIsTakenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, quickFabric, 2, kib, transfer.Config{})
		l := r.lease(0, kib)
		r.A.Port(0).Link().Cut()
		require.NoError(t, r.write(t.Context(), l, 0))
		r.requireRailsUp(1)
		r.mendAll()
		for range 35 {
			time.Sleep(time.Second)
			require.NoError(t, r.write(t.Context(), l, 0))
		}
		r.requireRailsUp(2)
	})
}

func TestAnIdlePeerIsClosed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newOpenRig(t, quickFabric, 2, kib)
		time.Sleep(time.Minute)
		require.Empty(t, r.initiator.Stats().Rails)
		require.Zero(t, r.owner.Stats().Peers)
		require.Zero(t, r.B.Port(0).Device().QueuePairs())
		require.NoError(t, r.write(t.Context(), r.lease(0, kib), 0))
	})
}

func TestARemovedDeviceComesBack(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		r := newOpenRig(t, quickFabric, 2, 2*mib)
		for _, host := range []*simfabric.Host{r.A, r.B} {
			device := host.Port(0).Device()
			time.AfterFunc(3*ms, device.Remove)
			require.NoError(t, r.write(t.Context(), r.lease(0, 2*mib), 0))
			r.requireCopied(0, 2*mib)
			device.Restore()
			time.Sleep(10 * time.Second)
			r.requireRailsUp(2)
		}
	})
}

func TestAnOwnerThatHasNoQueuePairSaysSoAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, quickFabric, 1, kib, transfer.Config{})
		r.Filter(func(simfabric.Packet) simfabric.Verdict {
			return simfabric.Verdict{Delay: ms} // lets the probe's queue pair go before the next is asked for
		})
		r.B.Port(0).Device().LimitQueuePairs(1)
		var err error
		took := timed(func() { err = r.write(t.Context(), r.lease(0, kib), 0) })
		require.ErrorIs(t, err, conn.ErrRejected)
		require.ErrorContains(t, err, "out of queue pairs")
		require.Less(t, took, 100*ms)
	})
}

func TestShortDeadlinesGetPastASilentAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, quickFabric, 2, kib, transfer.Config{})
		l := r.lease(0, kib)
		r.A.Port(0).Link().Cut()
		for began, err := time.Now(), context.DeadlineExceeded; err != nil; {
			require.ErrorIs(t, err, context.DeadlineExceeded)
			require.Less(t, time.Since(began), 3*time.Second)
			ctx, cancel := context.WithTimeout(t.Context(), 100*ms)
			err = r.write(ctx, l, 0)
			cancel()
		}
	})
}

func TestAnotherNodeAtOneAddressDoesNotEndALease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, quickFabric, 2, kib, transfer.Config{})
		l := r.lease(0, kib)
		other := r.Host("other")
		other.AddDevice().AddPort(r.Switch("rail1")).AddAddr(r.B.Port(0).Addr())
		newEnd(t, other, 1, transfer.Config{})
		r.A.Port(1).Link().Cut()
		err := r.write(t.Context(), l, 0)
		require.ErrorIs(t, err, conn.ErrUnreachable)
		require.NotErrorIs(t, err, transfer.ErrRevoked)
		r.mendAll()
		require.NoError(t, r.write(t.Context(), l, 0))
	})
}

func TestARailThatWasSlowIsUsedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newOpenRig(t, slowFabric, 2, 2*mib)
		l := r.lease(0, 2*mib)
		writeFor := func(d time.Duration) (last time.Duration) {
			for began := time.Now(); time.Since(began) < d; {
				last = timed(func() { require.NoError(t, r.write(t.Context(), l, 0)) })
			}
			return last
		}
		both := writeFor(300 * ms)
		slow := slowFabric.Faults
		slow.Rate, slow.Queue = 2*qos.Mbps, 10*time.Second
		r.A.Port(1).Link().Impair(slow)
		writeFor(4 * time.Second)
		r.A.Port(1).Link().Impair(slowFabric.Faults)
		require.InEpsilon(t, both, writeFor(6*time.Second), 0.2)
	})
}
