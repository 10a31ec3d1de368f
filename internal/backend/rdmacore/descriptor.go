//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"bytes"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
)

// A reader is a goroutine that sleeps on a descriptor in Go's poller.
type reader struct {
	file *os.File
	done chan struct{}
}

// startReader takes over fd, which must not block. It calls drain whenever there
// may be something to read, and broken if the descriptor reports an error.
func startReader(fd int, drain, broken func()) *reader {
	r := &reader{file: os.NewFile(uintptr(fd), "rdma events"), done: make(chan struct{})}
	go func() {
		defer close(r.done)
		raw, err := r.file.SyscallConn()
		if err == nil {
			_ = raw.Read(func(uintptr) bool { drain(); return false })
		}
		if r.file.SetReadDeadline(never) == nil { // so it was not closed
			broken()
		}
	}()
	return r
}

// shareReader is startReader for a descriptor that stays the library's.
func shareReader(fd int32, drain, broken func()) (*reader, error) {
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	return startReader(dup, drain, broken), nil
}

// stop returns once neither function will be called again. r may be nil.
func (r *reader) stop() {
	if r != nil {
		_ = r.file.Close()
		<-r.done
	}
}

// A hotplug is the kernel's word that an RDMA device, or its file in
// /dev/infiniband, came or went. The zero value means that words were lost.
type hotplug struct {
	name    string
	removed bool
}

// parseHotplug reads a uevent, which begins "ACTION@DEVPATH".
func parseHotplug(message []byte) (h hotplug, ok bool) {
	header, _, _ := bytes.Cut(message, []byte{0})
	action, where, _ := bytes.Cut(header, []byte("@"))
	dir, name := path.Split(string(where))
	class := path.Base(dir)
	return hotplug{name: name, removed: string(action) == "remove"},
		class == "infiniband" || class == "infiniband_verbs" || name == "rdma_cm"
}

// watchHotplug calls notify for each hotplug.
func watchHotplug(notify func(hotplug)) (*reader, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_KOBJECT_UEVENT)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	const kernelGroup = 1
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: kernelGroup}); err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("bind", err)
	}
	buf := make([]byte, 1024) // only the header matters
	return startReader(fd, func() {
		for {
			n, err := unix.Read(fd, buf)
			if err != nil && err != unix.ENOBUFS {
				return
			}
			if h, ok := parseHotplug(buf[:max(n, 0)]); ok || err != nil {
				sysfs.Host.Invalidate()
				notify(h)
			}
		}
	}, func() {}), nil
}
