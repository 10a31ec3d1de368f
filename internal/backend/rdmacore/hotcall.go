//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"structs"

	"github.com/ebitengine/purego"
)

// A hotCall is a call on the data path. Its arguments are laid out once, which
// spares purego an allocation. Assembly reads f and args.
type hotCall struct {
	_     structs.HostLayout
	f     uintptr
	args  [3]uintptr
	count uint64 // for tests of how many calls an operation takes

	callsGo bool // a test has put a function of its own in f
}

// callAtLeisure lets Go's scheduler run other goroutines meanwhile.
func (h *hotCall) callAtLeisure() int32 {
	h.count++
	r, _, _ := purego.SyscallN(h.f, h.args[:]...)
	return int32(r)
}
