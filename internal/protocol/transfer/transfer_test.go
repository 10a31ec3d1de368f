package transfer_test

import (
	"context"
	"math"
	"net"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
	"github.com/rdmaconn/rdmaconn/transfer"
)

const (
	kib = 1 << 10
	mib = 1 << 20
	ms  = time.Millisecond
)

// slowFabric carries a MiB in about 90 ms on each rail.
var slowFabric = simfabric.Config{Rate: 100 * qos.Mbps, Faults: simfabric.Faults{Delay: 25 * time.Microsecond, Queue: time.Second}}

// newOpenRig returns a rig whose rails are all up, and whose initiator's pool is random.
func newOpenRig(t *testing.T, fabric simfabric.Config, rails, poolSize int) *rig {
	r := newRig(t, fabric, rails, poolSize, transfer.Config{})
	randomize(r.initiator.memory)
	require.NoError(t, r.write(t.Context(), r.lease(0, 1), 0))
	time.Sleep(time.Second)
	r.requireRailsUp(rails)
	return r
}

func (r *rig) requireRailsUp(n int) {
	r.t.Helper()
	rails := r.initiator.Stats().Rails
	require.Len(r.t, rails, n)
	for _, rail := range rails {
		require.Equal(r.t, transfer.RailUp, rail.State, rail.Err)
	}
}

func (r *rig) requireCopied(offset, n int) {
	r.t.Helper()
	require.True(r.t, slices.Equal(r.initiator.memory[offset:][:n], r.owner.memory[offset:][:n]), "the pools differ")
}

func timed(f func()) time.Duration {
	began := time.Now()
	f()
	return time.Since(began)
}

func TestBadBlocksFailLocallyAndEndNothing(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		r := newOpenRig(t, slowFabric, 2, 100)
		l, err := r.owner.pool.Lease(conn.RemoteRead, transfer.Range{Offset: 10, Len: 20}, transfer.Range{Offset: 50, Len: 10})
		require.NoError(t, err)
		good := transfer.Block{Len: 30}
		for block, want := range map[transfer.Block]error{
			{Remote: 1, Len: 30}:              conn.ErrAccess,
			{Remote: 31}:                      conn.ErrAccess,
			{Remote: -1, Len: 1}:              conn.ErrAccess,
			{Remote: math.MaxInt, Len: 2}:     conn.ErrAccess,
			{Local: 99, Len: 2}:               os.ErrInvalid,
			{Local: -1, Len: 1}:               os.ErrInvalid,
			{Len: -1}:                         os.ErrInvalid,
			{Local: 1, Len: math.MaxInt}:      os.ErrInvalid,
			{Local: math.MaxInt, Remote: 100}: os.ErrInvalid,
		} {
			took := timed(func() { err = r.initiator.pool.Read(t.Context(), l.Ticket(), good, block) })
			require.ErrorIs(t, err, want, block)
			require.ErrorContains(t, err, "block 1,")
			require.Zero(t, took)
		}
		require.ErrorIs(t, r.initiator.pool.Write(t.Context(), l.Ticket(), good), conn.ErrAccess)
		require.ErrorIs(t, r.initiator.pool.Read(t.Context(), transfer.Ticket{}, good), os.ErrInvalid)
		require.NoError(t, r.initiator.pool.Read(t.Context(), l.Ticket(), good))
		for _, rail := range r.initiator.Stats().Rails {
			require.Equal(t, 1, rail.Dials)
		}
	})
}

func TestATransferOfNoBytesIsANotice(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		r := newRig(t, slowFabric, 1, 1, transfer.Config{})
		l := r.lease(0, 1)
		require.NoError(t, r.initiator.pool.Write(t.Context(), l.Ticket()))
		notice, err := l.Wait(t.Context())
		require.NoError(t, err)
		require.Equal(t, transfer.Notice{Op: conn.OpWrite}, notice)
	})
}

func TestNoNoticeIsLostWhenNobodyWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newOpenRig(t, slowFabric, 1, 1)
		l := r.lease(0, 1)
		const kept, more = 4096, 10
		for range kept + more {
			require.NoError(t, r.initiator.pool.Read(t.Context(), l.Ticket()))
		}
		require.NoError(t, l.Revoke())
		count := make(map[transfer.Notice]int)
		notice, err := l.Wait(t.Context())
		for ; err == nil; notice, err = l.Wait(t.Context()) {
			count[notice]++
		}
		require.ErrorIs(t, err, transfer.ErrRevoked)
		require.Equal(t, map[transfer.Notice]int{{Op: conn.OpRead}: kept, {Op: conn.OpRead, Len: -1}: more}, count)
	})
}

func TestRailsShareABatchByTheirRates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 16 * mib
		r := newOpenRig(t, slowFabric, 2, size)
		hidden := slowFabric.Faults
		hidden.Rate = 25 * qos.Mbps
		r.A.Port(1).Link().Impair(hidden)
		took := timed(func() { require.NoError(t, r.write(t.Context(), r.lease(0, size), 0)) })
		r.requireCopied(0, size)
		require.InEpsilon(t, size*8/125e6, took.Seconds(), 0.1)
		rails := r.initiator.Stats().Rails
		require.InEpsilon(t, 4, float64(rails[0].BytesWritten)/float64(rails[1].BytesWritten), 0.15)

		small := r.lease(0, 64*kib)
		for range 10 {
			require.NoError(t, r.write(t.Context(), small, 0))
		}
		require.Equal(t, rails[1].BytesWritten, r.initiator.Stats().Rails[1].BytesWritten, "small ones take the quicker rail")
	})
}

func TestADistantOwnerGetsTheWholeLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		size := 32 * mib
		far := simfabric.Config{Rate: 200 * qos.Mbps, Faults: simfabric.Faults{Delay: 20 * ms, Queue: time.Second}}
		r := newOpenRig(t, far, 1, size)
		l := r.lease(0, size)
		require.NoError(t, r.write(t.Context(), l, 0))
		took := timed(func() { require.NoError(t, r.write(t.Context(), l, 0)) })
		require.Less(t, took.Seconds(), 1.3*float64(size)*8/200e6)
	})
}

func TestTransfersShareFairly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newOpenRig(t, slowFabric, 2, 16*mib)
		large := start(func() error { return r.write(t.Context(), r.lease(0, 16*mib), 0) })
		time.Sleep(100 * ms)
		var took [3]time.Duration
		var running sync.WaitGroup
		for i := range took {
			running.Go(func() { took[i] = timed(func() { _ = r.write(t.Context(), r.lease(0, mib), 0) }) })
		}
		running.Wait()
		require.Empty(t, large, "the large transfer began first, and must not hold up the others")
		const alone = mib * 8 * time.Second / 200e6
		require.Less(t, slices.Max(took[:]), 6*alone, "a quarter of the rate, and the queues for opening and reporting")
		require.Less(t, slices.Max(took[:])-slices.Min(took[:]), alone)
		require.NoError(t, <-large)
	})
}

func TestAThousandTransfersAtOnce(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		count := testsize.Count(1000)
		r := newRig(t, slowFabric, 2, count*kib, transfer.Config{})
		randomize(r.initiator.memory)
		var results []<-chan error
		for i := range count {
			l := r.lease(i*kib, kib)
			results = append(results, start(func() error {
				defer l.Revoke() //nolint:errcheck // it is always nil
				return r.write(t.Context(), l, i*kib)
			}))
		}
		for _, result := range results {
			require.NoError(t, <-result)
		}
		r.requireCopied(0, count*kib)
		require.Equal(t, transfer.Stats{Peers: 1}, r.owner.Stats())
	})
}

func TestCancellingOneTransferFailsNoOther(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		r := newOpenRig(t, slowFabric, 2, 8*mib)
		other := start(func() error { return r.write(t.Context(), r.lease(0, 4*mib), 0) })
		ctx, cancel := context.WithTimeout(t.Context(), 50*ms)
		defer cancel()
		var err error
		took := timed(func() { err = r.write(ctx, r.lease(4*mib, 4*mib), 4*mib) })
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NotErrorIs(t, err, transfer.ErrUnsettled)
		require.True(t, err.(net.Error).Timeout()) //nolint:errorlint // as callers of package net do
		require.Less(t, took, 90*ms)
		require.NoError(t, <-other)
		r.requireCopied(0, 4*mib)
		require.Equal(t, 1, r.initiator.Stats().Rails[0].Dials)
	})
}

func TestAPartitionLeavesAWriteUnsettledButNotARead(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		r := newOpenRig(t, slowFabric, 2, 8*mib)
		ctx, cancel := context.WithTimeout(t.Context(), 60*ms)
		defer cancel()
		l := r.lease(0, 8*mib)
		read := start(func() error {
			return r.initiator.pool.Read(ctx, l.Ticket(), transfer.Block{Local: 4 * mib, Remote: 4 * mib, Len: 4 * mib})
		})
		time.AfterFunc(50*ms, r.cutAll)
		var err error
		took := timed(func() { err = r.initiator.pool.Write(ctx, l.Ticket(), transfer.Block{Len: 4 * mib}) })
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorIs(t, err, transfer.ErrUnsettled)
		require.Less(t, took, 600*ms)
		err = <-read
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NotErrorIs(t, err, transfer.ErrUnsettled)
	})
}

func (r *rig) cutAll() {
	for _, port := range r.A.Ports() {
		port.Link().Cut()
	}
}

func (r *rig) mendAll() {
	for _, port := range r.A.Ports() {
		port.Link().Mend()
	}
}

func TestClosingAPoolEndsItsTransfersAndLeases(t *testing.T) {
	onBothKinds(t, func(t *testing.T) {
		for _, closesOwner := range []bool{false, true} {
			r := newOpenRig(t, slowFabric, 2, 4*mib)
			l := r.lease(0, 4*mib)
			result := start(func() error { return r.write(t.Context(), l, 0) })
			time.Sleep(50 * ms)
			closed, want := r.initiator, net.ErrClosed
			if closesOwner {
				closed, want = r.owner, transfer.ErrRevoked
			}
			require.NoError(t, closed.pool.Close())
			after := slices.Clone(r.owner.memory)
			err := <-result
			require.ErrorIs(t, err, want)
			require.NotErrorIs(t, err, transfer.ErrUnsettled)
			require.ErrorIs(t, r.write(t.Context(), l, 0), want)
			time.Sleep(time.Second)
			require.True(t, slices.Equal(after, r.owner.memory))

			require.ErrorIs(t, closed.pool.Close(), net.ErrClosed)
			_, err = closed.pool.Lease(bothRights, transfer.Range{Len: 1})
			require.ErrorIs(t, err, net.ErrClosed)
			require.NoError(t, closed.Close())
			_, err = closed.Register(closed.memory)
			require.ErrorIs(t, err, net.ErrClosed)
			require.ErrorIs(t, closed.Close(), net.ErrClosed)
		}
	})
}

func TestASecondCloseWaitsForTheFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newOpenRig(t, slowFabric, 2, 4*mib)
		result := start(func() error { return r.write(t.Context(), r.lease(0, 4*mib), 0) })
		time.Sleep(50 * ms)
		first := start(r.owner.Close)
		time.Sleep(ms)
		require.ErrorIs(t, r.owner.Close(), net.ErrClosed)
		clear(r.owner.memory)
		require.NoError(t, <-first)
		require.ErrorIs(t, <-result, transfer.ErrRevoked)
		require.True(t, isAll(r.owner.memory, 0))
	})
}

func TestLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, slowFabric, 1, 1, transfer.Config{})
		_, err := r.owner.pool.Lease(bothRights, make([]transfer.Range, 1<<18+1)...)
		require.ErrorIs(t, err, transfer.ErrLimit)
		require.ErrorContains(t, err, "more than 262144 ranges")
		err = r.initiator.pool.Write(t.Context(), r.lease(0, 1).Ticket(), make([]transfer.Block, 1<<22+1)...)
		require.ErrorIs(t, err, transfer.ErrLimit)
		require.Zero(t, r.initiator.Stats().QueuedBlocks)
		for range 1023 {
			_, err = r.owner.Register(r.owner.memory)
			require.NoError(t, err)
		}
		_, err = r.owner.Register(r.owner.memory)
		require.ErrorIs(t, err, transfer.ErrLimit)
	})
}
