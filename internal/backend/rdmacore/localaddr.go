//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file looks at the host's own addresses and interfaces, to find out which of
// several causes is behind an error.

// hostHasAddr asks the kernel whether addr is one of this host's. It binds a socket,
// because netinfo's cache may not yet have heard of a change that has just caused an error.
func hostHasAddr(addr netip.Addr) (bool, error) {
	if addr.Zone() != "" {
		_, err := netinfo.InterfaceOf(addr)
		if errors.Is(err, verbs.ErrNoDevice) {
			return false, nil
		}
		return err == nil, err
	}
	family, sa := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: addr.As16()})
	if addr.Is4() {
		family, sa = unix.AF_INET, &unix.SockaddrInet4{Addr: addr.As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false, err
	}
	defer unix.Close(fd)
	if err := unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1); err != nil {
		return false, err
	}
	err = unix.Bind(fd, sa)
	if errors.Is(err, syscall.EADDRNOTAVAIL) {
		return false, nil
	}
	return err == nil, err
}

// linkState asks the kernel about one interface. That needs no netlink, and costs the same
// however many interfaces there are.
func linkState(name string) (running bool, mtu int, err error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return false, 0, err
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false, 0, err
	}
	defer unix.Close(fd)
	if err := unix.IoctlIfreq(fd, unix.SIOCGIFFLAGS, request); err != nil {
		return false, 0, err
	}
	running = request.Uint16()&unix.IFF_RUNNING != 0
	err = unix.IoctlIfreq(fd, unix.SIOCGIFMTU, request)
	return running, int(request.Uint32()), err
}

// addrNotAvailableError describes the connection manager's EADDRNOTAVAIL for port 0 of
// addr. rdma_translate_ip gives it for the address, and cma_alloc_any_port for the port.
func addrNotAvailableError(addr netip.Addr) error {
	switch has, err := hostHasAddr(addr); {
	case err != nil:
		return fmt.Errorf("%v is not an address of this host, or %w", addr, verbs.NoFreePort(syscall.EADDRNOTAVAIL))
	case has:
		return verbs.NoFreePort(syscall.EADDRNOTAVAIL)
	}
	// A new IPv6 address is unusable until it has been checked for duplicates.
	return verbs.Transient(verbs.NoAddress("%v is not an address of this host", addr))
}

// findLocalFault returns a change on this host that explains why a connection ended
// with cause, or nil. A device reports such a change as some other failure, or not at all.
func findLocalFault(cause error, info *verbs.Info) error {
	path := &info.Path
	if !mayBeLocalFault(cause) || !path.Local.IsValid() {
		return nil
	}
	if has, err := hostHasAddr(path.Local); err == nil && !has {
		return localFaultf("the local address %v was removed", path.Local)
	}
	running, mtu, err := linkState(path.Interface)
	if err != nil {
		return nil //nolint:nilerr // what cannot be looked at explains nothing
	}
	if !running {
		return localFaultf("the local interface %s went down", path.Interface)
	}
	if limit := maxPayload(RoCE, mtu); path.Provider.Network() == RoCE && path.MTU.Value > limit {
		return localFaultf("the connection's MTU is %d, and %s carries only %d; give both hosts one MTU",
			path.MTU.Value, path.Interface, limit)
	}
	return nil
}
