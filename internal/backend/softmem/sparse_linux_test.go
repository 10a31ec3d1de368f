package softmem

import (
	"bytes"
	"encoding/binary"
	"os"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// ownPages returns how many pages of b are memory that only this process has.
func ownPages(t *testing.T, b []byte) (n int) {
	const exclusive = 1 << 56
	pagemap, err := os.Open("/proc/self/pagemap")
	require.NoError(t, err)
	defer pagemap.Close()
	page := os.Getpagesize()
	var entry [8]byte
	for at := 0; at < len(b); at += page {
		_, err := pagemap.ReadAt(entry[:], int64(uintptr(unsafe.Pointer(&b[at])))/int64(page)*8)
		require.NoError(t, err)
		if binary.NativeEndian.Uint64(entry[:])&exclusive != 0 {
			n++
		}
	}
	return n
}

func TestTrimFreesOnlyPagesOfZeros(t *testing.T) {
	if os.Getpagesize() > verbs.SparseLen {
		t.Skip("a page is larger than a region")
	}
	r, trim := new(Domain).AllocSparse(verbs.RemoteWrite)
	for _, at := range []int{0, verbs.SparseLen / 2, verbs.SparseLen - 1} {
		clear(r.Buf)
		r.Buf[at] = 1
		want := bytes.Clone(r.Buf)
		trim()
		require.Equal(t, 1, ownPages(t, r.Buf))
		require.Equal(t, want, r.Buf)
	}
	clear(r.Buf)
	trim()
	require.Zero(t, ownPages(t, r.Buf))
	require.NoError(t, r.Close())
}

func TestTrimLosesNothingThatAPeerWrites(t *testing.T) {
	var d Domain
	r, trim := d.AllocSparse(verbs.RemoteWrite)
	var stop atomic.Bool
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for !stop.Load() {
			trim()
		}
	}()
	swap := func(b byte) (old byte) {
		lease, err := d.Lease(r.RemoteKey, r.Addr, 1, verbs.RemoteWrite)
		require.NoError(t, err)
		defer lease.Release()
		old, lease.Buf[0] = lease.Buf[0], b
		return old
	}
	for range 2000 {
		require.Zero(t, swap(1))
		require.EqualValues(t, 1, swap(0))
	}
	stop.Store(true)
	<-stopped
	require.NoError(t, r.Close())
}

func TestASlotComesBackZeroedAndOnlyOnce(t *testing.T) {
	var d Domain
	for range 2 {
		var regions []*verbs.Region
		seen := make(map[*byte]bool)
		for range 3 * maxResidentSlots {
			r, _ := d.AllocSparse(verbs.RemoteWrite)
			require.Equal(t, zeros[:], r.Buf)
			require.False(t, seen[&r.Buf[0]])
			seen[&r.Buf[0]] = true
			copy(r.Buf, bytes.Repeat([]byte("secret"), verbs.SparseLen))
			regions = append(regions, r)
		}
		for _, r := range regions {
			require.NoError(t, d.Invalidate(r.RemoteKey))
			require.Equal(t, "secret", string(r.Buf[:6]), "a peer cannot free the memory")
			require.NoError(t, r.Close())
			require.NoError(t, r.Close())
		}
	}
}
