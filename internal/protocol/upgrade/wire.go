package upgrade

import (
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// kind is the kind of stream.Extension that this package uses.
	kind = 3
	// version is the newest version of the protocol that this package speaks.
	version = 1

	// These are the flags of a request.
	wantsAdapters = 0x01
	mayUsePaths   = 0x02
	// flagMustMove is the flag of an offer.
	flagMustMove = 0x01

	offerHeaderLen = 8
	entryHeaderLen = 2
)

// networks is indexed by the kind of an offer's entry.
var networks = []string{1: "ib", 2: "roce", 3: "iwarp"}

// A Token names one offer.
type Token [len(stream.Extension{}.Token)]byte

// A tail is the end of a token. It is all that fits beside the terms of a multipath
// connection, in whose own token these bytes are random.
type tail [7]byte

func (t Token) tail() tail { return tail(t[len(t)-len(tail{}):]) }

// A Request says what a dialer could move to.
type Request struct {
	// Adapters asks for the addresses of the listener's adapters.
	Adapters bool
	// Multipath means that the claim may be for a connection over several paths.
	Multipath bool
}

// Extension returns the extension that makes the request.
func (r Request) Extension() stream.Extension {
	e := stream.Extension{Kind: kind}
	e.Token[0] = version
	if r.Adapters {
		e.Token[1] |= wantsAdapters
	}
	if r.Multipath {
		e.Token[1] |= mayUsePaths
	}
	return e
}

// ParseRequest returns the request that a dialer's extension makes, if it makes one.
func ParseRequest(e stream.Extension) (r Request, ok bool) {
	if e.Kind != kind || e.Claim || e.Token[0] == 0 {
		return Request{}, false
	}
	return Request{Adapters: e.Token[1]&wantsAdapters != 0, Multipath: e.Token[1]&mayUsePaths != 0}, true
}

// An Address is one at which an adapter of the given network listens.
type Address struct {
	Network string
	Addr    netip.Addr
}

// An Offer is a listener's answer to a Request.
type Offer struct {
	Token Token
	// Hold is how long the listener keeps the first connection and the token.
	Hold time.Duration
	// MustMove means that the listener's settings rule out the first connection.
	MustMove bool
	// Port is the listener's own, which NAT may have hidden from the dialer.
	Port      uint16
	Addresses []Address
}

// Extension returns the extension that makes the offer. It leaves out the addresses
// that do not fit in maxPrivateData bytes of handshake, from the last.
func (o *Offer) Extension(maxPrivateData int) stream.Extension {
	b := []byte{version, 0}
	if o.MustMove {
		b[1] |= flagMustMove
	}
	b = binary.BigEndian.AppendUint16(b, o.Port)
	b = binary.BigEndian.AppendUint32(b, uint32(min(o.Hold.Milliseconds(), math.MaxUint32)))
	room := stream.ExtensionRoom(maxPrivateData)
	for _, a := range o.Addresses {
		ip := a.Addr.AsSlice()
		if len(b)+entryHeaderLen+len(ip) > room {
			break
		}
		b = append(b, byte(slices.Index(networks, a.Network)), byte(len(ip)))
		b = append(b, ip...)
	}
	return stream.Extension{Kind: kind, Token: o.Token, Data: string(b)}
}

// HasOffer reports whether a listener's extension answers a request.
func HasOffer(e stream.Extension) bool { return e.Kind == kind && !e.Claim }

// ParseOffer reads an extension for which HasOffer is true. It skips entries of kinds
// that it does not know.
func ParseOffer(e stream.Extension) (Offer, error) {
	b := []byte(e.Data)
	if len(b) < offerHeaderLen {
		return Offer{}, malformed("it has only %d bytes", len(b))
	}
	if b[0] == 0 || b[0] > version {
		return Offer{}, malformed("it has version %d, which was not asked for", b[0])
	}
	o := Offer{
		Token:    e.Token,
		MustMove: b[1]&flagMustMove != 0,
		Port:     binary.BigEndian.Uint16(b[2:]),
		Hold:     time.Duration(binary.BigEndian.Uint32(b[4:])) * time.Millisecond,
	}
	if o.Port == 0 {
		return Offer{}, malformed("its port is 0")
	}
	b = b[offerHeaderLen:]
	for len(b) > 0 {
		if len(b) < entryHeaderLen || len(b) < entryHeaderLen+int(b[1]) {
			return Offer{}, malformed("its last entry is cut short")
		}
		entryKind, end := int(b[0]), entryHeaderLen+int(b[1])
		value := b[entryHeaderLen:end]
		b = b[end:]
		if entryKind == 0 || entryKind >= len(networks) {
			continue
		}
		addr, ok := netip.AddrFromSlice(value)
		if !ok {
			return Offer{}, malformed("it has an address of %d bytes", len(value))
		}
		o.Addresses = append(o.Addresses, Address{Network: networks[entryKind], Addr: addr.Unmap()})
	}
	return o, nil
}

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: the listener's offer is malformed: %s", verbs.ErrProtocol, fmt.Sprintf(format, args...))
}

// Claim returns the extension with which a stream over one path claims t's offer.
func (t Token) Claim() stream.Extension { return stream.Extension{Kind: kind, Token: t, Claim: true} }

// ClaimWith returns the extension that opens a multipath connection, changed so that it
// also claims t's offer.
func (t Token) ClaimWith(open stream.Extension) stream.Extension {
	end := t.tail()
	copy(open.Token[len(open.Token)-len(end):], end[:])
	open.Claim = true
	return open
}

// Reachable reports whether addr may be offered on a first connection to reached. Both
// ends check this, since neither trusts the other.
func Reachable(reached, addr netip.Addr) bool {
	return addr.IsGlobalUnicast() || (addr.IsLoopback() && reached.IsLoopback())
}
