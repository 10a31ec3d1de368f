//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import "syscall"

// HasRegMRAt reports whether the library has ibv_reg_mr_iova, which came in release 25.
func HasRegMRAt() bool { return lib.regMRAt != 0 }

// RegMRAt calls ibv_reg_mr_iova. It is like RegMR, but both peers and local work name
// the first byte by iova, which has the same offset in its page as addr.
func RegMRAt(pd, addr uintptr, length int, iova uint64, access uintptr) (*MR, syscall.Errno) {
	mr, errno := lib.regMRAt.createWith(memoryCalls, pd, addr, uintptr(length), uintptr(iova), access)
	return At[MR](mr), errno
}
