//go:build linux && (cgo || rdmadevice) && (arm64 || (amd64 && (go1.27 || purego)))

package ffi

// Call makes the call. This build has no way to bypass the scheduler.
func (h *HotCall) Call() int32 { return h.CallViaScheduler() }
