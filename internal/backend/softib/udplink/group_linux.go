package udplink

import (
	"encoding/binary"
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// This file receives through several sockets, when the buffer of one is too small.
//
// A stock buffer lasts a fast sender for under a millisecond, and a busy host keeps the
// reader waiting for longer. So more sockets join the main one by SO_REUSEPORT, and the
// kernel spreads packets over them by PSN. Receive puts them back in the order of the
// kernel's timestamps. That costs two more system calls, so a port begins with one socket.

const (
	maxGroupSockets = 8
	// groupSlotBytes is how much is read from one socket of a group at a time.
	groupSlotBytes = 256 << 10
	// psnOffset is where a packet has the word that ends with its PSN.
	psnOffset = 8
	// Runs of 1<<psnShift packets go to one socket. A coalesced batch goes whole.
	psnShift = 5
)

// A group is the sockets that share a port's address. The first is the main socket.
type group struct {
	port    *port
	members []member
	events  [maxGroupSockets]unix.EpollEvent

	// These closures are made once, so that Receive does not allocate.
	tryRead func(fd uintptr) bool
	read    func(fd uintptr)
}

// A member is one socket of a group, with the datagrams that have been read from it.
type member struct {
	fd int
	slotSet
	next int  // the first filled slot that has not been passed on
	more bool // the socket was not empty when the group last looked
}

func (m *member) hasDatagram() bool { return m.next < m.filled }

// arrivedAt returns the kernel's timestamp of the datagram in slot i, in nanoseconds.
func (m *member) arrivedAt(i int) int64 {
	data := m.slots[i].control.find(int(m.headers[i].Controllen), unix.SOL_SOCKET, unix.SO_TIMESTAMPNS)
	if data == nil {
		return 0
	}
	return (*unix.Timespec)(unsafe.Pointer(&data[0])).Nano()
}

// Enlarge implements softib.OverflowPort. The next Receive does the work.
func (p *port) Enlarge() { p.enlargeAsked.Store(true) }

// startGroup adds sockets to the main one, until they hold about DefaultBuffer. If that
// fails, as when no descriptor is free, the port goes on with the main socket.
func (p *port) startGroup() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.groupSize < 2 || p.closed.Load() {
		return
	}
	g, err := p.newGroupLocked()
	if err != nil {
		_ = setOption(p.main.fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 0) // With no group it has no effect.
		return
	}
	p.group.Store(g)
}

func (p *port) newGroupLocked() (*group, error) {
	g := &group{port: p, members: []member{{fd: p.main.fd}}}
	g.tryRead = func(fd uintptr) bool { return g.fill(fd) }
	g.read = func(fd uintptr) { g.fill(fd) }
	p.watch.unmute(p.main.fd) // A group learns from the watch which members to read.
	if err := g.open(); err != nil {
		g.close()
		return nil, err
	}
	return g, nil
}

// open binds the other sockets, and has the kernel spread packets over all of them. The
// main socket was bound without SO_REUSEPORT, as another process's will be, so the address
// still belongs to one process.
func (g *group) open() error {
	p := g.port
	if err := setOption(p.main.fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1); err != nil {
		return err
	}
	for len(g.members) < p.groupSize {
		s, err := p.bindWith(ib.UDPPort, func(fd int) error {
			_, err := p.prepareToReceive(fd, p.useGRO)
			return errors.Join(err, setOption(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1))
		})
		if err != nil {
			return err
		}
		g.members = append(g.members, member{fd: s.fd})
	}
	for i := range g.members {
		m := &g.members[i]
		m.resize(groupSlotBytes/p.slotSize, p.slotSize)
		err := setOption(m.fd, unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, 1)
		if err == nil && i > 0 {
			err = p.watch.set(unix.EPOLL_CTL_ADD, m.fd, i, unix.EPOLLIN)
		}
		if err != nil {
			return err
		}
	}
	program := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: psnOffset},
		{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: ib.Mask24},
		{Code: unix.BPF_ALU | unix.BPF_RSH | unix.BPF_K, K: psnShift},
		{Code: unix.BPF_ALU | unix.BPF_MOD | unix.BPF_K, K: uint32(len(g.members))},
		{Code: unix.BPF_RET | unix.BPF_A},
	}
	return unix.SetsockoptSockFprog(p.main.fd, unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_CBPF,
		&unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]})
}

// close closes all but the main socket. Nothing may be receiving from them.
func (g *group) close() {
	for i := 1; i < len(g.members); i++ { // A copy of a member would read what Receive changes.
		_ = unix.Close(g.members[i].fd)
	}
}

// receive is Receive for a port that has a group.
func (g *group) receive(wait bool) ([]softib.Arrival, error) {
	if err := g.port.watch.read(wait, g.tryRead, g.read); err != nil {
		return nil, err
	}
	for {
		m := g.oldest()
		if m == nil {
			break
		}
		g.port.split(&m.slots[m.next], &m.headers[m.next])
		m.reset(m.next)
		m.next++
		if !m.hasDatagram() && m.more {
			break // What is still in that socket may be older than the others' datagrams.
		}
	}
	return g.port.arrivals, nil
}

// fill reads from each member that has no datagram left, and reports whether Receive has
// anything to return. It looks again after each read, since an older packet may have
// reached another member just before the one that was read.
func (g *group) fill(epfd uintptr) bool {
	p := g.port
	for again := true; again; {
		again = false
		for i := range g.members {
			g.members[i].more = false
		}
		// With no timeout this does not block, and so it is not interrupted either.
		n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, epfd,
			uintptr(unsafe.Pointer(&g.events)), maxGroupSockets, 0, 0, 0)
		if errno != 0 {
			break
		}
		for _, event := range g.events[:n] {
			m := &g.members[event.Fd]
			if event.Events&unix.EPOLLERR != 0 {
				p.readErrors(m.fd)
			}
			m.more = event.Events&unix.EPOLLIN != 0
			if m.more && !m.hasDatagram() {
				m.next = 0
				m.filled, _ = mmsg(unix.SYS_RECVMMSG, m.fd, m.headers) // An error is read next time.
				again = again || m.filled > 0
			}
		}
	}
	return len(p.arrivals) > 0 || g.oldest() != nil || g.anyHasMore()
}

func (g *group) anyHasMore() bool {
	for i := range g.members {
		if g.members[i].more {
			return true
		}
	}
	return false
}

// oldest returns the member whose next datagram arrived first, or nil if none has one.
func (g *group) oldest() *member {
	var oldest *member
	var oldestAt int64
	var oldestPSN uint32
	for i := range g.members {
		m := &g.members[i]
		if !m.hasDatagram() {
			continue
		}
		at := m.arrivedAt(m.next)
		// A coarse clock gives neighbours one time. The shift makes PSNs wrap as words do.
		psn := binary.BigEndian.Uint32(m.slots[m.next].buf[psnOffset:]) << 8
		if oldest == nil || at < oldestAt || (at == oldestAt && int32(psn-oldestPSN) < 0) {
			oldest, oldestAt, oldestPSN = m, at, psn
		}
	}
	return oldest
}

// overflows adds up the members' counts of dropped packets.
func (g *group) overflows() (n uint32) {
	_ = g.port.watch.raw.Control(func(uintptr) { // It fails only once the port is closed.
		for i := range g.members {
			n += socketDrops(g.members[i].fd)
		}
	})
	return n
}
