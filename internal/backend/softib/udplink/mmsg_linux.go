package udplink

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// An mmsghdr is the element of sendmmsg's and recvmmsg's arrays.
type mmsghdr struct {
	unix.Msghdr
	n uint32 // the bytes that were sent or received
}

// mmsg calls sendmmsg or recvmmsg. The sockets are non-blocking, so it uses a raw system
// call, which saves telling Go's scheduler.
func mmsg(call uintptr, fd int, messages []mmsghdr) (int, unix.Errno) {
	raceSync()
	n, _, errno := unix.RawSyscall6(call, uintptr(fd),
		uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)), 0, 0, 0)
	raceSync()
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// A sockaddr holds a struct sockaddr_in or sockaddr_in6.
type sockaddr [unix.SizeofSockaddrInet6]byte

// set stores addr with RoCE's UDP port.
func (sa *sockaddr) set(addr netip.Addr, scope uint32) {
	*sa = sockaddr{}
	binary.BigEndian.PutUint16(sa[2:], ib.UDPPort)
	if addr.Is4() {
		binary.NativeEndian.PutUint16(sa[:], unix.AF_INET)
		*(*[4]byte)(sa[4:]) = addr.As4()
		return
	}
	binary.NativeEndian.PutUint16(sa[:], unix.AF_INET6)
	*(*[16]byte)(sa[8:]) = addr.As16()
	binary.NativeEndian.PutUint32(sa[24:], scope)
}

func (sa *sockaddr) get() netip.AddrPort {
	port := binary.BigEndian.Uint16(sa[2:])
	if binary.NativeEndian.Uint16(sa[:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(sa[4:])), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(sa[8:])), port)
}

// A control is a buffer for a datagram's control messages.
type control struct {
	_   [0]unix.Cmsghdr // for its alignment
	buf [128]byte
	n   int // the bytes in use
}

// add appends a control message, and returns its data to be filled in.
func (c *control) add(level, kind int32, size int) []byte {
	h := (*unix.Cmsghdr)(unsafe.Pointer(&c.buf[c.n]))
	h.Level, h.Type = level, kind
	h.SetLen(unix.CmsgLen(size))
	data := c.buf[c.n+unix.CmsgLen(0):][:size]
	c.n += unix.CmsgSpace(size)
	clear(data)
	return data
}

// find returns the data of a control message among the n bytes that were received, or nil.
func (c *control) find(n int, level, kind int32) []byte {
	for at := 0; at+unix.CmsgLen(0) < n; {
		m := (*unix.Cmsghdr)(unsafe.Pointer(&c.buf[at]))
		size := int(m.Len) - unix.CmsgLen(0)
		if m.Level == level && m.Type == kind {
			return c.buf[at+unix.CmsgLen(0):][:size]
		}
		at += unix.CmsgSpace(size)
	}
	return nil
}
