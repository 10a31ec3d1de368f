package datagram

import (
	"fmt"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An Addr names a peer. It never changes.
type Addr struct {
	network string
	remote  netip.AddrPort
	// via, if not nil, is the socket that the peer knows us by.
	via *Socket
	// back is the way to a sender that has not said which port it has.
	back verbs.Destination
}

// At returns the address of whatever has an IP address and port.
func At(remote netip.AddrPort) Addr {
	return Addr{remote: netip.AddrPortFrom(remote.Addr().Unmap(), remote.Port())}
}

// Network returns the name of the network.
func (a *Addr) Network() string { return a.network }

// AddrPort returns as much of the IP address and port as is known.
func (a *Addr) AddrPort() netip.AddrPort { return a.remote }

// Nameless reports whether a is known only by its queue pair.
func (a *Addr) Nameless() bool { return a.back.QPN != 0 }

// String tells different senders apart, even nameless ones.
func (a *Addr) String() string {
	switch {
	case !a.Nameless():
		return a.remote.String()
	case a.remote.IsValid():
		return fmt.Sprintf("%v/qp%d", a.remote.Addr(), a.back.QPN)
	}
	return fmt.Sprintf("lid%d/qp%d", a.back.LID, a.back.QPN)
}

// A sender is what a datagram says of its origin.
type sender struct {
	via  *Socket
	addr netip.Addr // on Ethernet
	lid  uint16     // on InfiniBand
	qpn  uint32
}

func (s *Socket) sender(addr netip.Addr, lid uint16, qpn uint32) sender {
	if lid != 0 {
		return sender{via: s, lid: lid, qpn: qpn}
	}
	return sender{via: s, addr: addr.WithZone(""), qpn: qpn}
}
