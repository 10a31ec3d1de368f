//go:build linux && (cgo || rdmadevice) && !go1.27 && !purego

package rdmacore

import "unsafe"

// The data path's functions neither wait nor call back into Go, so the scheduler
// need not hear of them. Telling it costs more than an adapter's doorbell, and on
// an idle process also wakes the runtime's monitor thread. asmcgocall only
// switches to the thread's own stack. It is private to the runtime, so the build
// line admits only the releases of Go that the lab has run this with.

//go:linkname asmcgocall runtime.asmcgocall
//go:noescape
func asmcgocall(fn, arg unsafe.Pointer) int32

// trampoline is the address of a C function that makes the hotCall it is given.
var trampoline unsafe.Pointer

// call is for a function that returns within microseconds.
func (h *hotCall) call() int32 {
	if h.callsGo {
		return h.callAtLeisure()
	}
	h.count++
	return asmcgocall(trampoline, unsafe.Pointer(h))
}
