package netinfo

import (
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// NetlinkError says why this process cannot ask netlink, or returns nil if it can.
// Without netlink, the gateways, VLANs and ports of paths are unknown, and changes
// to the network are noticed by polling.
func NetlinkError() error {
	_, err := netlinkLinks()
	return err
}

// readLinks lists the links with their usable addresses. A sandbox may refuse
// netlink with any error number, at any of its calls.
func readLinks() (links, error) {
	ls, err := netlinkLinks()
	if err == nil || isShortage(err) {
		return ls, err
	}
	return ioctlLinks()
}

// lookUp finds a route, through via unless that is nil.
func lookUp(local, remote netip.Addr, via *link) (route, error) {
	if via != nil && via.kind == unknownKind {
		return portableLookUp(local, remote, via)
	}
	r, err := netlinkLookUp(local, remote, via)
	if err == nil || via != nil || errors.Is(err, verbs.ErrUnreachable) {
		return r, err
	}
	// A socket has the last word. Netlink may be denied or incomplete, and it knows
	// nothing of the VRF or the mark that a cgroup gives this process's sockets.
	return portableLookUp(local, remote, nil)
}

// subscribe starts a goroutine that publishes changes, and reports whether it learns
// of each as it happens.
func subscribe(publish func(verbs.Change)) (unsubscribe func(), prompt bool, err error) {
	unsubscribe, err = subscribeNetlink(publish)
	if err == nil || isShortage(err) {
		return unsubscribe, true, err
	}
	unsubscribe, err = poll(publish)
	return unsubscribe, false, err
}

// Pin makes a socket that will be bound to path.Local leave by path.Interface.
// It does nothing if the system would choose that interface anyway. If the
// address or the interface has gone, the error is [verbs.ErrStalePath].
func Pin(fd uintptr, path provider.Path) error {
	if detour, err := Detour(path); err != nil || !detour {
		return err
	}
	err := unix.BindToDevice(int(fd), path.Interface)
	if errors.Is(err, unix.ENODEV) {
		err = verbs.ErrStalePath
	}
	if errors.Is(err, unix.EPERM) {
		err = fmt.Errorf("%w (it needs CAP_NET_RAW before Linux 5.7, and in a VRF)", err)
	}
	if err != nil {
		return fmt.Errorf("bind to interface %q: %w", path.Interface, err)
	}
	return nil
}
