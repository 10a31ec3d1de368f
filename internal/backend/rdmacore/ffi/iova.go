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

// RegMRWithOptions is like RegMR, but access may have AccessRelaxedOrdering. It calls
// ibv_reg_mr_iova2, which came in release 28 and drops that flag for a kernel that lacks it.
func RegMRWithOptions(pd, addr uintptr, length int, access uintptr) (*MR, syscall.Errno) {
	if lib.regMRWithOptions == 0 {
		return RegMR(pd, addr, length, access&^AccessRelaxedOrdering)
	}
	mr, errno := lib.regMRWithOptions.createWith(memoryCalls, pd, addr, uintptr(length), addr, access)
	return At[MR](mr), errno
}

// HasRegDMABuf reports whether the library has ibv_reg_dmabuf_mr, which came in release 34.
func HasRegDMABuf() bool { return lib.regDMABuf != 0 }

// RegDMABuf calls ibv_reg_dmabuf_mr. Both peers and local work name the byte at offset by iova,
// which has the same offset in its page.
func RegDMABuf(pd uintptr, fd, offset, length int, iova uint64, access uintptr) (*MR, syscall.Errno) {
	mr, errno := lib.regDMABuf.createWith(memoryCalls,
		pd, uintptr(offset), uintptr(length), uintptr(iova), uintptr(fd), access)
	return At[MR](mr), errno
}
