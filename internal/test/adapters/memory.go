//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package adapters

import (
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
)

// A Region is a memory region that was registered through the layer.
type Region struct {
	Len uint64
	// Access has the flags that it was registered with, such as ffi.AccessRemoteRead.
	Access uint64
}

// Regions returns the regions that exist now, in no order.
func Regions(tb testing.TB) []Region {
	tb.Helper()
	list := make([]Region, 1024)
	n := int(Function[func(*Region, int32) int32](tb, "control_regions")(&list[0], int32(len(list))))
	require.LessOrEqual(tb, n, len(list))
	return list[:n]
}

// A DMABuf is a real dmabuf, which is closed when the test ends. It needs a guest.
type DMABuf struct {
	*os.File
	// Memory is a mapping of the bytes that a profile's adapter reaches through the dmabuf.
	Memory []byte
}

// NewDMABuf returns a udmabuf of size bytes, which is a number of pages. It needs no layer.
func NewDMABuf(tb testing.TB, size int) DMABuf {
	tb.Helper()
	const create, closeOnExec = 0x40187542, 1 // UDMABUF_CREATE and UDMABUF_FLAGS_CLOEXEC
	memfd := newMemfd(tb, size)
	request := struct {
		memfd, flags uint32
		offset, size uint64
	}{memfd: uint32(memfd), flags: closeOnExec, size: uint64(size)}
	return backed(tb, control(tb, "/dev/udmabuf", create, &request), memfd, size)
}

// NewUnmappableDMABuf returns a dmabuf that mmap refuses, as it does many a GPU's. It comes from
// the system's heap and is open only for writing. Its Memory stands in for the GPU's.
func NewUnmappableDMABuf(tb testing.TB, size int) DMABuf {
	tb.Helper()
	const allocate = 0xc0184800 // DMA_HEAP_IOCTL_ALLOC
	request := struct {
		size        uint64
		fd, fdFlags uint32
		heapFlags   uint64
	}{size: uint64(size), fdFlags: unix.O_WRONLY | unix.O_CLOEXEC}
	control(tb, "/dev/dma_heap/system", allocate, &request)
	return backed(tb, uintptr(request.fd), newMemfd(tb, size), size)
}

func newMemfd(tb testing.TB, size int) int {
	tb.Helper()
	fd, err := unix.MemfdCreate("dmabuf", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = unix.Close(fd) })
	require.NoError(tb, unix.Ftruncate(fd, int64(size)))
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK) // as udmabuf demands
	require.NoError(tb, err)
	return fd
}

// control makes one ioctl on a device file, and returns its result.
func control[T any](tb testing.TB, path string, command uintptr, argument *T) uintptr {
	tb.Helper()
	device, err := os.Open(path)
	require.NoError(tb, err)
	defer device.Close()
	result, _, errno := unix.Syscall(unix.SYS_IOCTL, device.Fd(), command, uintptr(unsafe.Pointer(argument)))
	require.Zero(tb, errno, "%s: %v", path, errno)
	return result
}

// backed returns the dmabuf fd, and tells the layer, if there is one, that memfd has its bytes.
func backed(tb testing.TB, fd uintptr, memfd, size int) DMABuf {
	tb.Helper()
	file := os.NewFile(fd, "dmabuf")
	tb.Cleanup(func() { _ = file.Close() })
	memory, err := unix.Mmap(memfd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = unix.Munmap(memory) })
	if os.Getenv(ffi.LayerVariable) != "" {
		var stat unix.Stat_t
		require.NoError(tb, unix.Fstat(int(fd), &stat))
		Function[func(uint64, int32)](tb, "control_back_dmabuf")(stat.Ino, int32(memfd))
	}
	return DMABuf{File: file, Memory: memory}
}
