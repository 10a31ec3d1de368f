package udplink

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	// One datagram with UDP_SEGMENT holds at most maxSegments packets and maxDatagram bytes.
	maxSegments = 64
	maxDatagram = 1<<16 - 1 - ib.IPv6Len - ib.UDPLen
	// maxMessages is the most datagrams in one system call.
	maxMessages = 64
	// maxRetries is how often a send is repeated because of ICMP messages about earlier
	// packets. On loopback, each datagram can bring one before the next is sent.
	maxRetries = 2 * maxMessages

	ipv6FlowInfo = 11 // IPV6_FLOWINFO, which package unix lacks
)

// A sender is a port's state for sending, which is reused so that Send does not allocate.
type sender struct {
	useGSO   bool        // UDP_SEGMENT is in use
	envelope ib.Envelope // the outer headers, for the ICRC
	name     sockaddr    // the destination
	messages [maxMessages]mmsghdr
	batches  [maxMessages]batch
}

// A batch is the packets of one datagram.
type batch struct {
	iov     unix.Iovec
	control control
	packets int // how many it has
}

func (p *port) Send(to softib.Route, packets [][]byte) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() {
		return nil
	}
	p.name.set(to.Addr, p.scopeID)
	for len(packets) > 0 {
		management := isManagement(packets[0])
		n := 1
		for n < len(packets) && isManagement(packets[n]) == management {
			n++
		}
		// A management packet uses the socket of its flow label, so that it takes the same
		// route as the connection's data, but only if that socket is already open.
		s := p.main
		_, open := p.sendSockets[ib.SourcePort(to.FlowLabel)]
		if !management || (open && to.FlowLabel != 0) {
			s, _ = p.socketForLocked(to.FlowLabel)
		}
		if err := p.sendLocked(s, &to, packets[:n], p.useGSO && !management); err != nil {
			return err
		}
		packets = packets[n:]
	}
	return nil
}

func isManagement(packet []byte) bool {
	return binary.BigEndian.Uint32(packet[4:])&ib.Mask24 == ib.ManagementQPN
}

// sendLocked sends packets from the socket s, with UDP_SEGMENT if segment is set.
func (p *port) sendLocked(s socket, to *softib.Route, packets [][]byte, segment bool) error {
	p.envelope.Reset(netip.AddrPortFrom(p.addr, s.port), to.Addr)
	retries := 0
	mayLease := p.addr.Is6() && to.FlowLabel != 0
	for len(packets) > 0 {
		n := p.buildMessagesLocked(to, packets, segment)
		sent, errno := mmsg(unix.SYS_SENDMMSG, s.fd, p.messages[:n])
		for i := range sent {
			packets = packets[p.batches[i].packets:]
		}
		switch {
		case errno == 0, errno == unix.EINTR:
		case errno == unix.EAGAIN, errno == unix.ENOBUFS, errno == unix.ENOMEM:
			return nil // A full queue counts as packet loss.
		case s == p.main && retries == 0:
			// The error may come from an ICMP message about an earlier packet. Try again,
			// and make the reader look at the error queue.
			retries++
			p.mayHaveErrors.Store(true)
			p.Interrupt()
		case s != p.main && retries < maxRetries && (p.readSendErrorsLocked(s) || retries == 0):
			retries++ // A message that did not fit in the error queue fails a call too.
		case errno == unix.EINVAL && mayLease:
			mayLease = false
			leaseFlowLabel(s.fd, to)
		case p.batches[0].packets > 1 && (errno == unix.EIO || errno == unix.EINVAL || errno == unix.EMSGSIZE):
			// If single packets work, the device cannot segment, and UDP_SEGMENT stays off.
			err := p.sendLocked(s, to, packets, false)
			p.useGSO = err != nil
			return err
		case errno == unix.EMSGSIZE:
			size := len(packets[0]) - ib.Opcode(packets[0][0]).HeaderLen() - ib.ICRCLen
			mtu, _ := p.routeMTU(to.Addr, to.Interface) // With no route, nothing fits.
			return &verbs.SizeError{What: "packet", Size: size, Limit: min(mtu, ib.FitMTU(size-1))}
		case errno == unix.ECONNREFUSED:
			return nil // This is one more ICMP message about an earlier packet, perhaps to another peer.
		default:
			f := failure{errno: errno}
			p.failures.Put(to.Addr, f)
			return cmp.Or(p.checkAddress(), p.describeFailure(*to, f))
		}
	}
	return nil
}

// buildMessagesLocked computes the ICRCs of as many packets as fit in p.messages, lays
// them out there as datagrams, and returns the number of datagrams.
func (p *port) buildMessagesLocked(to *softib.Route, packets [][]byte, segment bool) (n int) {
	for ; n < maxMessages && len(packets) > 0; n++ {
		count, size := 1, len(packets[0])
		if segment {
			count, size = nextBatch(packets)
		}
		// The kernel gives the segments of each datagram IPv4 IDs that count from 0.
		for id, packet := range packets[:count] {
			p.envelope.Seal(packet, uint16(id))
		}
		b := &p.batches[n]
		b.packets = count
		b.iov.Base = &packets[0][0]
		b.iov.SetLen(size)
		p.setIPOptionsLocked(&b.control, to)
		if count > 1 {
			data := b.control.add(unix.IPPROTO_UDP, unix.UDP_SEGMENT, 2)
			binary.NativeEndian.PutUint16(data, uint16(len(packets[0])))
		}
		m := &p.messages[n]
		m.Msghdr = unix.Msghdr{
			Name:    &p.name[0],
			Namelen: uint32(len(p.name)),
			Iov:     &b.iov,
			Iovlen:  1,
			Control: &b.control.buf[0],
		}
		m.SetControllen(b.control.n)
		packets = packets[count:]
	}
	return n
}

// nextBatch returns how many packets can go as one datagram, and their total size. They
// must lie end to end in memory, and have one length, except that the last may be shorter.
func nextBatch(packets [][]byte) (count, size int) {
	first := packets[0]
	count = 1
	size = len(first)
	for _, next := range packets[1:min(len(packets), maxSegments)] {
		// This is one condition so that the function stays small enough to inline.
		if len(packets[count-1]) != len(first) || // Only the last packet may be short.
			len(next) > len(first) ||
			size+len(next) > min(maxDatagram, cap(first)) ||
			&first[:size+1][size] != &next[0] { // next must start where the batch ends.
			break
		}
		count++
		size += len(next)
	}
	return count, size
}

// setIPOptionsLocked resets c to the control messages that set the route's traffic class,
// flow label and interface.
func (p *port) setIPOptionsLocked(c *control, to *softib.Route) {
	c.n = 0
	level := int32(p.ipLevel())
	if to.TrafficClass != 0 {
		data := c.add(level, int32(p.byFamily(unix.IP_TOS, unix.IPV6_TCLASS)), 4)
		binary.NativeEndian.PutUint32(data, uint32(to.TrafficClass))
	}
	if to.FlowLabel != 0 && p.addr.Is6() {
		data := c.add(level, ipv6FlowInfo, 4)
		binary.BigEndian.PutUint32(data, to.FlowLabel&ib.MaxFlowLabel)
	}
	switch index := to.Interface; {
	case index == 0:
	case p.addr.Is4():
		info := c.add(level, unix.IP_PKTINFO, unix.SizeofInet4Pktinfo)
		*(*unix.Inet4Pktinfo)(unsafe.Pointer(&info[0])) = unix.Inet4Pktinfo{Ifindex: index, Spec_dst: p.addr.As4()}
	default:
		info := c.add(level, unix.IPV6_PKTINFO, unix.SizeofInet6Pktinfo)
		*(*unix.Inet6Pktinfo)(unsafe.Pointer(&info[0])) = unix.Inet6Pktinfo{
			Ifindex: uint32(index),
			Addr:    p.addr.As16(),
		}
	}
}
