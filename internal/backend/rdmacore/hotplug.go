//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"bytes"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
)

// A hotplug is the kernel's report that an RDMA device, or its file in
// /dev/infiniband, was added or removed. The zero value means that reports were lost.
type hotplug struct {
	name    string
	removed bool
}

// parseHotplug parses a uevent, which begins "ACTION@DEVPATH". ok is false if it
// is not about RDMA.
func parseHotplug(message []byte) (h hotplug, ok bool) {
	header, _, _ := bytes.Cut(message, []byte{0})
	action, devPath, _ := bytes.Cut(header, []byte("@"))
	dir, name := path.Split(string(devPath))
	class := path.Base(dir)
	ok = class == "infiniband" || class == "infiniband_verbs" || name == "rdma_cm"
	return hotplug{name: name, removed: string(action) == "remove"}, ok
}

// watchHotplug calls notify for each hotplug.
func watchHotplug(notify func(hotplug)) (*reader, error) {
	const socketType = unix.SOCK_DGRAM | unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK
	fd, err := unix.Socket(unix.AF_NETLINK, socketType, unix.NETLINK_KOBJECT_UEVENT)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	const kernelGroup = 1
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: kernelGroup}); err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("bind", err)
	}
	buf := make([]byte, 1024) // only the header matters
	drain := func() {
		for {
			n, err := unix.Read(fd, buf)
			lost := err == unix.ENOBUFS
			if err != nil && !lost {
				return
			}
			if h, ok := parseHotplug(buf[:max(n, 0)]); ok || lost {
				sysfs.Host.Invalidate()
				notify(h)
			}
		}
	}
	return startReader(fd, drain, func() {}), nil
}
