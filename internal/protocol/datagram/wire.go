package datagram

import (
	"encoding/binary"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The formats in this file are frozen. docs/datagrams.md has their layout.
const (
	wireVersion = 1

	advertTag = "RDMG"
	advertLen = 24

	// tokenKind is the kind of stream.Extension that holds a token.
	tokenKind = 0x44

	// MaxMessage is the longest message in connected mode.
	MaxMessage = 64 << 10
	// A frame's header has one byte for its type and three for its length.
	headerLen  = 4
	lengthBits = 24
	// frameMessage is the only type of frame. A reader skips other types.
	frameMessage = 0
)

const (
	minMTU = 256
	maxMTU = 4096
	// Queue pairs 0 and 1 are reserved for the management of the fabric.
	minQPN = 2
	maxQPN = 1<<24 - 1
)

// An advert is what a socket says about itself in the private data of SIDR requests
// and replies. Other programs send none, so only their qpn and lid are known.
type advert struct {
	port uint16
	// instance is a random number for each socket, and is never zero. It reveals a
	// restart even if the new socket has the same queue pair number.
	instance uint32
	qpn      uint32
	lid      uint16
	mtu      uint16
	// linkPort is the port that accepts links, or zero if there is none.
	linkPort uint16
}

func (a advert) marshal() []byte {
	b := append(make([]byte, 0, advertLen), advertTag...)
	b = append(b, wireVersion, 0)
	b = binary.BigEndian.AppendUint16(b, a.port)
	b = binary.BigEndian.AppendUint32(b, a.instance)
	b = binary.BigEndian.AppendUint32(b, a.qpn)
	b = binary.BigEndian.AppendUint16(b, a.lid)
	b = binary.BigEndian.AppendUint16(b, a.mtu)
	b = binary.BigEndian.AppendUint16(b, a.linkPort)
	return b[:advertLen] // the rest is reserved, and zero
}

// parseAdvert reports whether b begins with a valid advert. It accepts later
// versions too, because they may only add fields.
func parseAdvert(b []byte) (advert, bool) {
	if len(b) < advertLen || string(b[:len(advertTag)]) != advertTag || b[4] < wireVersion {
		return advert{}, false
	}
	a := advert{
		port:     binary.BigEndian.Uint16(b[6:]),
		instance: binary.BigEndian.Uint32(b[8:]),
		qpn:      binary.BigEndian.Uint32(b[12:]),
		lid:      binary.BigEndian.Uint16(b[16:]),
		mtu:      binary.BigEndian.Uint16(b[18:]),
		linkPort: binary.BigEndian.Uint16(b[20:]),
	}
	if a.port == 0 || a.instance == 0 || a.qpn < minQPN || a.qpn > maxQPN || a.mtu < minMTU {
		return advert{}, false
	}
	return a, true
}

// A token is what each end of a link sends in the stream's handshake.
type token struct {
	// port and from are the sender's port and instance, and to is the instance that
	// it expects at the other end.
	port     uint16
	from, to uint32
}

func (k token) extension() stream.Extension {
	e := stream.Extension{Kind: tokenKind}
	e.Token[0] = wireVersion
	binary.BigEndian.PutUint16(e.Token[2:], k.port)
	binary.BigEndian.PutUint32(e.Token[4:], k.from)
	binary.BigEndian.PutUint32(e.Token[8:], k.to)
	return e
}

// parseToken reports whether e holds a valid token, of this version or a later one.
func parseToken(e stream.Extension) (token, bool) {
	k := token{
		port: binary.BigEndian.Uint16(e.Token[2:]),
		from: binary.BigEndian.Uint32(e.Token[4:]),
		to:   binary.BigEndian.Uint32(e.Token[8:]),
	}
	return k, e.Kind == tokenKind && e.Token[0] >= wireVersion && k.port != 0 && k.from != 0
}

func appendFrame(b, payload []byte) []byte {
	b = binary.BigEndian.AppendUint32(b, frameMessage<<lengthBits|uint32(len(payload)))
	return append(b, payload...)
}

func parseHeader(b *[headerLen]byte) (kind uint8, size int, err error) {
	size = int(binary.BigEndian.Uint32(b[:]) & (1<<lengthBits - 1))
	if size > MaxMessage {
		err = fmt.Errorf("%w: a frame of %d bytes is over the limit of %d", verbs.ErrProtocol, size, MaxMessage)
	}
	return b[0], size, err
}
