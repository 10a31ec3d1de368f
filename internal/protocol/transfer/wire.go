package transfer

import (
	"bytes"
	"encoding/binary"
	"math"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// version is that of the control stream and of a rail's handshake.
const version = 1

// A kind says what a control message is.
type kind uint8

const (
	// The initiator sends these.
	kindHello   kind = iota + 1 // code is its newest version, and the body helloTag and the session's secret
	kindOpen                    // the body is a lease's secret, for the new grant
	kindAskKeys                 // for the grant on the rail id
	kindDone                    // the transfer id has moved size bytes of the grant, by the right in code
	kindRelease                 // it has ended all work on the grant, or fenced the rails that have any
	kindFence                   // asks the owner to close the rail id

	// The owner sends these.
	kindWelcome // code is the version, and id the node
	kindGrant   // code is the rights, and the body the ranges
	kindKeys    // the body has the grant's extents on the rail id, or if code is not zero, why there are none
	kindNoticed // the owner has a notice of the transfer id, unless code is not zero
	kindRevoke  // the grant has to be released, or has been refused
	kindFenced  // the owner's end of the rail id is closed

	// kindBye is either end's last message. code is its reason.
	kindBye
	// kindStopping is the initiator's first answer to kindRevoke, if it has work on the grant to wait for.
	kindStopping
)

// The reasons of kindBye.
const (
	byeClosed = iota
	byeFull
	byeNoTicket
)

const helloTag = "RDMT"

// A header begins each control message.
type header struct {
	kind            kind
	code            uint8
	grant, id, size uint64
}

const headerLen = 32

func appendMessage(b []byte, h header, body []byte) []byte {
	b = append(b, byte(h.kind), h.code, 0, 0)
	b = binary.BigEndian.AppendUint32(b, uint32(len(body)))
	b = binary.BigEndian.AppendUint64(b, h.grant)
	b = binary.BigEndian.AppendUint64(b, h.id)
	b = binary.BigEndian.AppendUint64(b, h.size)
	return append(b, body...)
}

func parseHeader(b *[headerLen]byte) (h header, bodyLen uint32) {
	h.kind, h.code = kind(b[0]), b[1]
	h.grant = binary.BigEndian.Uint64(b[8:])
	h.id = binary.BigEndian.Uint64(b[16:])
	h.size = binary.BigEndian.Uint64(b[24:])
	return h, binary.BigEndian.Uint32(b[4:])
}

// On the wire, 1 is the right to read and 2 the right to write.
func encodeRights(a verbs.Access) uint8 { return uint8(a&allRights) >> 1 }
func decodeRights(b uint8) verbs.Access { return verbs.Access(b<<1) & allRights }

const allRights = verbs.RemoteRead | verbs.RemoteWrite

const rangeLen = 16

func appendRange(b []byte, r verbs.Range) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, uint64(r.Offset)), uint64(r.Len))
}

func parseRange(b []byte) (r verbs.Range, ok bool) {
	offset, n := binary.BigEndian.Uint64(b), binary.BigEndian.Uint64(b[8:])
	if offset > math.MaxInt || n == 0 || n > math.MaxInt-offset {
		return verbs.Range{}, false
	}
	return verbs.Range{Offset: int(offset), Len: int(n)}, true
}

// A layout is a lease's ranges, laid end to end.
type layout struct {
	ranges []verbs.Range
	// ends has the position in the lease at which each range ends.
	ends []int
}

func (l layout) size() int { return l.ends[len(l.ends)-1] }

func parseLayout(b []byte) (l layout, err error) {
	count := len(b) / rangeLen
	if count == 0 || len(b)%rangeLen != 0 {
		return layout{}, violation("a list of ranges that has %d bytes", len(b))
	}
	l = layout{ranges: make([]verbs.Range, count), ends: make([]int, count)}
	end := 0
	for i := range count {
		r, ok := parseRange(b[i*rangeLen:])
		if !ok || r.Len > math.MaxInt-end {
			return layout{}, violation("a range that is empty or too large")
		}
		end += r.Len
		l.ranges[i], l.ends[i] = r, end
	}
	return l, nil
}

// A remote names a byte of the owner's, on one rail.
type remote struct {
	addr uint64
	key  uint32
}

const remoteLen = 12

func appendRemote(b []byte, r remote) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(b, r.addr), r.key)
}

func parseRemote(b []byte) remote {
	return remote{addr: binary.BigEndian.Uint64(b), key: binary.BigEndian.Uint32(b[8:])}
}

func remoteOf(r *verbs.Region) remote { return remote{addr: r.Addr, key: r.RemoteKey} }

// An extent is a range of a pool that one rail reaches by the same keys. read and write name its
// first byte, and are zero for a right that the lease lacks.
type extent struct {
	verbs.Range
	read, write remote
}

const extentLen = rangeLen + 2*remoteLen

func appendExtent(b []byte, e extent) []byte {
	return appendRemote(appendRemote(appendRange(b, e.Range), e.read), e.write)
}

func parseExtents(b []byte) (extents []extent, err error) {
	if len(b) == 0 || len(b)%extentLen != 0 {
		return nil, violation("a list of keys that has %d bytes", len(b))
	}
	for end := 0; len(b) > 0; b = b[extentLen:] {
		r, ok := parseRange(b)
		if !ok || r.Offset < end {
			return nil, violation("keys that are out of order")
		}
		end = r.End()
		extents = append(extents, extent{r, parseRemote(b[rangeLen:]), parseRemote(b[rangeLen+remoteLen:])})
	}
	return extents, nil
}

// railTag begins the private data of each message in a rail's handshake. Its last byte is the version.
const railTag = "RDMTrail\x01"

// A railRequest asks for a rail. Its id grows with each dial, and leaves its slot when divided by maxRails.
type railRequest struct {
	session secret
	id      uint64
}

func (r railRequest) marshal() []byte {
	return binary.BigEndian.AppendUint64(append([]byte(railTag), r.session[:]...), r.id)
}

func parseRailRequest(data []byte) (r railRequest, ok bool) {
	b, tagged := bytes.CutPrefix(data, []byte(railTag))
	if !tagged || len(b) < len(r.session)+8 {
		return railRequest{}, false
	}
	return railRequest{session: secret(b), id: binary.BigEndian.Uint64(b[len(r.session):])}, true
}

// A rail's acceptance names the proof byte, a byte of the owner's that means nothing. The answer to
// a Read of it shows that the rail's earlier Writes are in memory, which their completions do not.

func marshalAcceptance(proof remote) []byte { return appendRemote([]byte(railTag), proof) }

func parseAcceptance(data []byte) (proof remote, err error) {
	b, tagged := bytes.CutPrefix(data, []byte(railTag))
	if !tagged || len(b) < remoteLen {
		return remote{}, violation("an acceptance that is not a rail's")
	}
	return parseRemote(b), nil
}
