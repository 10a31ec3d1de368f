//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"bytes"
	"cmp"
	"context"
	"os"
	"path"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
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

// watchHotplug calls notify for each hotplug, until stop returns.
func watchHotplug(notify func(hotplug)) (stop func(), err error) {
	invalidateAndNotify := func(h hotplug) {
		host.invalidate()
		notify(h)
	}
	r, err := readHotplugMessages(invalidateAndNotify)
	switch {
	case err == nil:
		return r.stop, nil
	case verbs.DescriptorShortage(err) != nil:
		return nil, err
	}
	// A sandbox may deny netlink.
	return pollHotplug(host.sysfs, invalidateAndNotify), nil
}

// hotplugPollInterval is how often sysfs is listed when the kernel's messages cannot be read.
const hotplugPollInterval = time.Second

// pollHotplug reports the changes between listings of sysfs, until stop returns.
func pollHotplug(inventory *sysfs.Inventory, notify func(hotplug)) (stop func()) {
	list := func() ([]string, error) {
		devices, devicesErr := inventory.Devices()
		nodes, nodesErr := inventory.Nodes()
		return append(devices, nodes...), cmp.Or(devicesErr, nodesErr)
	}
	notifyMissing := func(names, from []string, removed bool) {
		for _, name := range names {
			if !slices.Contains(from, name) {
				notify(hotplug{name: name, removed: removed})
			}
		}
	}
	before, _ := list() // after an error, the next listing reports every device as new
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for backoff.Sleep(ctx, hotplugPollInterval) == nil {
			if after, err := list(); err == nil {
				notifyMissing(before, after, true)
				notifyMissing(after, before, false)
				before = after
			}
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

// readHotplugMessages calls notify for each of the kernel's messages that is about RDMA.
func readHotplugMessages(notify func(hotplug)) (*reader, error) {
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
				notify(h)
			}
		}
	}
	return startReader(fd, drain, func() {}), nil
}
