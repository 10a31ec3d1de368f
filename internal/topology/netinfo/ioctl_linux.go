package netinfo

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ioctlLinks lists the links that have an address, for a process that is denied
// netlink. Package net cannot, because it too asks netlink.
func ioctlLinks() (links, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", os.NewSyscallError("socket", err))
	}
	defer unix.Close(fd)
	addrs := make(addrsByName)
	if err := errors.Join(addrs.addIPv4(fd), addrs.addIPv6()); err != nil {
		return nil, fmt.Errorf("list network addresses: %w", err)
	}
	var ls links
	for name, prefixes := range addrs {
		l, err := ioctlLink(fd, name)
		if errors.Is(err, unix.ENODEV) {
			continue // it has gone since its addresses were listed
		}
		if err != nil {
			return nil, fmt.Errorf("ask about interface %q: %w", name, err)
		}
		l.addrs = prefixes
		ls = append(ls, l)
	}
	slices.SortFunc(ls, func(a, b *link) int { return a.index - b.index })
	return ls, nil
}

// ioctlLink describes the named link, except for its addresses.
func ioctlLink(fd int, name string) (*link, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, err
	}
	l := &link{name: name, kind: unknownKind, parentNamespace: -1}
	if err := unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, request); err != nil {
		return nil, err
	}
	l.index = int(request.Uint32())
	if err := unix.IoctlIfreq(fd, unix.SIOCGIFMTU, request); err != nil {
		return nil, err
	}
	l.mtu = int(request.Uint32())
	if err := unix.IoctlIfreq(fd, unix.SIOCGIFFLAGS, request); err != nil {
		return nil, err
	}
	const usable = unix.IFF_UP | unix.IFF_RUNNING
	l.up = request.Uint16()&usable == usable
	l.loopback = request.Uint16()&unix.IFF_LOOPBACK != 0
	return l, nil
}

// addrsByName holds the addresses of each link.
type addrsByName map[string][]netip.Prefix

// ifconf is struct ifconf.
type ifconf struct {
	size    int32
	entries *unix.Ifreq
}

// listIPv4 returns an entry for each IPv4 address of the host.
func listIPv4(fd int) ([]unix.Ifreq, error) {
	const entrySize = int(unsafe.Sizeof(unix.Ifreq{}))
	// Linux fills the room that it is given, and does not say whether there was more.
	for room := 64; ; room *= 4 {
		entries := make([]unix.Ifreq, room)
		request := ifconf{size: int32(room * entrySize), entries: &entries[0]}
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCGIFCONF, uintptr(unsafe.Pointer(&request)))
		if errno != 0 {
			return nil, os.NewSyscallError("SIOCGIFCONF", errno)
		}
		if filled := int(request.size) / entrySize; filled < room {
			return entries[:filled], nil
		}
	}
}

func (addrs addrsByName) addIPv4(fd int) error {
	entries, err := listIPv4(fd)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		ip, err := entry.Inet4Addr()
		if err != nil {
			return err
		}
		addr := toAddr(ip)
		// This replaces the entry's address with its mask, unless the address has just gone.
		if unix.IoctlIfreq(fd, unix.SIOCGIFNETMASK, &entry) != nil {
			continue
		}
		mask, err := entry.Inet4Addr()
		if err != nil {
			return err
		}
		bits, _ := net.IPMask(mask).Size()
		name, _, _ := strings.Cut(entry.Name(), ":") // an address may have a label, such as eth0:1
		addrs[name] = append(addrs[name], netip.PrefixFrom(addr, bits))
	}
	return nil
}

func (addrs addrsByName) addIPv6() error {
	table, err := os.ReadFile("/proc/self/net/if_inet6")
	if errors.Is(err, fs.ErrNotExist) {
		return nil // the kernel has no IPv6, or the process has no /proc
	}
	if err != nil {
		return err
	}
	for line := range strings.Lines(string(table)) {
		var digits, name string
		var index, bits, scope, flags int
		if _, err := fmt.Sscanf(line, "%s %x %x %x %x %s", &digits, &index, &bits, &scope, &flags, &name); err != nil {
			return fmt.Errorf("read if_inet6: %w", err)
		}
		ip, err := hex.DecodeString(digits)
		if err != nil {
			return fmt.Errorf("read if_inet6: %w", err)
		}
		if bindable(flags) {
			addrs[name] = append(addrs[name], netip.PrefixFrom(toAddr(ip), bits))
		}
	}
	return nil
}
