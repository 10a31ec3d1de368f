//go:build linux && (cgo || rdmadevice) && !go1.27 && !purego

package ffi

import "unsafe"

// The scheduler need not be told of a function that neither waits nor calls back
// into Go, as in some drivers' data paths. Telling it costs more than an adapter's
// doorbell, and in an idle process it also wakes the runtime's monitor thread.
// asmcgocall only switches to the thread's own stack. It is private to the runtime, so
// the build constraint admits only the releases of Go that this has been tested with.

//go:linkname asmcgocall runtime.asmcgocall
//go:noescape
func asmcgocall(fn, arg unsafe.Pointer) int32

// trampoline is the address of a function, with C's calling convention, that
// makes the HotCall it is given.
var trampoline unsafe.Pointer

// Call makes the call. Unless MayWait is set it does not tell the scheduler, and the
// function must return within microseconds.
func (h *HotCall) Call() int32 {
	if h.MayWait {
		return h.CallViaScheduler()
	}
	h.Count++
	return asmcgocall(trampoline, unsafe.Pointer(h))
}
