package netinfo

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// dump calls list, and repeats the call if a change interrupted its netlink dump.
// If every try is interrupted, it returns the last result. That is good enough,
// because the change is also announced.
func dump[T any](list func() ([]T, error)) (items []T, err error) {
	for range 5 {
		items, err = list()
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			return items, err
		}
	}
	return items, nil
}

// netlinkLinks lists the links with their usable addresses.
func netlinkLinks() (links, error) {
	raw, err := dump(dumpLinks)
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	addrs, err := dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list network addresses: %w", err)
	}
	ls := make(links, len(raw))
	byIndex := make(map[int]*link, len(raw))
	for i, r := range raw {
		ls[i] = toLink(r)
		byIndex[ls[i].index] = ls[i]
	}
	for _, a := range addrs {
		if l := byIndex[a.LinkIndex]; l != nil && a.IPNet != nil && bindable(a.Flags) {
			bits, _ := a.Mask.Size()
			l.addrs = append(l.addrs, netip.PrefixFrom(toAddr(a.IP), bits))
		}
	}
	return ls, nil
}

// dumpLinks is like netlink.LinkList. That function asks for the state of every virtual
// function, which costs mlx5 a firmware command each, and fails if one link's message
// is over 64 KiB.
func dumpLinks() ([]netlink.Link, error) {
	fd, err := openNetlink(0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP)
	request.AddData(nl.NewIfInfomsg(unix.AF_UNSPEC))
	// Linux makes room for the largest link only if the request has some filter.
	const skipStatistics = 1 << 3 // RTEXT_FILTER_SKIP_STATS
	request.AddData(nl.NewRtAttr(unix.IFLA_EXT_MASK, nl.Uint32Attr(skipStatistics)))
	if _, err := unix.Write(fd, request.Serialize()); err != nil {
		return nil, os.NewSyscallError("write", err)
	}

	var list []netlink.Link
	var interrupted error
	for {
		messages, err := receiveNetlink(fd)
		if err != nil {
			return nil, err
		}
		for _, m := range messages {
			if m.Header.Flags&unix.NLM_F_DUMP_INTR != 0 {
				interrupted = netlink.ErrDumpInterrupted
			}
			if m.Header.Type == unix.NLMSG_DONE || m.Header.Type == unix.NLMSG_ERROR {
				return list, cmp.Or(statusOf(m), interrupted)
			}
			l, err := netlink.LinkDeserialize(nil, m.Data)
			if err != nil {
				return nil, err
			}
			list = append(list, l)
		}
	}
}

// openNetlink opens a socket for requests about the network and for its events.
func openNetlink(flags int) (fd int, err error) {
	fd, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|flags, unix.NETLINK_ROUTE)
	return fd, os.NewSyscallError("netlink socket", err)
}

// receiveNetlink returns the messages of the socket's next datagram, however long.
// The kernel has queued that before the previous call returned, so it does not wait.
func receiveNetlink(fd int) ([]syscall.NetlinkMessage, error) {
	size, _, err := unix.Recvfrom(fd, nil, unix.MSG_PEEK|unix.MSG_TRUNC)
	if err != nil {
		return nil, os.NewSyscallError("recvfrom", err)
	}
	buf := make([]byte, size)
	if _, err := unix.Read(fd, buf); err != nil {
		return nil, os.NewSyscallError("read", err)
	}
	return syscall.ParseNetlinkMessage(buf)
}

// statusOf returns the error in the message that ends a dump.
func statusOf(m syscall.NetlinkMessage) error {
	if len(m.Data) < 4 {
		return nil
	}
	if code := int32(binary.NativeEndian.Uint32(m.Data)); code < 0 {
		return syscall.Errno(-code)
	}
	return nil
}

// bindable reports whether duplicate address detection lets an address be used.
func bindable(flags int) bool {
	return flags&unix.IFA_F_TENTATIVE == 0 || flags&unix.IFA_F_OPTIMISTIC != 0
}

func toLink(raw netlink.Link) *link {
	a := raw.Attrs()
	// IFF_RUNNING is not used, because it lags behind the carrier by up to a second.
	const usable = unix.IFF_UP | unix.IFF_LOWER_UP
	l := &link{
		index:           a.Index,
		name:            a.Name,
		kind:            raw.Type(),
		mtu:             a.MTU,
		up:              a.RawFlags&usable == usable,
		loopback:        a.Flags&net.FlagLoopback != 0,
		noARP:           a.RawFlags&unix.IFF_NOARP != 0,
		linkAddr:        a.HardwareAddr,
		parent:          a.ParentIndex,
		master:          a.MasterIndex,
		parentNamespace: a.NetNsID,
	}
	switch raw := raw.(type) {
	case *netlink.Vlan:
		l.vlan = raw.VlanId
		l.tagPriorities = raw.EgressQosMap
	case *netlink.Tuntap:
		if raw.Mode == netlink.TUNTAP_MODE_TUN {
			l.kind = "tun"
		}
	}
	return l
}
