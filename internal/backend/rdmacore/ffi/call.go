//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import (
	"cmp"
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

// Each kind of call has slots of its own, so that slow calls delay only their like.
var (
	// objectCalls create, change and destroy a device's objects. On an adapter most
	// are commands to its firmware.
	objectCalls = make(Limiter, 8)
	// memoryCalls register memory, in a time that grows with its size.
	memoryCalls = make(Limiter, 4)
	// deregisterCalls are apart from those, so that no Close waits behind registrations.
	deregisterCalls = make(Limiter, 4)
	// lookupCalls may wait a second or more for a neighbour, or for the iWARP port mapper.
	lookupCalls = make(Limiter, 8)
	// cmCalls are the connection manager's, some of which the readers of events make.
	cmCalls = make(Limiter, 8)
)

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

// call calls a function that returns an error number, with a slot of objectCalls.
//
//go:uintptrescapes
func (f function) call(args ...uintptr) syscall.Errno { return f.callWith(objectCalls, args...) }

// callWith is call with a slot of l.
//
//go:uintptrescapes
func (f function) callWith(l Limiter, args ...uintptr) syscall.Errno {
	l.acquire()
	defer l.Release()
	return Errno(f.callUnlimited(args...))
}

// callErrno calls a function that fails by returning nonzero and setting errno, as the
// connection manager's do. It takes a slot of cmCalls.
//
//go:uintptrescapes
func (f function) callErrno(args ...uintptr) syscall.Errno { return f.callErrnoWith(cmCalls, args...) }

// callErrnoWith is callErrno with a slot of l.
//
//go:uintptrescapes
func (f function) callErrnoWith(l Limiter, args ...uintptr) syscall.Errno {
	l.acquire()
	defer l.Release()
	return f.callErrnoUnlimited(args...)
}

// callErrnoUnlimited is callErrno without taking a slot.
//
//go:uintptrescapes
func (f function) callErrnoUnlimited(args ...uintptr) syscall.Errno {
	r, errno := f.callWithErrno(args...)
	if int32(r) == 0 {
		return 0
	}
	return cmp.Or(errno, syscall.EIO)
}

// create calls a function that returns an object, or returns NULL and sets errno. It
// takes a slot of objectCalls.
//
//go:uintptrescapes
func (f function) create(args ...uintptr) (uintptr, syscall.Errno) {
	return f.createWith(objectCalls, args...)
}

// createWith is create with a slot of l.
//
//go:uintptrescapes
func (f function) createWith(l Limiter, args ...uintptr) (uintptr, syscall.Errno) {
	l.acquire()
	defer l.Release()
	object, errno := f.callWithErrno(args...)
	if object != 0 {
		return object, 0
	}
	// Some drivers set no errno when they refuse their arguments, as bnxt_re_create_qp does.
	return 0, cmp.Or(errno, syscall.EINVAL)
}

// callWithErrno returns f's result and the errno that it set, which purego does not give
// on Linux. errno is cleared first, because it keeps the value from any earlier failure.
//
//go:uintptrescapes
func (f function) callWithErrno(args ...uintptr) (uintptr, syscall.Errno) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	address, _, _ := purego.SyscallN(uintptr(lib.errnoLocation))
	errno := At[int32](address)
	*errno = 0
	r, _, _ := purego.SyscallN(uintptr(f), args...)
	return r, Errno(*errno)
}

// Errno converts a returned error number, which some drivers negate.
func Errno(r int32) syscall.Errno { return syscall.Errno(max(r, -r)) }

// At returns a pointer to an object in C's memory.
func At[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

// AddressOf returns the address of an object in C's memory, or of one on Go's
// heap that something else keeps alive. It does not move its argument to the heap.
func AddressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }
