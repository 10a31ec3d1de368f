package udplink

import (
	"encoding/binary"
	"errors"
	"net"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	// A receiver starts with two slots, and doubles them whenever it fills them
	// all, up to this many bytes.
	maxSlotBytes = 512 << 10
	// quoteLen is enough of a refused packet to tell which it was.
	quoteLen = 128
)

type receiver struct {
	slotSize int
	slots    []slot
	headers  []mmsghdr
	filled   int
	arrivals []softib.Arrival
	inbound  ib.Envelope

	// These are made once, so that no call allocates.
	tryRead func(fd uintptr) bool
	read    func(fd uintptr)
}

type slot struct {
	buf     []byte
	iov     unix.Iovec
	name    sockaddr
	control control
}

func (p *port) initReceiver(coalesces bool) {
	// A packet that is too long shows as truncated.
	if p.slotSize = ib.MaxMTU + ib.MaxOverhead; coalesces {
		p.slotSize = 1 << 16
	}
	p.setSlots(2)
	p.tryRead = func(fd uintptr) bool { return p.fill(int(fd)) }
	p.read = func(fd uintptr) { p.fill(int(fd)) }
}

func (r *receiver) setSlots(n int) {
	r.slots, r.headers = make([]slot, n), make([]mmsghdr, n)
	memory := make([]byte, n*r.slotSize)
	for i := range r.slots {
		s := &r.slots[i]
		s.buf = memory[i*r.slotSize:][:r.slotSize]
		s.iov.Base = &s.buf[0]
		s.iov.SetLen(len(s.buf))
		r.reset(i)
	}
}

func (r *receiver) reset(i int) {
	s, h := &r.slots[i], &r.headers[i]
	h.Msghdr = unix.Msghdr{Name: &s.name[0], Namelen: uint32(len(s.name)), Iov: &s.iov, Iovlen: 1, Control: &s.control.buf[0]}
	h.SetControllen(len(s.control.buf))
}

func (p *port) Receive(wait bool) ([]softib.Arrival, error) {
	if n := len(p.slots); p.filled == n && 2*n*p.slotSize <= maxSlotBytes {
		p.setSlots(2 * n)
	}
	p.filled, p.arrivals = 0, p.arrivals[:0]
	var err error
	if wait {
		err = p.raw.Read(p.tryRead)
	} else {
		err = p.raw.Control(p.read)
	}
	if err != nil {
		if errors.Is(err, os.ErrDeadlineExceeded) {
			_ = p.file.SetReadDeadline(time.Time{})
		} else if !p.closed.Load() {
			// Go's poller gives up on a socket whose last event was only an
			// error, until it has another.
			time.Sleep(time.Millisecond)
		}
		if p.raw.Control(p.read) != nil {
			return nil, net.ErrClosed
		}
	}
	for i := range p.filled {
		p.split(&p.slots[i], &p.headers[i])
		p.reset(i)
	}
	return p.arrivals, nil
}

func (p *port) Interrupt() { _ = p.file.SetReadDeadline(time.Unix(1, 0)) }

// fill reads what has arrived, and reports whether that was anything.
func (p *port) fill(fd int) bool {
	var errno unix.Errno
	p.filled, errno = mmsg(unix.SYS_RECVMMSG, fd, p.headers)
	failed := errno != 0 && errno != unix.EAGAIN
	if failed || p.refused.Load() {
		p.readErrors(fd)
	}
	return errno != unix.EAGAIN || len(p.arrivals) > 0
}

// split checks the packets of one datagram, which the kernel may have joined.
func (p *port) split(s *slot, h *mmsghdr) {
	from := s.name.get()
	a := softib.Arrival{From: softib.Route{Addr: p.inZone(from.Addr())}}
	data, size := s.buf[:h.n], int(h.n)
	if c := (*unix.Cmsghdr)(unsafe.Pointer(&s.control)); h.Controllen > 0 && c.Level == unix.IPPROTO_UDP && c.Type == unix.UDP_GRO {
		size = max(int(binary.NativeEndian.Uint32(s.control.buf[unix.CmsgLen(0):])), 1)
	}
	p.inbound.Reset(from, p.addr)
	for id := uint16(0); ; id++ {
		n := min(size, len(data))
		a.Packet, a.Err, data = data[:n], nil, data[n:]
		if n < ib.BTHLen+ib.ICRCLen || h.Flags&unix.MSG_TRUNC != 0 {
			a.Err = ib.ErrTruncated
		} else if solved, ok := p.inbound.Solve(a.Packet, id); ok {
			id = solved
		} else {
			a.Err = softib.ErrChecksum
		}
		if p.arrivals = append(p.arrivals, a); len(data) == 0 {
			return
		}
	}
}

// readErrors takes what ICMP has said off the socket's error queue.
func (p *port) readErrors(fd int) {
	p.refused.Store(false)
	for range maxMessages {
		var c control
		quote := make([]byte, quoteLen)
		n, controlLen, _, to, err := unix.Recvmsg(fd, quote, c.buf[:], unix.MSG_ERRQUEUE)
		if err != nil {
			return
		}
		// A struct sock_extended_err begins with the error's number.
		if at := unix.CmsgLen(0); controlLen >= at+4 && unix.Errno(binary.NativeEndian.Uint32(c.buf[at:])) == unix.ECONNREFUSED {
			p.arrivals = append(p.arrivals, softib.Arrival{
				From: softib.Route{Addr: p.inZone(addrPort(to).Addr())}, Packet: quote[:n], Err: softib.ErrPortClosed,
			})
		}
	}
	p.refused.Store(true)
}
