package udplink

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// maxSendSockets bounds the sockets for flow labels. Beyond it, a new one replaces an
// arbitrary old one.
const maxSendSockets = 256

// errorQueueSize is the receive buffer of a socket that only sends. It holds a few ICMP
// messages, for each of which a network card's driver may charge a page.
const errorQueueSize = 16 << 10

// A socket is a bound UDP socket.
type socket struct {
	fd   int
	port uint16
}

// bindMain opens the main socket.
func (p *port) bindMain() (socket, error) {
	s, err := p.bind(ib.UDPPort)
	// A child process between fork and exec may still hold a socket that this process
	// has just closed, so wait a little for it.
	for delay := time.Millisecond; errors.Is(err, unix.EADDRINUSE) && delay <= 8*time.Millisecond; delay *= 2 {
		time.Sleep(delay)
		s, err = p.bind(ib.UDPPort)
	}
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		return s, fmt.Errorf("%w: %w: UDP port %d of %v belongs to another process, "+
			"or to the kernel's rdma_rxe (%w); use another address or iWARP",
			verbs.ErrNoDevice, softib.ErrTaken, ib.UDPPort, p.addr, err)
	case errors.Is(err, unix.EADDRNOTAVAIL) && p.addr.Is4():
		return s, verbs.NoAddress("%v is not an address of this host (%w)", p.addr, err)
	case errors.Is(err, unix.EADDRNOTAVAIL):
		return s, verbs.NoAddress("%v is not an address of this host, or has not passed duplicate address detection (%w)",
			p.addr, err)
	case errors.Is(err, unix.EACCES), errors.Is(err, unix.EPERM):
		return s, fmt.Errorf("a security policy, or the sysctl net.ipv4.ip_unprivileged_port_start, "+
			"forbids UDP port %d of %v (%w)", ib.UDPPort, p.addr, err)
	}
	return s, err
}

// bind opens a socket on the port's address. The socket stays unconnected and never
// fragments, because only then are the IDs in its IPv4 headers predictable. It gets a
// small receive buffer, which configure enlarges for the main socket.
func (p *port) bind(udpPort uint16) (socket, error) {
	return p.bindWith(udpPort, func(fd int) error {
		return errors.Join(setOption(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, errorQueueSize), p.askForICMPErrors(fd))
	})
}

// bindWith is like bind, but leaves the options for receiving to prepare.
func (p *port) bindWith(udpPort uint16, prepare func(fd int) error) (socket, error) {
	family := p.byFamily(unix.AF_INET, unix.AF_INET6)
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return socket{}, verbs.ExplainShortage(os.NewSyscallError("socket", err))
	}
	err = errors.Join(
		setOption(fd, p.ipLevel(), p.byFamily(unix.IP_MTU_DISCOVER, unix.IPV6_MTU_DISCOVER), unix.IP_PMTUDISC_DO),
		setOption(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, p.bufferSize),
		prepare(fd),
	)
	if err == nil {
		err = os.NewSyscallError("bind", unix.Bind(fd, p.sockaddr(p.addr, udpPort)))
	}
	if udpPort == 0 && errors.Is(err, unix.EADDRINUSE) {
		err = verbs.NoFreePort(unix.EADDRINUSE)
	}
	var bound unix.Sockaddr
	if err == nil {
		bound, err = unix.Getsockname(fd)
	}
	if err != nil {
		_ = unix.Close(fd)
		return socket{}, err
	}
	return socket{fd, addrPort(bound).Port()}, nil
}

// socketForLocked returns the socket whose source port encodes a flow label, and opens it
// if need be. If that port is not available, it returns the default socket and false.
func (p *port) socketForLocked(flowLabel uint32) (socket, bool) {
	if flowLabel == 0 {
		return p.sendSockets[0], true
	}
	source := ib.SourcePort(flowLabel)
	if s, ok := p.sendSockets[source]; ok {
		return s, true
	}
	for key, victim := range p.sendSockets {
		if len(p.sendSockets) <= maxSendSockets {
			break
		}
		if key != 0 {
			_ = unix.Close(victim.fd)
			delete(p.sendSockets, key)
		}
	}
	s, err := p.bind(source)
	if err != nil {
		// The default socket may happen to have that very port.
		return p.sendSockets[0], p.sendSockets[0].port == source
	}
	p.sendSockets[source] = s
	return s, true
}

// byFamily returns one of two values, by the family of the port's address.
func (p *port) byFamily(v4, v6 int) int {
	if p.addr.Is4() {
		return v4
	}
	return v6
}

// ipLevel returns the level of the socket options for the IP header.
func (p *port) ipLevel() int { return p.byFamily(unix.IPPROTO_IP, unix.IPPROTO_IPV6) }

func (p *port) sockaddr(addr netip.Addr, port uint16) unix.Sockaddr {
	if addr.Is4() {
		return &unix.SockaddrInet4{Addr: addr.As4(), Port: int(port)}
	}
	return &unix.SockaddrInet6{Addr: addr.As16(), Port: int(port), ZoneId: p.scopeID}
}

func addrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr), uint16(sa.Port))
	}
	return netip.AddrPort{}
}

func setOption(fd, level, option, value int) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, value))
}
