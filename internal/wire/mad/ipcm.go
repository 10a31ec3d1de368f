package mad

import (
	"encoding/binary"
	"fmt"
	"net/netip"
)

// A ServiceID names a service on an InfiniBand port. For a service that has an IP
// address, it consists of a port space and a port number.
type ServiceID uint64

// A PortSpace is a set of 65,536 port numbers.
type PortSpace uint16

// The port spaces of reliable connections and of datagrams.
const (
	SpaceTCP PortSpace = 0x0106
	SpaceUDP PortSpace = 0x0111
)

// Service returns the service ID of a port number.
func (s PortSpace) Service(port uint16) ServiceID { return ServiceID(s)<<16 | ServiceID(port) }

// Port returns id's port number, and whether id belongs to space.
func (id ServiceID) Port(space PortSpace) (uint16, bool) {
	return uint16(id), id>>16 == ServiceID(space)
}

// IPHeaderSize is the length of an encoded IPHeader.
const IPHeaderSize = 36

// An IPHeader begins the private data of a REQ or SIDRReq for a service that
// has an IP address. The destination's port is in the service ID.
type IPHeader struct {
	Source      netip.AddrPort
	Destination netip.Addr
}

// ParseIPHeader decodes the header at the start of private data.
func ParseIPHeader(b []byte) (IPHeader, error) {
	if len(b) < IPHeaderSize {
		return IPHeader{}, fmt.Errorf("%w: IP header of %d bytes", ErrMalformed, len(b))
	}
	if b[0] != 0 {
		return IPHeader{}, fmt.Errorf("%w: IP header of version %#x", ErrMalformed, b[0])
	}
	var src, dst netip.Addr
	switch version := b[1] >> 4; version {
	case 4:
		src, dst = netip.AddrFrom4([4]byte(b[16:])), netip.AddrFrom4([4]byte(b[32:]))
	case 6:
		src, dst = netip.AddrFrom16([16]byte(b[4:])), netip.AddrFrom16([16]byte(b[20:]))
	default:
		return IPHeader{}, fmt.Errorf("%w: IP version %d", ErrMalformed, version)
	}
	return IPHeader{netip.AddrPortFrom(src, binary.BigEndian.Uint16(b[2:])), dst}, nil
}

// Put encodes h, whose addresses are of one family, into the first IPHeaderSize
// bytes of b.
func (h IPHeader) Put(b []byte) {
	clear(b[:IPHeaderSize])
	src, dst := h.Source.Addr().As16(), h.Destination.As16()
	b[1] = 6 << 4
	if h.Destination.Is4() {
		// Unlike in a GID, only zeros precede an IPv4 address.
		b[1] = 4 << 4
		clear(src[:12])
		clear(dst[:12])
	}
	binary.BigEndian.PutUint16(b[2:], h.Source.Port())
	copy(b[4:], src[:])
	copy(b[20:], dst[:])
}
