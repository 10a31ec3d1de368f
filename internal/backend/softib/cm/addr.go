package cm

import (
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

const (
	defaultPKey        = 0xffff
	firstEphemeralPort = 32768
	ephemeralPorts     = 65536 - firstEphemeralPort
)

// A Route is how packets travel between this port and another. Local always means
// this port, whichever way the packet goes.
type Route struct {
	// Local and Remote are the GIDs. On RoCE they are the IP addresses, with IPv4
	// unmapped. A datagram that arrives on InfiniBand need not have them.
	Local, Remote netip.Addr
	// LocalLID and RemoteLID are zero on RoCE, where only a REQ has a ServiceLevel.
	LocalLID, RemoteLID uint16
	ServiceLevel        uint8
	TrafficClass        uint8
	HopLimit            uint8
	FlowLabel           uint32
	// PKey is the partition key. Zero stands for the default partition.
	PKey uint16
	// SourcePort is the UDP port from which a datagram arrived, or zero.
	SourcePort uint16
	// Interface is the index of the interface to leave by, or zero for the host's choice.
	Interface int32
}

func (r Route) pkey() uint16 {
	if r.PKey == 0 {
		return defaultPKey
	}
	return r.PKey
}

// sameSource reports whether a datagram that arrived by the route from can have come
// from the far end of route. On InfiniBand any can, because LIDs prove nothing: a port
// has several, and they change.
func (m *Manager) sameSource(from, route Route) bool {
	return m.cfg.InfiniBand || withoutZone(from.Remote) == withoutZone(route.Remote)
}

// bind returns addr if it is not taken. If addr has no port, bind picks a free one at
// random.
func (m *Manager) bind(addr netip.AddrPort, taken func(netip.AddrPort) bool) (netip.AddrPort, error) {
	if addr.Port() != 0 {
		if taken(addr) {
			return addr, fmt.Errorf("%v: %w", addr, syscall.EADDRINUSE)
		}
		return addr, nil
	}
	// A random odd stride visits every port, and does not build up long runs of taken
	// ones as a stride of 1 would.
	random := m.cfg.Rand()
	next := uint16(random)
	stride := uint16(random>>16) | 1
	for range ephemeralPorts {
		candidate := netip.AddrPortFrom(addr.Addr(), firstEphemeralPort+next%ephemeralPorts)
		if !taken(candidate) {
			return candidate, nil
		}
		next += stride
	}
	return addr, fmt.Errorf("all %d free ports of %v are taken: %w", ephemeralPorts, addr.Addr(), syscall.EADDRNOTAVAIL)
}

// withoutZone returns addr as it appears on the wire.
func withoutZone(addr netip.Addr) netip.Addr { return addr.WithZone("") }

// bindKey returns the key of addr among listeners and services, which has no zone.
func bindKey(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(withoutZone(addr.Addr()), addr.Port())
}

// checkRequest checks the addresses and private data for a REQ or a SIDR request.
func checkRequest(local, remote netip.AddrPort, data []byte, limit int) error {
	if !remote.IsValid() || local.Addr().BitLen() != remote.Addr().BitLen() {
		return fmt.Errorf("%v and %v are not addresses of one family", local, remote)
	}
	return verbs.CheckSize("private data", len(data), limit)
}

// putRequestData fills the private data field b of a request with the header that
// carries the IP addresses, followed by the application's data.
func putRequestData(b []byte, local, remote netip.AddrPort, data []byte) {
	mad.IPHeader{Source: local, Destination: remote.Addr()}.Put(b)
	copy(b[mad.IPHeaderSize:], data)
}

// parseRequestAddrs decodes the addresses of a REQ or a SIDR request. If they cannot
// be served, it returns the reason for rejecting the request.
func (m *Manager) parseRequestAddrs(
	from Route, space mad.PortSpace, id mad.ServiceID, data []byte,
) (addrs addrPair, rejectReason uint16) {
	port, ok := id.Port(space)
	if !ok {
		return addrPair{}, mad.RejectNoListener
	}
	header, err := mad.ParseIPHeader(data)
	if err != nil {
		m.stats.Malformed++
		return addrPair{}, mad.RejectApplication
	}
	source := header.Source.Addr()
	if !m.cfg.InfiniBand {
		// Without this check, the sender could claim any address that it liked.
		if source != withoutZone(from.Remote) || header.Destination != withoutZone(from.Local) {
			return addrPair{}, mad.RejectApplication
		}
		source = from.Remote // This has the zone.
	}
	return addrPair{
		local:  netip.AddrPortFrom(header.Destination, port),
		remote: netip.AddrPortFrom(source, header.Source.Port()),
	}, 0
}
