//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import (
	"runtime"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
)

// A Limiter is a semaphore that bounds how many calls are in C at once, and so
// how many threads they hold. Its capacity is the bound.
type Limiter chan struct{}

func (l Limiter) acquire() { l <- struct{}{} }

// Acquire waits for a slot. It returns false, without one, if cancel closes first.
func (l Limiter) Acquire(cancel <-chan struct{}) bool {
	select {
	case l <- struct{}{}:
		return true
	case <-cancel:
		return false
	}
}

// Release frees a slot.
func (l Limiter) Release() { <-l }

// objectCalls bounds the calls that create, change and destroy objects.
var objectCalls = make(Limiter, 8)

// A function is the address of a C function.
//
// Its methods differ in how the function reports failure. A pointer to Go memory
// must be converted to uintptr in the method's argument list, and nowhere else:
// the uintptrescapes directive then moves it to the heap and keeps it alive.
type function uintptr

// callUnlimited calls f without taking a slot. It is for calls that must not wait
// behind others, such as those that read events.
//
//go:uintptrescapes
func (f function) callUnlimited(args ...uintptr) int32 {
	r, _, _ := purego.SyscallN(uintptr(f), args...)
	return int32(r)
}

// call calls a function that returns an error number.
//
//go:uintptrescapes
func (f function) call(args ...uintptr) syscall.Errno {
	objectCalls.acquire()
	defer objectCalls.Release()
	return Errno(f.callUnlimited(args...))
}

// callErrno calls a function that fails by returning nonzero and setting errno.
//
//go:uintptrescapes
func (f function) callErrno(args ...uintptr) syscall.Errno {
	objectCalls.acquire()
	defer objectCalls.Release()
	return f.callErrnoUnlimited(args...)
}

// callErrnoUnlimited is callErrno without taking a slot.
//
//go:uintptrescapes
func (f function) callErrnoUnlimited(args ...uintptr) syscall.Errno {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if f.callUnlimited(args...) != 0 {
		return threadErrno()
	}
	return 0
}

// create calls a function that returns an object, or returns NULL and sets errno.
//
//go:uintptrescapes
func (f function) create(args ...uintptr) (uintptr, syscall.Errno) {
	objectCalls.acquire()
	defer objectCalls.Release()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	object, _, _ := purego.SyscallN(uintptr(f), args...)
	if object == 0 {
		return 0, threadErrno()
	}
	return object, 0
}

// threadErrno returns errno after a failure, which purego does not do on Linux.
// The goroutine must have been locked to its thread since before the failed call.
func threadErrno() syscall.Errno {
	address, _, _ := purego.SyscallN(uintptr(lib.errnoLocation))
	if errno := *At[int32](address); errno != 0 {
		return Errno(errno)
	}
	return syscall.EIO
}

// Errno converts a returned error number, which some drivers negate.
func Errno(r int32) syscall.Errno { return syscall.Errno(max(r, -r)) }

// At returns a pointer to an object in C's memory.
func At[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

// AddressOf returns the address of an object in C's memory, or of one on Go's
// heap that something else keeps alive. It does not move its argument to the heap.
func AddressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }
