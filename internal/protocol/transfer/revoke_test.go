package transfer_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
	"github.com/rdmaconn/rdmaconn/transfer"
)

func TestRevokeOfAnUnusedTicketIsImmediate(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		r := newRig(t, slowFabric, 2, kib, transfer.Config{})
		randomize(r.initiator.memory)
		l := r.lease(0, kib)
		require.Zero(t, timed(func() { require.NoError(t, l.Revoke()) }))
		require.ErrorIs(t, r.write(t.Context(), l, 0), transfer.ErrRevoked)
		require.True(t, isAll(r.owner.memory, 0))
		time.Sleep(time.Second)
		require.Zero(t, r.B.Port(0).Device().QueuePairs(), "a peer that has no live ticket keeps nothing")
		require.NoError(t, l.Revoke())
	})
}

func TestRevokeWaitsOnlyForWhatAHealthyPeerHasInFlight(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		const roundTrip = 80 * ms
		far := simfabric.Config{Rate: 50 * qos.Mbps, Faults: simfabric.Faults{Delay: roundTrip / 4, Queue: time.Second}}
		r := newOpenRig(t, far, 2, 32*mib)
		idle := r.lease(0, kib)
		require.NoError(t, r.write(t.Context(), idle, 0))
		require.InEpsilon(t, roundTrip, timed(func() { require.NoError(t, idle.Revoke()) }), 0.05)

		busy := r.lease(0, 32*mib)
		result := start(func() error { return r.write(t.Context(), busy, 0) })
		time.Sleep(time.Second)
		const busyRoundTrip = 2 * roundTrip // a rail keeps that much in flight
		require.LessOrEqual(t, timed(func() { require.NoError(t, busy.Revoke()) }), 2*busyRoundTrip)
		require.ErrorIs(t, <-result, transfer.ErrRevoked)
		require.Zero(t, r.owner.Stats().Cutoffs)
	})
}

func TestRevokeCutsOffASilentPeerAndItsOtherLeaseCarriesOn(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		r := newOpenRig(t, slowFabric, 2, 8*mib)
		revoked, later := r.lease(0, 4*mib), r.lease(0, 1)
		require.NoError(t, r.write(t.Context(), later, 0))
		failed := start(func() error { return r.write(t.Context(), revoked, 0) })
		other := start(func() error { return r.write(t.Context(), r.lease(4*mib, 4*mib), 4*mib) })
		time.Sleep(50 * ms)
		until := time.Now().Add(time.Second)
		r.Filter(func(simfabric.Packet) simfabric.Verdict { return simfabric.Verdict{Delay: max(time.Until(until), 0)} })

		require.LessOrEqual(t, timed(func() { require.NoError(t, revoked.Revoke()) }), 100*ms)
		require.Zero(t, timed(func() { require.NoError(t, later.Revoke()) }), "the peer has been cut off already")
		after := slices.Clone(r.owner.memory[:4*mib])
		require.ErrorIs(t, <-failed, transfer.ErrRevoked)
		require.NoError(t, <-other)
		r.requireCopied(4*mib, 4*mib)
		require.True(t, slices.Equal(after, r.owner.memory[:4*mib]))
		require.EqualValues(t, 1, r.owner.Stats().Cutoffs)
	})
}

func TestATicketOfAnEarlierNodeFails(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		r := newOpenRig(t, slowFabric, 2, kib)
		l := r.lease(0, kib)
		r.owner.replace()
		err := r.write(t.Context(), l, 0)
		require.ErrorIs(t, err, transfer.ErrRevoked)
		require.ErrorContains(t, err, "another has its address")
		require.NoError(t, r.write(t.Context(), r.lease(0, kib), 0))
	})
}
