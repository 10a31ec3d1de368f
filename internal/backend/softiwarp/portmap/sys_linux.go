package portmap

import (
	"bytes"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// reportICMP makes an unconnected socket's reads fail when a datagram is refused. If it
// fails, a host without a mapper only seems silent.
func reportICMP(fd uintptr, ipv6 bool) {
	level, option := unix.IPPROTO_IP, unix.IP_RECVERR
	if ipv6 {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_RECVERR
	}
	_ = unix.SetsockoptInt(int(fd), level, option, 1)
}

// sharePort lets the Responders of several processes bind one address. The latest gets
// the Requests, and another takes over when it closes. iwpmd does not set the option, so
// a bind still fails while iwpmd has the port.
func sharePort(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) }

type systemHost struct{}

func (systemHost) needsIWPMD() (bool, error) {
	root := os.DirFS("/")
	if inOtherNamespace(root) {
		return false, nil
	}
	return hasIWARPDevice(root)
}

// inOtherNamespace reports whether this is known not to be the host's first network
// namespace, the only one in which the kernel talks to iwpmd. Only that has the sysctl
// netdev_max_backlog, and all have somaxconn.
func inOtherNamespace(root fs.FS) bool {
	_, commonErr := fs.Stat(root, "proc/sys/net/core/somaxconn")
	_, firstErr := fs.Stat(root, "proc/sys/net/core/netdev_max_backlog")
	return commonErr == nil && errors.Is(firstErr, fs.ErrNotExist)
}

func hasIWARPDevice(root fs.FS) (bool, error) {
	const class = "sys/class/infiniband"
	devices, err := fs.ReadDir(root, class)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	for _, device := range devices {
		nodeType, err := fs.ReadFile(root, class+"/"+device.Name()+"/node_type")
		if err != nil {
			return false, err
		}
		if bytes.Contains(nodeType, []byte("RNIC")) {
			return true, nil
		}
	}
	return false, nil
}

// watch reads the kernel's uevents, as udev does before it starts iwpmd.
func (systemHost) watch(changed func()) (stop func(), err error) {
	if inOtherNamespace(os.DirFS("/")) {
		return func() {}, nil
	}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK,
		unix.NETLINK_KOBJECT_UEVENT)
	if err != nil {
		return nil, err
	}
	events := os.NewFile(uintptr(fd), "uevents")
	const kernelGroup = 1
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: kernelGroup}); err != nil {
		events.Close()
		return nil, err
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		buf := make([]byte, 1024) // the device's path comes first
		for {
			n, err := events.Read(buf)
			lost := errors.Is(err, unix.ENOBUFS)
			if err != nil && !lost {
				return
			}
			if lost || bytes.Contains(buf[:n], []byte("/infiniband/")) {
				changed()
			}
		}
	}()
	return func() {
		events.Close()
		<-done
	}, nil
}
