package softmem_test

import (
	"math"
	"math/big"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func alloc(t require.TestingT, d *softmem.Domain, n int, access verbs.Access) *verbs.Region {
	r, err := d.Alloc(n, access)
	require.NoError(t, err)
	return r
}

func tryLease(d *softmem.Domain, r *verbs.Region, need verbs.Access) error {
	l, err := d.Lease(r.RemoteKey, r.Addr, len(r.Buf), need)
	if err == nil {
		l.Release()
	}
	return err
}

func TestUse(t *testing.T) {
	first, err := softmem.Use(nil)
	require.NoError(t, err)
	second, err := softmem.Use(nil)
	require.NoError(t, err)
	require.ErrorIs(t, tryLease(second, alloc(t, first, 1, verbs.RemoteRead), verbs.RemoteRead), softmem.ErrKey)

	shared, err := softmem.Use(first)
	require.NoError(t, err)
	require.Same(t, first, shared)
	_, err = softmem.Use(struct{ verbs.Domain }{})
	require.ErrorIs(t, err, verbs.ErrForeignDomain)
}

func TestEmptyRegion(t *testing.T) {
	for _, n := range []int{0, -1} {
		_, err := new(softmem.Domain).Alloc(n, 0)
		require.Error(t, err)
	}
}

// TestBounds compares Lease with arithmetic that cannot overflow.
func TestBounds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var d softmem.Domain
		size := rapid.IntRange(1, 16).Draw(t, "size")
		r := alloc(t, &d, size, verbs.RemoteRead)
		near := rapid.IntRange(-20, 20)
		for range 50 {
			addr := rapid.SampledFrom([]uint64{r.Addr, r.Addr, 0, r.Addr + 1<<32, r.Addr + 1<<63}).Draw(t, "base") + uint64(near.Draw(t, "offset"))
			n := rapid.SampledFrom([]int{0, 0, math.MaxInt - 20}).Draw(t, "length") + near.Draw(t, "more")
			end := new(big.Int).Add(new(big.Int).SetUint64(addr), big.NewInt(int64(n)))
			l, err := d.Lease(r.RemoteKey, addr, n, verbs.RemoteRead)
			if n < 0 || addr < r.Addr || end.Cmp(new(big.Int).SetUint64(r.Addr+uint64(size))) > 0 {
				require.ErrorIs(t, err, softmem.ErrBounds)
				continue
			}
			require.NoError(t, err)
			require.Equal(t, []int{n, n}, []int{len(l.Buf), cap(l.Buf)})
			if n > 0 {
				require.Same(t, &r.Buf[addr-r.Addr], &l.Buf[0])
			}
			l.Release()
		}
		require.NoError(t, r.Close(), "a refusal holds no lease")
	})
}

func TestRights(t *testing.T) {
	var d softmem.Domain
	for access := range 2 * verbs.RemoteWrite {
		r := alloc(t, &d, 8, access)
		for need, want := range map[verbs.Access]bool{
			0:                 true,
			verbs.LocalWrite:  access&(verbs.LocalWrite|verbs.RemoteWrite) != 0,
			verbs.RemoteRead:  access&verbs.RemoteRead != 0,
			verbs.RemoteWrite: access&verbs.RemoteWrite != 0,
		} {
			err := tryLease(&d, r, need)
			if want {
				require.NoError(t, err, "access %03b, need %03b", access, need)
			} else {
				require.ErrorIs(t, err, softmem.ErrRights, "access %03b, need %03b", access, need)
				require.ErrorIs(t, err, verbs.ErrAccess)
			}
		}
	}
}

func TestKeysAreUnpredictable(t *testing.T) {
	var d softmem.Domain
	steps := make(map[uint32]bool)
	var last uint32
	for range 1000 {
		r := alloc(t, &d, 1, 0)
		require.GreaterOrEqual(t, r.RemoteKey, uint32(256))
		steps[r.RemoteKey-last] = true
		last = r.RemoteKey
	}
	require.Greater(t, len(steps), 990)
}

func TestCloseWaitsForLeases(t *testing.T) {
	var d softmem.Domain
	r, other := alloc(t, &d, 8, verbs.RemoteWrite), alloc(t, &d, 8, verbs.RemoteWrite)
	l, err := d.Lease(r.RemoteKey, r.Addr, 8, verbs.RemoteWrite)
	require.NoError(t, err)
	closed := make(chan error)
	go func() { closed <- r.Close() }()
	select {
	case err := <-closed:
		t.Fatalf("Close returned %v during a lease", err)
	case <-time.After(20 * time.Millisecond):
	}
	require.NoError(t, tryLease(&d, other, verbs.RemoteWrite), "other regions carry on")
	l.Release()
	require.NoError(t, <-closed)
	require.ErrorIs(t, tryLease(&d, r, verbs.RemoteWrite), softmem.ErrKey)
	require.NoError(t, r.Close())
}

func TestInvalidate(t *testing.T) {
	var d softmem.Domain
	private, exposed := alloc(t, &d, 8, verbs.LocalWrite), alloc(t, &d, 8, verbs.RemoteRead)
	require.ErrorIs(t, d.Invalidate(private.RemoteKey), softmem.ErrRights)
	require.NoError(t, tryLease(&d, private, verbs.LocalWrite))

	require.NoError(t, d.Invalidate(exposed.RemoteKey))
	require.ErrorIs(t, tryLease(&d, exposed, verbs.RemoteRead), softmem.ErrKey)
	require.ErrorIs(t, d.Invalidate(exposed.RemoteKey), softmem.ErrKey)
	require.NoError(t, exposed.Close())
}

func TestLeaseAllocatesNothing(t *testing.T) {
	var d softmem.Domain
	r := alloc(t, &d, 8, verbs.RemoteRead)
	require.Zero(t, testing.AllocsPerRun(100, func() { _ = tryLease(&d, r, verbs.RemoteRead) }))
}

func TestNoInvalidationInASharedDomain(t *testing.T) {
	d, err := softmem.Use(nil)
	require.NoError(t, err)
	exposed := alloc(t, d, 8, verbs.RemoteRead)
	_, err = softmem.Use(d)
	require.NoError(t, err)
	require.ErrorIs(t, d.Invalidate(exposed.RemoteKey), softmem.ErrShared)
	require.NoError(t, tryLease(d, exposed, verbs.RemoteRead))
}
