package udplink

import (
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	// A receiver starts with two slots, and doubles them whenever it fills them
	// all, up to this many bytes.
	maxSlotBytes = 512 << 10
)

// A receiver is a port's state for receiving. Only Receive uses it.
type receiver struct {
	slotSize int
	slotSet
	arrivals []softib.Arrival
	inbound  ib.Envelope // the outer headers, for the ICRC

	// These closures are made once, so that Receive does not allocate.
	tryRead func(fd uintptr) bool
	read    func(fd uintptr)
}

// A slotSet receives the datagrams of one system call.
type slotSet struct {
	slots   []slot
	headers []mmsghdr // one for each slot
	filled  int       // how many slots the last read filled
}

// A slot receives one datagram.
type slot struct {
	buf     []byte
	iov     unix.Iovec
	name    sockaddr
	control control
}

func (p *port) initReceiver(useGRO bool) {
	// A packet that is too long for its slot is reported as truncated.
	p.slotSize = ib.MaxMTU + ib.MaxOverhead
	if useGRO {
		p.slotSize = 1 << 16
	}
	p.resize(2, p.slotSize)
	p.tryRead = func(uintptr) bool {
		p.watch.unmute(p.main.fd)
		return p.fill(p.main.fd)
	}
	p.read = func(uintptr) {
		if !p.fill(p.main.fd) {
			p.watch.countEmptyPoll(p.main.fd)
		}
	}
}

func (r *slotSet) resize(n, slotSize int) {
	r.slots = make([]slot, n)
	r.headers = make([]mmsghdr, n)
	memory := make([]byte, n*slotSize)
	for i := range r.slots {
		s := &r.slots[i]
		s.buf = memory[i*slotSize:][:slotSize]
		s.iov.Base = &s.buf[0]
		s.iov.SetLen(len(s.buf))
		r.reset(i)
	}
}

// reset prepares the header of slot i for the next read.
func (r *slotSet) reset(i int) {
	s, h := &r.slots[i], &r.headers[i]
	h.Msghdr = unix.Msghdr{
		Name:    &s.name[0],
		Namelen: uint32(len(s.name)),
		Iov:     &s.iov,
		Iovlen:  1,
		Control: &s.control.buf[0],
	}
	h.SetControllen(len(s.control.buf))
}

func (p *port) Receive(wait bool) ([]softib.Arrival, error) {
	p.arrivals = p.arrivals[:0]
	if p.enlargeAsked.Load() && p.group.Load() == nil {
		p.enlargeAsked.Store(false)
		p.startGroup()
	}
	if g := p.group.Load(); g != nil {
		return g.receive(wait)
	}
	if n := len(p.slots); p.filled == n && 2*n*p.slotSize <= maxSlotBytes {
		p.resize(2*n, p.slotSize)
	}
	p.filled = 0
	if err := p.watch.read(wait, p.tryRead, p.read); err != nil {
		return nil, err
	}
	for i := range p.filled {
		p.split(&p.slots[i], &p.headers[i])
		p.reset(i)
	}
	return p.arrivals, nil
}

// Overflows implements softib.OverflowPort. It stays 0 on a system that does not count them.
func (p *port) Overflows() (n uint32) {
	if g := p.group.Load(); g != nil {
		return g.overflows()
	}
	_ = p.watch.raw.Control(func(uintptr) { n = socketDrops(p.main.fd) }) // It fails only once the port is closed.
	return n
}

func socketDrops(fd int) uint32 {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return info[unix.SK_MEMINFO_DROPS]
}

// ReportECN implements softib.OverflowPort.
func (p *port) ReportECN() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() || p.reportsECN.Swap(true) {
		return
	}
	p.askForECN(p.main.fd)
	if g := p.group.Load(); g != nil {
		for i := range g.members {
			p.askForECN(g.members[i].fd)
		}
	}
}

// askForECN has each datagram of a socket come with its traffic class. If that fails, no
// packet seems ECN-capable.
func (p *port) askForECN(fd int) {
	_ = setOption(fd, p.ipLevel(), p.byFamily(unix.IP_RECVTOS, unix.IPV6_RECVTCLASS), 1)
}

// ecnOf returns the ECN bits of a datagram, from its n bytes of control messages.
func (p *port) ecnOf(c *control, n int) softib.ECN {
	const ecnBits = 3
	switch class := c.find(n, int32(p.ipLevel()), int32(p.byFamily(unix.IP_TOS, unix.IPV6_TCLASS))); len(class) {
	case 1: // IPv4
		return softib.ECN(class[0] & ecnBits)
	case 4:
		return softib.ECN(binary.NativeEndian.Uint32(class) & ecnBits)
	}
	return softib.NotECNCapable
}

func (p *port) Interrupt() { p.watch.interrupt() }

// fill reads what has arrived, and reports whether Receive has anything to return.
func (p *port) fill(fd int) bool {
	var errno unix.Errno
	p.filled, errno = mmsg(unix.SYS_RECVMMSG, fd, p.headers)
	failed := errno != 0 && errno != unix.EAGAIN
	if failed || p.mayHaveErrors.Load() {
		p.readErrors(fd)
	}
	return errno != unix.EAGAIN || len(p.arrivals) > 0
}

// split adds the packets of one datagram to p.arrivals, and checks their ICRCs. A datagram
// has several packets if the kernel has coalesced them.
func (p *port) split(s *slot, h *mmsghdr) {
	from := s.name.get()
	a := softib.Arrival{From: softib.Route{Addr: p.withZone(from.Addr())}, SourcePort: from.Port()}
	data := s.buf[:h.n]
	size := int(h.n) // of each packet but the last
	if gro := s.control.find(int(h.Controllen), unix.IPPROTO_UDP, unix.UDP_GRO); gro != nil {
		size = max(int(binary.NativeEndian.Uint32(gro)), 1)
	}
	if p.reportsECN.Load() {
		a.ECN = p.ecnOf(&s.control, int(h.Controllen))
	}
	if p.adapter.Name != "" {
		p.hasReceived.Store(true)
	}
	p.inbound.Reset(from, p.addr)
	// The ICRC covers the IPv4 ID, which a socket cannot see. id is a guess at it, and
	// Solve finds the real one if the guess is wrong.
	for id := uint16(0); ; id++ {
		n := min(size, len(data))
		a.Packet = data[:n]
		a.Err = nil
		data = data[n:]
		if n < ib.BTHLen+ib.ICRCLen || h.Flags&unix.MSG_TRUNC != 0 {
			a.Err = ib.ErrTruncated
		} else if solved, ok := p.inbound.Solve(a.Packet, id); ok {
			id = solved
		} else {
			a.Err = softib.ErrChecksum
		}
		p.arrivals = append(p.arrivals, a)
		if len(data) == 0 {
			return
		}
	}
}
