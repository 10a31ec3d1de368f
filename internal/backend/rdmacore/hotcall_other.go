//go:build linux && (cgo || rdmadevice) && (arm64 || (amd64 && (go1.27 || purego)))

package rdmacore

func (h *hotCall) call() int32 { return h.callAtLeisure() }
