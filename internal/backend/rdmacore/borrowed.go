//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"sync"

	"golang.org/x/sys/unix"
)

// librdmacm opens a verbs context for each device that an identifier touches. It
// closes one only on listing the devices after that one has gone, and never for
// the last. The kernel in turn cannot remove rxe or siw while a context is open,
// so an idle process would block "rdma link delete" for ever.
//
// We therefore take the descriptors from under that context when we let a device
// go, and put ours in their place when we use it again. librdmacm does nothing
// with the context but allocate a protection domain, which works on ours.

// contextsMu is read-locked around the calls in which librdmacm may close a
// context, so that its descriptors can be replaced safely.
var contextsMu sync.RWMutex

// parked holds the contexts that have placeholders, by device, under the lock
// of opened.
var parked = map[*ibvDevice]borrowedContext{}

// A borrowedContext is the descriptors of a context of librdmacm's. The zero
// value is none.
type borrowedContext struct {
	device         *ibvDevice
	cmdFD, asyncFD int
	// file is what cmdFD was last seen to be.
	file fileID
}

type fileID struct{ device, inode uint64 }

func fileOf(fd int) fileID {
	var stat unix.Stat_t
	_ = unix.Fstat(fd, &stat)
	return fileID{stat.Dev, stat.Ino}
}

func borrow(ctx *ibvContext) borrowedContext {
	if sharedCM { // others may be using it
		return borrowedContext{}
	}
	return borrowedContext{device: ctx.device, cmdFD: int(ctx.cmdFD), asyncFD: int(ctx.asyncFD), file: fileOf(int(ctx.cmdFD))}
}

// intact reports whether librdmacm has not closed the context since.
func (b borrowedContext) intact() bool { return b.device != nil && fileOf(b.cmdFD) == b.file }

// park replaces the descriptors with placeholders. The caller holds contextsMu.
func (b borrowedContext) park() {
	if !b.intact() {
		return
	}
	placeholder, err := unix.MemfdCreate("librdmacm placeholder", unix.MFD_CLOEXEC)
	if err != nil {
		return
	}
	defer unix.Close(placeholder)
	_ = unix.Dup3(placeholder, b.cmdFD, unix.O_CLOEXEC)
	_ = unix.Dup3(placeholder, b.asyncFD, unix.O_CLOEXEC)
	b.file = fileOf(b.cmdFD)
	parked[b.device] = b
}

// reclaim makes a parked context of the same device as ctx work again.
func reclaim(ctx *ibvContext) borrowedContext {
	contextsMu.Lock()
	defer contextsMu.Unlock()
	b := parked[ctx.device]
	delete(parked, ctx.device)
	if !b.intact() {
		return borrowedContext{}
	}
	_ = unix.Dup3(int(ctx.cmdFD), b.cmdFD, unix.O_CLOEXEC)
	b.file = fileOf(b.cmdFD)
	return b
}
