package datagram

import (
	"fmt"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An Addr names a peer. It is immutable.
//
// A datagram carries no source port, so the port of a sender is known only from
// SIDR. Any other sender has a portless address, and no entry in the table.
type Addr struct {
	network string
	remote  netip.AddrPort
	// via, if not nil, is the socket through which the peer knows this end.
	via *Socket
	// replyTo is where replies to a portless sender go. It is zero for other peers.
	replyTo verbs.Destination
}

// At returns the address of the peer at an IP address and port.
func At(remote netip.AddrPort) Addr {
	return Addr{remote: netip.AddrPortFrom(remote.Addr().Unmap(), remote.Port())}
}

// Network returns the name of the network.
func (a *Addr) Network() string { return a.network }

// AddrPort returns as much of the IP address and port as is known.
func (a *Addr) AddrPort() netip.AddrPort { return a.remote }

// portless reports whether a is known only by its queue pair.
func (a *Addr) portless() bool { return a.replyTo.QPN != 0 }

// String returns a name that differs for different senders, even portless ones.
func (a *Addr) String() string {
	switch {
	case !a.portless():
		return a.remote.String()
	case a.remote.IsValid():
		return fmt.Sprintf("%v/qp%d", a.remote.Addr(), a.replyTo.QPN)
	}
	return fmt.Sprintf("lid%d/qp%d", a.replyTo.LID, a.replyTo.QPN)
}

// A senderKey is the origin of a datagram, as far as the datagram itself shows it.
type senderKey struct {
	via  *Socket
	addr netip.Addr // on Ethernet
	lid  uint16     // the local identifier of the sender's port, on InfiniBand
	qpn  uint32
}

// senderKey returns the key for the datagrams that s receives from a queue pair.
func (s *Socket) senderKey(addr netip.Addr, lid uint16, qpn uint32) senderKey {
	if lid != 0 {
		return senderKey{via: s, lid: lid, qpn: qpn}
	}
	return senderKey{via: s, addr: addr.WithZone(""), qpn: qpn}
}

// peerAddrPort returns the key in Table.peers for a peer that s has heard from.
func (s *Socket) peerAddrPort(ip netip.Addr, port uint16) netip.AddrPort {
	if ip.Is6() && ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(s.addr.Addr().Zone())
	}
	return netip.AddrPortFrom(ip.Unmap(), port)
}
