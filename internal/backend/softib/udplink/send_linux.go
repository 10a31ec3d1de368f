package udplink

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	// The most that one datagram with UDP_SEGMENT may hold.
	maxSegments = 64
	maxDatagram = 1<<16 - 1 - ib.IPv6Len - ib.UDPLen
	// maxMessages is the most datagrams in one system call.
	maxMessages = 64

	ipv6FlowInfo = 11 // IPV6_FLOWINFO, which package unix lacks
)

// An mmsghdr is the element of sendmmsg's and recvmmsg's arrays.
type mmsghdr struct {
	unix.Msghdr
	n uint32
}

// mmsg makes one of those calls, which never block, so that the scheduler need
// not hear of it.
func mmsg(call uintptr, fd int, messages []mmsghdr) (int, unix.Errno) {
	synchronize()
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&messages[0])), uintptr(len(messages)), 0, 0, 0)
	synchronize()
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// A sockaddr holds a struct sockaddr_in or sockaddr_in6.
type sockaddr [unix.SizeofSockaddrInet6]byte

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

// A control is room for a datagram's control messages.
type control struct {
	_   [0]unix.Cmsghdr // for its alignment
	buf [128]byte
	n   int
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

type sender struct {
	// segments means that UDP_SEGMENT is in use.
	segments bool
	envelope ib.Envelope
	name     sockaddr
	messages [maxMessages]mmsghdr
	batches  [maxMessages]batch
}

// A batch is the packets of one datagram.
type batch struct {
	iov     unix.Iovec
	control control
	packets int
}

func (p *port) Send(to softib.Route, packets [][]byte) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() {
		return nil
	}
	p.name.set(to.Addr, p.scope)
	for len(packets) > 0 {
		n, management := 1, isManagement(packets[0])
		for n < len(packets) && isManagement(packets[n]) == management {
			n++
		}
		o := p.main
		// A handshake takes its connection's route, but opens no socket for it.
		if _, open := p.outlets[ib.SourcePort(to.FlowLabel)]; !management || open && to.FlowLabel != 0 {
			o, _ = p.outlet(to.FlowLabel)
		}
		if err := p.sendBy(o, &to, packets[:n], p.segments && !management); err != nil {
			return err
		}
		packets = packets[n:]
	}
	return nil
}

func isManagement(packet []byte) bool {
	return binary.BigEndian.Uint32(packet[4:])&ib.Mask24 == ib.ManagementQPN
}

func (p *port) sendBy(o outlet, to *softib.Route, packets [][]byte, segment bool) error {
	p.envelope.Reset(netip.AddrPortFrom(p.addr, o.port), to.Addr)
	for retried := false; len(packets) > 0; {
		sent, errno := mmsg(unix.SYS_SENDMMSG, o.fd, p.messages[:p.pack(to, packets, segment)])
		for i := range sent {
			packets = packets[p.batches[i].packets:]
		}
		switch first := &p.batches[0]; {
		case errno == 0, errno == unix.EINTR:
		case o == p.main && !retried:
			// That may have been ICMP's word on an earlier packet.
			retried = true
			p.refused.Store(true)
			p.Interrupt()
		case first.packets > 1 && (errno == unix.EIO || errno == unix.EINVAL || errno == unix.EMSGSIZE):
			// The device cannot segment, or else single packets will fail too.
			err := p.sendBy(o, to, packets, false)
			p.segments = err != nil
			return err
		case errno == unix.EMSGSIZE:
			size := len(packets[0]) - ib.Opcode(packets[0][0]).HeaderLen() - ib.ICRCLen
			return &verbs.SizeError{What: "packet", Size: size, Limit: min(p.routeMTU(to.Addr, p.detours[to.Addr]), ib.FitMTU(size-1))}
		default:
			return nil // a full queue or a link that is down is loss like any other
		}
	}
	return nil
}

// pack seals packets and lays them out as datagrams, whose number it returns.
func (p *port) pack(to *softib.Route, packets [][]byte, segment bool) (n int) {
	for ; n < maxMessages && len(packets) > 0; n++ {
		count, size := 1, len(packets[0])
		if segment {
			count, size = run(packets)
		}
		// The kernel numbers the segments of each datagram from 0.
		for id, packet := range packets[:count] {
			p.envelope.Seal(packet, uint16(id))
		}
		b := &p.batches[n]
		b.packets, b.iov.Base = count, &packets[0][0]
		b.iov.SetLen(size)
		p.address(&b.control, to)
		if count > 1 {
			binary.NativeEndian.PutUint16(b.control.add(unix.IPPROTO_UDP, unix.UDP_SEGMENT, 2), uint16(len(packets[0])))
		}
		m := &p.messages[n]
		m.Msghdr = unix.Msghdr{Name: &p.name[0], Namelen: uint32(len(p.name)), Iov: &b.iov, Iovlen: 1, Control: &b.control.buf[0]}
		m.SetControllen(b.control.n)
		packets = packets[count:]
	}
	return n
}

// run returns how many packets can go as one datagram, and their size in all.
// They lie end to end, and are of one length except that the last may be shorter.
func run(packets [][]byte) (count, size int) {
	first := packets[0]
	for count, size = 1, len(first); count < min(len(packets), maxSegments); count++ {
		next := packets[count]
		if len(packets[count-1]) != len(first) || len(next) > len(first) || size+len(next) > min(maxDatagram, cap(first)) ||
			&first[:size+1][size] != &next[0] {
			break
		}
		size += len(next)
	}
	return count, size
}

// address starts c with what the route asks of the IP header.
func (p *port) address(c *control, to *softib.Route) {
	c.n = 0
	level := int32(p.level())
	if to.TrafficClass != 0 {
		binary.NativeEndian.PutUint32(c.add(level, int32(p.byFamily(unix.IP_TOS, unix.IPV6_TCLASS)), 4), uint32(to.TrafficClass))
	}
	if to.FlowLabel != 0 && p.addr.Is6() {
		binary.BigEndian.PutUint32(c.add(level, ipv6FlowInfo, 4), to.FlowLabel&ib.MaxFlowLabel)
	}
	switch index := p.detours[to.Addr]; {
	case index == 0:
	case p.addr.Is4():
		info := c.add(level, unix.IP_PKTINFO, unix.SizeofInet4Pktinfo)
		*(*unix.Inet4Pktinfo)(unsafe.Pointer(&info[0])) = unix.Inet4Pktinfo{Ifindex: index, Spec_dst: p.addr.As4()}
	default:
		info := c.add(level, unix.IPV6_PKTINFO, unix.SizeofInet6Pktinfo)
		*(*unix.Inet6Pktinfo)(unsafe.Pointer(&info[0])) = unix.Inet6Pktinfo{Ifindex: uint32(index), Addr: p.addr.As16()}
	}
}
