package udplink

import (
	"encoding/binary"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// This file reads ICMP errors, which Linux queues on the socket that sent the packet. Each
// also makes the next call on that socket fail, whichever peer that call is for.

// refusedPrefixLen is how much of a refused packet is read, which is enough to identify it.
const refusedPrefixLen = 128

// askForICMPErrors gives a socket an error queue.
func (p *port) askForICMPErrors(fd int) error {
	return setOption(fd, p.ipLevel(), p.byFamily(unix.IP_RECVERR, unix.IPV6_RECVERR), 1)
}

// nextError takes the oldest entry of a socket's error queue, if it has one, and copies the
// start of the refused packet to prefix. f is zero unless the entry is an ICMP message.
func (p *port) nextError(fd int, prefix []byte) (remote netip.Addr, f failure, n int, ok bool) {
	var c control
	n, controlLen, _, to, err := unix.Recvmsg(fd, prefix, c.buf[:], unix.MSG_ERRQUEUE)
	if err != nil {
		return remote, f, 0, false
	}
	remote = p.withZone(addrPort(to).Addr())
	f = parseICMPError(c.find(controlLen, int32(p.ipLevel()), int32(p.byFamily(unix.IP_RECVERR, unix.IPV6_RECVERR))))
	// From any other address than the peer's, "port unreachable" is a firewall's.
	if f.errno == unix.ECONNREFUSED && f.reporter == remote.WithZone("") {
		p.closedPeers.Put(f.reporter, struct{}{})
	}
	return remote, f, n, true
}

// readErrors reads the errors of a socket that receives, and adds an arrival for each
// "port unreachable". It keeps the others for Diagnose. If it reaches its limit, it leaves
// the rest for the next call.
func (p *port) readErrors(fd int) {
	p.mayHaveErrors.Store(false)
	for range maxMessages {
		packet := make([]byte, refusedPrefixLen)
		remote, f, n, ok := p.nextError(fd, packet)
		if !ok {
			return
		}
		switch f.errno {
		case 0, unix.EMSGSIZE: // The kernel notes the smaller MTU, and the next long packet fails.
		case unix.ECONNREFUSED:
			p.arrivals = append(p.arrivals, softib.Arrival{
				From:   softib.Route{Addr: remote},
				Packet: packet[:n],
				Err:    softib.ErrPortClosed,
			})
		default:
			p.failures.Put(remote, f)
		}
	}
	p.mayHaveErrors.Store(true)
}

// readSendErrorsLocked reads the errors of a socket that only sends, and reports whether
// there was an ICMP message among them.
func (p *port) readSendErrorsLocked(s socket) (found bool) {
	for range maxMessages {
		_, f, _, ok := p.nextError(s.fd, nil)
		if !ok {
			break
		}
		found = found || f.errno != 0
	}
	return found
}

// PortClosed implements softib.DiagnosingPort.
func (p *port) PortClosed(to softib.Route, within time.Duration) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() {
		return false
	}
	s, open := p.sendSockets[ib.SourcePort(to.FlowLabel)]
	if !open || to.FlowLabel == 0 {
		s = p.sendSockets[0]
	}
	p.readSendErrorsLocked(s)
	_, closed := p.closedPeers.Get(to.Addr.WithZone(""), within)
	return closed
}

// parseICMPError decodes a struct sock_extended_err and the address behind it. It returns
// the zero value unless they describe an ICMP message.
func parseICMPError(report []byte) failure {
	const originOffset, addrOffset = 4, 16
	if len(report) < addrOffset+unix.SizeofSockaddrInet4 {
		return failure{}
	}
	if origin := report[originOffset]; origin != unix.SO_EE_ORIGIN_ICMP && origin != unix.SO_EE_ORIGIN_ICMP6 {
		return failure{}
	}
	var reporter sockaddr
	copy(reporter[:], report[addrOffset:])
	return failure{errno: unix.Errno(binary.NativeEndian.Uint32(report)), reporter: reporter.get().Addr()}
}
