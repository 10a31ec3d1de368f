//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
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

// lockContexts write-locks contextsMu. Lock would keep new readers out for as long as
// one is in a slow call, and the readers include the events of every device.
func lockContexts() {
	for !contextsMu.TryLock() {
		time.Sleep(time.Millisecond)
	}
}

// detachedContexts holds the contexts that have placeholders. contextsMu guards it.
var detachedContexts []borrowedContext

// A borrowedContext holds the descriptors of a context that librdmacm opened. The
// zero value means that there is none.
type borrowedContext struct {
	device *ffi.Device
	// guid is the device's, if another device with that GUID can use the context.
	guid           uint64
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

// borrowContext takes charge of the context that librdmacm has for d.
func (d *device) borrowContext(ctx *ffi.Context) borrowedContext {
	if ffi.CMIsShared() { // other code may be using the context
		return borrowedContext{}
	}
	b := borrowedContext{
		device:  ctx.Device,
		cmdFD:   int(ctx.CmdFD),
		asyncFD: int(ctx.AsyncFD),
		file:    fileOf(int(ctx.CmdFD)),
	}
	// Without netlink, librdmacm knows devices only by GUID, and takes one that was added
	// again for the old one. An adapter's library holds objects in a context, and would
	// destroy those of the new device when it closed the old.
	if d.quirks.contextBlocksRemoval && netinfo.NetlinkError() != nil {
		b.guid = d.guid
	}
	return b
}

// stillOpen reports whether there is a context, and librdmacm has not closed it.
func (b borrowedContext) stillOpen() bool { return b.device != nil && fileOf(b.cmdFD) == b.file }

// detach replaces the descriptors with placeholders.
func (b borrowedContext) detach() {
	if b.device == nil {
		return
	}
	placeholder, err := unix.MemfdCreate("librdmacm placeholder", unix.MFD_CLOEXEC)
	if err != nil {
		return
	}
	defer unix.Close(placeholder)
	lockContexts()
	if !b.stillOpen() {
		contextsMu.Unlock()
		return
	}
	// Closing the last descriptor frees the context, which is too slow to do under the lock.
	last, err := unix.FcntlInt(uintptr(b.cmdFD), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(last)
	}
	defer contextsMu.Unlock()
	_ = unix.Dup3(placeholder, b.cmdFD, unix.O_CLOEXEC)
	_ = unix.Dup3(placeholder, b.asyncFD, unix.O_CLOEXEC)
	b.file = fileOf(b.cmdFD)
	detachedContexts = append(detachedContexts, b)
}

// restoreContext makes the detached context of d work again, if there is one.
func (d *device) restoreContext() borrowedContext {
	isOurs := func(b borrowedContext) bool {
		return b.device == d.ctx.Device || (b.guid != 0 && b.guid == d.guid)
	}
	contextsMu.RLock()
	detached := slices.ContainsFunc(detachedContexts, isOurs)
	contextsMu.RUnlock()
	if !detached {
		return borrowedContext{}
	}

	lockContexts()
	defer contextsMu.Unlock()
	detachedContexts = slices.DeleteFunc(detachedContexts, func(b borrowedContext) bool { return !b.stillOpen() })
	i := slices.IndexFunc(detachedContexts, isOurs)
	if i < 0 {
		return borrowedContext{}
	}
	b := detachedContexts[i]
	detachedContexts = slices.Delete(detachedContexts, i, i+1)
	_ = unix.Dup3(int(d.ctx.CmdFD), b.cmdFD, unix.O_CLOEXEC)
	b.file = fileOf(b.cmdFD)
	return b
}
