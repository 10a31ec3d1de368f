// Package iwpm encodes the messages of the iWARP port mapper, as rdma-core's iwpmd
// sends them. docs/wire.md has their layout.
//
// An iWARP adapter has a TCP stack of its own, on the host's address. To keep the two
// stacks from using one port, iwpmd gives each listener a port that it reserves in the
// host's stack. A dialer sends a Request for the port that the application named, gets
// an Accept with the mapped port or a Reject, and answers an Accept with an Ack.
package iwpm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
)

const (
	// Port is the mapper's UDP port.
	Port = 3935
	// Len is the size of a message.
	Len = 48
	// RequestLen is the size of a Request that has a MappedDialer.
	RequestLen = 64
)

// ErrMalformed is wrapped by the errors of Parse.
var ErrMalformed = errors.New("malformed port mapper message")

// A Type says what a message means.
type Type uint8

// The types of message.
const (
	Request Type = iota
	Accept
	Ack
	Reject
)

// A Message is one datagram. Its addresses are all of one family, and have no zones.
type Message struct {
	Type Type
	// Handle is the dialer's number for the exchange. iwpmd takes zero to mean none.
	Handle uint64
	// Listener is the address that was dialed. In an Accept and its Ack, it is the
	// mapped address.
	Listener netip.AddrPort
	// Dialer is the dialer's address as its application knows it.
	Dialer netip.AddrPort
	// MappedDialer is the address from which it will connect. Only a Request has it, and
	// not one from an old iwpmd.
	MappedDialer netip.AddrPort
}

// Append appends m's encoding to b.
func (m Message) Append(b []byte) []byte {
	ipVersion := byte(6)
	if m.Listener.Addr().Is4() {
		ipVersion = 4
	}
	b = append(b, byte(m.Type)<<4|ipVersion, 0)
	b = binary.BigEndian.AppendUint16(b, m.MappedDialer.Port())
	b = binary.BigEndian.AppendUint16(b, m.Listener.Port())
	b = binary.BigEndian.AppendUint16(b, m.Dialer.Port())
	b = binary.BigEndian.AppendUint64(b, m.Handle)
	b = appendAddr(b, m.Dialer.Addr())
	b = appendAddr(b, m.Listener.Addr())
	if m.MappedDialer.IsValid() {
		b = appendAddr(b, m.MappedDialer.Addr())
	}
	return b
}

// appendAddr appends a field of 16 bytes. An IPv4 address is at its start.
func appendAddr(b []byte, addr netip.Addr) []byte {
	var field [16]byte
	copy(field[:], addr.AsSlice())
	return append(b, field[:]...)
}

// Parse decodes a datagram.
func Parse(b []byte) (Message, error) {
	if len(b) != Len && len(b) != RequestLen {
		return Message{}, fmt.Errorf("%w: it has %d bytes", ErrMalformed, len(b))
	}
	version, ipVersion := b[0]>>6, b[0]&0xf
	if version != 0 || (ipVersion != 4 && ipVersion != 6) {
		return Message{}, fmt.Errorf("%w: it has version %d, for IP version %d", ErrMalformed, version, ipVersion)
	}
	addrPort := func(addrAt, portAt int) netip.AddrPort {
		addr := netip.AddrFrom16([16]byte(b[addrAt:]))
		if ipVersion == 4 {
			addr = netip.AddrFrom4([4]byte(b[addrAt:]))
		}
		return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(b[portAt:]))
	}
	m := Message{
		Type:     Type(b[0] >> 4),
		Handle:   binary.BigEndian.Uint64(b[8:]),
		Dialer:   addrPort(16, 6),
		Listener: addrPort(32, 4),
	}
	if m.Type == Request && len(b) == RequestLen {
		m.MappedDialer = addrPort(48, 2)
	}
	return m, nil
}

// Answer returns the message of type t that answers m, and repeats what m says.
func (m Message) Answer(t Type) Message {
	return Message{Type: t, Handle: m.Handle, Listener: m.Listener, Dialer: m.Dialer}
}
