// Package memcheck finds out whether a slice's memory can be read or written. A
// slice of a mapping may be read-only, or no longer mapped. A device refuses to
// register such memory, whereas copying to it would crash the process.
//
// No check changes the memory, and none says anything of what it will be later.
package memcheck

import (
	"fmt"
	"os"
	"runtime/debug"
	"sync/atomic"
	"syscall"
	"unsafe"
)

// The errors match syscall.EFAULT, as a socket's would.
var (
	ErrNotReadable = fmt.Errorf("the memory is not all mapped for reading: %w", syscall.EFAULT)
	ErrNotWritable = fmt.Errorf("the memory is not all mapped for writing: %w", syscall.EFAULT)
)

// maxTouched is the longest slice whose pages are all touched, unless they are all about
// to be written. Touching a page makes the system provide it, and a large mapping may be
// sparse. Of a longer slice only the ends are touched, and on Linux the rest is looked up.
const maxTouched = 4 << 20

// Readable checks that b can be read.
func Readable(b []byte) error {
	if !check(b, load, readable) {
		return ErrNotReadable
	}
	return nil
}

// Writable checks that b can be written. Others may be using b meanwhile.
func Writable(b []byte) error {
	if !check(b, rewriteShared, writable) {
		return ErrNotWritable
	}
	return nil
}

// Buffer is a cheaper Writable, for memory that nothing else writes meanwhile. The
// caller is sure to write the first n bytes.
func Buffer(b []byte, n int) error {
	if !touchPages(b[:n], rewrite) || !check(b[n:], rewrite, writable) {
		return ErrNotWritable
	}
	return nil
}

// A touch accesses one byte, and faults if that is not allowed. It is always passed a
// zero, which the compiler cannot see and so cannot optimize away.
type touch func(p *byte, zero byte) byte

func check(b []byte, t touch, need permission) bool {
	if len(b) <= maxTouched {
		return touchPages(b, t)
	}
	return touchPages(b[:1], t) && touchPages(b[len(b)-1:], t) && !mapsForbid(address(b), len(b), need)
}

// touchPages touches each page of b, and reports whether none faulted.
func touchPages(b []byte, t touch) (ok bool) {
	if len(b) == 0 {
		return true
	}
	previous := debug.SetPanicOnFault(true)
	defer func() {
		debug.SetPanicOnFault(previous)
		if !ok {
			_ = recover() // only a fault can panic here
		}
	}()
	page := os.Getpagesize()
	t(&b[0], 0)
	// Bytes at the same offset of each page would compete for one set of the processor's cache.
	const cacheLine = 64
	offset := 0
	for start := page - int(address(b)&uintptr(page-1)); start < len(b); start += page {
		offset = (offset + cacheLine) & (page - 1)
		t(&b[min(start+offset, len(b)-1)], 0)
	}
	return true
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

//go:noinline
//go:norace
func load(p *byte, _ byte) byte { return *p }

//go:noinline
//go:norace
func rewrite(p *byte, zero byte) byte {
	*p |= zero
	return 0
}

// rewriteShared is like rewrite, but cannot undo another goroutine's write.
func rewriteShared(p *byte, zero byte) byte {
	if raceEnabled {
		// The race detector carries out atomic operations in C, where a fault is fatal.
		return rewrite(p, zero)
	}
	const wordSize = 4
	misalignment := int(uintptr(unsafe.Pointer(p)) % wordSize)
	atomic.AddUint32((*uint32)(unsafe.Add(unsafe.Pointer(p), -misalignment)), uint32(zero))
	return 0
}
