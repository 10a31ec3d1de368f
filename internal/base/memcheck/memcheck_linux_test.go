package memcheck

import (
	"bytes"
	"fmt"
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func mmap(t *testing.T, n int) []byte {
	b, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(b)) })
	return b
}

func TestFindsOneBadPage(t *testing.T) {
	page := os.Getpagesize()
	for _, size := range []int{3 * page, 2 * maxTouched} {
		for _, at := range []int{0, page, size - page} {
			t.Run(fmt.Sprint(size, "/", at), func(t *testing.T) {
				b := mmap(t, size)
				inner := b[page-1 : size-page+1] // one byte of the first page, and one of the last
				require.NoError(t, Writable(inner))

				require.NoError(t, unix.Mprotect(b[at:][:page], unix.PROT_READ))
				require.NoError(t, Readable(inner))
				require.ErrorIs(t, Writable(inner), unix.EFAULT)
				require.ErrorIs(t, Buffer(inner, 0), ErrNotWritable)
				require.ErrorIs(t, Buffer(inner, len(inner)), ErrNotWritable)
				require.NoError(t, Writable(b[:at]))
				require.NoError(t, Writable(b[at+page:]))

				require.NoError(t, unix.Mprotect(b[at:][:page], unix.PROT_NONE))
				require.ErrorIs(t, Readable(inner), ErrNotReadable)
			})
		}
	}
}

func TestFindsAHoleInTheList(t *testing.T) {
	list := []byte("1000-2000 rw-p 0\n2000-3000 rw-s 0 /a file\n4000-5000 rw-p 0\n")
	require.False(t, listForbids(bytes.NewReader(list), 0x1001, 0x3000, writable))
	require.True(t, listForbids(bytes.NewReader(list), 0x1001, 0x4001, writable))
}

func TestChangesNothing(t *testing.T) {
	want := bytes.Repeat([]byte("abc"), 10_000)
	b := bytes.Clone(want)
	require.NoError(t, Writable(b[1:]))
	require.NoError(t, Buffer(b[1:], 100))
	require.Equal(t, want, b)
	require.Zero(t, testing.AllocsPerRun(10, func() { _ = Buffer(b, 0) }))
}

func TestLeavesASparseMappingSparse(t *testing.T) {
	b := mmap(t, 16*maxTouched)
	require.NoError(t, Writable(b))
	var resident byte
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, address(b[len(b)/2:]), 1, uintptr(unsafe.Pointer(&resident)))
	require.Zero(t, errno)
	require.Zero(t, resident&1)
}

func BenchmarkBuffer(b *testing.B) {
	for _, size := range []int{64, 1 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			buf := make([]byte, size)
			for b.Loop() {
				_ = Buffer(buf, size)
			}
		})
	}
}
