package softiwarp

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/provider"
)

// connectWithLabel binds fd and starts to connect it with path's flow label,
// because package net cannot set one. When net then calls connect itself, it waits
// for this attempt.
func connectWithLabel(fd uintptr, path provider.Path, sourcePort uint16) error {
	const (
		flowLabelManager = 32  // IPV6_FLOWLABEL_MGR
		flowInfoSend     = 33  // IPV6_FLOWINFO_SEND
		shareWithAny     = 255 // IPV6_FL_S_ANY
		create           = 1   // IPV6_FL_F_CREATE
	)
	if path.Local.IsValid() {
		local := &unix.SockaddrInet6{Addr: path.Local.As16(), Port: int(sourcePort), ZoneId: zoneIndex(path.Local)}
		if err := unix.Bind(int(fd), local); err != nil {
			return os.NewSyscallError("bind", err)
		}
	}
	remote := unix.RawSockaddrInet6{
		Family:   unix.AF_INET6,
		Addr:     path.Remote.Addr().As16(),
		Scope_id: zoneIndex(path.Remote.Addr()),
	}
	label := binary.BigEndian.AppendUint32(nil, path.FlowLabel&(1<<20-1))
	remote.Flowinfo = binary.NativeEndian.Uint32(label)
	remote.Port = binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, path.Remote.Port()))

	// This is a struct in6_flowlabel_req. Linux requires a lease on the label only if
	// some program holds one exclusively. If the lease is needed and fails, connect
	// reports that.
	lease := make([]byte, 32)
	copy(lease, remote.Addr[:])
	copy(lease[16:], label)
	lease[21] = shareWithAny
	binary.NativeEndian.PutUint16(lease[22:], create)
	_ = unix.SetsockoptString(int(fd), unix.IPPROTO_IPV6, flowLabelManager, string(lease))

	if err := unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, flowInfoSend, 1); err != nil {
		return os.NewSyscallError("setsockopt", err)
	}
	_, _, errno := unix.Syscall(unix.SYS_CONNECT, fd, uintptr(unsafe.Pointer(&remote)), unix.SizeofSockaddrInet6)
	if errno != 0 && errno != unix.EINPROGRESS {
		return fmt.Errorf("connect with flow label %#x: %w", path.FlowLabel, errno)
	}
	return nil
}

// zoneIndex returns the number that is addr's zone, or zero.
func zoneIndex(addr netip.Addr) uint32 {
	index, _ := strconv.ParseUint(addr.Zone(), 10, 32)
	return uint32(index)
}
