//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import (
	"syscall"
	"unsafe"
)

// These are the functions for memory windows. libibverbs has them only in a context's table,
// and fills that with functions that fail for a driver which has no windows.

// AllocMW calls ibv_alloc_mw, for a window of type 1.
func AllocMW(ctx *Context, pd uintptr) (*MW, syscall.Errno) {
	mw, errno := function(ctx.AllocMW).create(pd, WindowType1)
	return At[MW](mw), errno
}

// BindMW calls ibv_bind_mw, which posts a request to qp and gives mw a new key.
func BindMW(ctx *Context, qp *QP, mw *MW, bind *MWBind) syscall.Errno {
	return function(ctx.BindMW).call(AddressOf(qp), AddressOf(mw), uintptr(unsafe.Pointer(bind)))
}

// DeallocMW calls ibv_dealloc_mw.
func DeallocMW(ctx *Context, mw *MW) syscall.Errno {
	return function(ctx.DeallocMW).callWith(deregisterCalls, AddressOf(mw))
}

// PollOne calls ibv_poll_cq for one completion, away from the data path, and reports whether
// there was one.
func PollOne(ctx *Context, cq uintptr, wc *WC) bool {
	return function(ctx.PollCQ).callUnlimited(cq, 1, uintptr(unsafe.Pointer(wc))) == 1
}
