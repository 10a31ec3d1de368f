//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import (
	"structs"

	"github.com/ebitengine/purego"
)

// A HotCall is a call on the data path. Its arguments are laid out once, which
// spares purego an allocation. It is not safe for concurrent use.
//
// The arguments are integers, so the Go memory that they refer to must be on the
// heap, and the HotCall's owner must keep it alive.
type HotCall struct {
	_ structs.HostLayout
	// Assembly reads Func and Args.
	Func uintptr
	Args [3]uintptr
	// Count is how many calls have been made. Benchmarks report it.
	Count uint64
	// MayWait makes Call go through the scheduler. It must be set if the function may
	// wait, because no garbage collection could begin meanwhile, or if it calls Go.
	MayWait bool
}

// PostSendCall returns a call of ibv_post_send. The caller sets the first work
// request with [HotCall.SetWR]. The device writes to bad if it refuses one.
func PostSendCall(ctx *Context, qp *QP, bad *uintptr) HotCall {
	return HotCall{Func: ctx.PostSend, Args: [3]uintptr{AddressOf(qp), 0, AddressOf(bad)}}
}

// PostRecvCall is like PostSendCall, for ibv_post_recv.
func PostRecvCall(ctx *Context, qp *QP, bad *uintptr) HotCall {
	return HotCall{Func: ctx.PostRecv, Args: [3]uintptr{AddressOf(qp), 0, AddressOf(bad)}}
}

// SetWR sets the address of the first work request that a call posts.
func (h *HotCall) SetWR(address uintptr) { h.Args[1] = address }

// PollCQCall returns a call of ibv_poll_cq that fills wcs.
func PollCQCall(ctx *Context, cq uintptr, wcs []WC) HotCall {
	return HotCall{Func: ctx.PollCQ, Args: [3]uintptr{cq, uintptr(len(wcs)), AddressOf(&wcs[0])}}
}

// ReqNotifyCQCall returns a call of ibv_req_notify_cq for any completion.
func ReqNotifyCQCall(ctx *Context, cq uintptr) HotCall {
	return HotCall{Func: ctx.ReqNotifyCQ, Args: [3]uintptr{cq}}
}

// GetCQEventCall returns a call of ibv_get_cq_event that writes its two results
// to out. The channel's descriptor must be non-blocking.
func GetCQEventCall(channel *CompChannel, out *[2]uintptr) HotCall {
	return HotCall{
		Func: uintptr(lib.getCQEvent),
		Args: [3]uintptr{AddressOf(channel), AddressOf(&out[0]), AddressOf(&out[1])},
	}
}

// CallViaScheduler makes the call as cgo would, so that Go's scheduler can run
// other goroutines meanwhile.
func (h *HotCall) CallViaScheduler() int32 {
	h.Count++
	r, _, _ := purego.SyscallN(h.Func, h.Args[:]...)
	return int32(r)
}
