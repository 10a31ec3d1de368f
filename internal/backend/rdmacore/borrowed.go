//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
)

// librdmacm opens a verbs context for each device that an identifier uses. It
// closes that context only when it lists the devices after the device has gone,
// and never for the last device. The kernel cannot remove some devices while a
// context is open (see quirks.contextBlocksRemoval), so an idle process would
// block "rdma link delete" for ever.
//
// So closing a device replaces the descriptors of librdmacm's context with
// placeholders, and opening it again puts a copy of this package's descriptor in
// their place. librdmacm uses the context only to allocate a protection domain,
// which works with that copy.

// contextsMu is read-locked around the calls in which librdmacm may close a
// context, and write-locked while a context's descriptors are replaced.
var contextsMu sync.RWMutex

// detachedContexts holds the contexts that have placeholders, by device. The lock
// of openDevices guards it.
var detachedContexts = map[*ffi.Device]borrowedContext{}

// A borrowedContext holds the descriptors of a context that librdmacm opened. The
// zero value means that there is none.
type borrowedContext struct {
	device         *ffi.Device
	cmdFD, asyncFD int
	// file is the file that cmdFD last referred to.
	file fileID
}

type fileID struct{ device, inode uint64 }

func fileOf(fd int) fileID {
	var stat unix.Stat_t
	_ = unix.Fstat(fd, &stat)
	return fileID{stat.Dev, stat.Ino}
}

func borrowContext(ctx *ffi.Context) borrowedContext {
	if ffi.CMIsShared() { // other code may be using the context
		return borrowedContext{}
	}
	return borrowedContext{
		device:  ctx.Device,
		cmdFD:   int(ctx.CmdFD),
		asyncFD: int(ctx.AsyncFD),
		file:    fileOf(int(ctx.CmdFD)),
	}
}

// stillOpen reports whether there is a context, and librdmacm has not closed it.
func (b borrowedContext) stillOpen() bool { return b.device != nil && fileOf(b.cmdFD) == b.file }

// detach replaces the descriptors with placeholders. It needs the lock of
// openDevices, and contextsMu for writing.
func (b borrowedContext) detach() {
	if !b.stillOpen() {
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
	detachedContexts[b.device] = b
}

// restoreContext makes the detached context of ctx's device work again, if there
// is one. It needs the lock of openDevices.
func restoreContext(ctx *ffi.Context) borrowedContext {
	contextsMu.Lock()
	defer contextsMu.Unlock()
	b := detachedContexts[ctx.Device]
	delete(detachedContexts, ctx.Device)
	if !b.stillOpen() {
		return borrowedContext{}
	}
	_ = unix.Dup3(int(ctx.CmdFD), b.cmdFD, unix.O_CLOEXEC)
	b.file = fileOf(b.cmdFD)
	return b
}
