//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package umad

import (
	"fmt"
	"runtime"
	"sync"
	"syscall"

	"github.com/ebitengine/purego"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
)

// A library holds libibumad's functions. They fail with a negative errno.
type library struct {
	errnoLocation func() *int32
	openPort      func(device string, port int32) int32
	closePort     func(fd int32) int32
	register      func(fd, class, version int32, rmppVersion uint8, methods *[2]uint64) int32
	size          func() uintptr
	setAddr       func(buf *byte, lid, qpn, sl int32, qkey uint32) int32
	setPKey       func(buf *byte, index int32) int32
	send          func(fd, agent int32, buf *byte, length, timeoutMS, retries int32) int32
	poll          func(fd, timeoutMS int32) int32
	recv          func(fd int32, buf *byte, length *int32, timeoutMS int32) int32
}

// Offsets in ib_user_mad_t, which comes before each MAD.
const (
	statusOffset   = 4
	lidOffset      = 28
	hasGRHOffset   = 32
	hopLimitOffset = 34
	gidOffset      = 36
)

var load = sync.OnceValues(func() (*library, error) {
	handle, err := purego.Dlopen("libibumad.so.3", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, fmt.Errorf("%w: %w; install libibumad3 (Debian) or libibumad (Red Hat)", ErrUnavailable, err)
	}
	l := new(library)
	for name, f := range map[string]any{
		"__errno_location": &l.errnoLocation,
		"umad_open_port":   &l.openPort, "umad_close_port": &l.closePort,
		"umad_register": &l.register, "umad_size": &l.size,
		"umad_set_addr": &l.setAddr, "umad_set_pkey": &l.setPKey,
		"umad_send": &l.send, "umad_poll": &l.poll, "umad_recv": &l.recv,
	} {
		addr, err := purego.Dlsym(handle, name)
		if err != nil {
			return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
		}
		purego.RegisterFunc(f, ffi.Interpose(name, addr))
	}
	return l, nil
})

// check calls one of the library's functions, and returns its result or the cause of its
// failure. Whatever a system call fails with, umad_open_port and umad_send return -EIO
// and umad_register -EPERM. The cause is then in errno.
func (l *library) check(call func() int32) (int32, syscall.Errno) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno := l.errnoLocation()
	*errno = 0
	result := call()
	if result >= 0 {
		return result, 0
	}
	returned := syscall.Errno(-result)
	if *errno != 0 && (returned == syscall.EIO || returned == syscall.EPERM) {
		return result, syscall.Errno(*errno)
	}
	return result, returned
}
