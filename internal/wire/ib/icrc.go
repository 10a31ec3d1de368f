package ib

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"
)

// Sizes in bytes of the headers before a RoCEv2 packet.
const (
	IPv4Len = 20
	IPv6Len = 40
	UDPLen  = 8
)

const (
	protocolUDP  = 17
	dontFragment = 0x4000
	ipv4IDOffset = 4
	variantByte  = 4         // the byte of the BTH that switches may change
	maskedLRH    = 1<<64 - 1 // the ICRC covers eight bytes of ones in place of an LRH
)

// An Envelope holds the IP and UDP headers of a RoCEv2 flow, in the form that
// the ICRC covers. IPv4 packets are taken to have Don't Fragment and no options.
//
// Its methods need a packet of at least BTHLen+ICRCLen bytes. They change one byte of
// it while they run, and restore it. An Envelope is not safe for concurrent use.
type Envelope struct {
	// buf[:n] holds the headers, with ones in the fields that may change on the way.
	buf [LRHLen + IPv6Len + UDPLen]byte
	n   int

	source netip.AddrPort
	dest   netip.Addr

	// headerCRCs caches the CRC of the headers for packets of cachedLen bytes, by IPv4
	// ID. cachedIDs has a bit for each valid entry. A bulk transfer uses the same length
	// and the same few IDs again and again.
	headerCRCs [64]uint32
	cachedIDs  uint64
	cachedLen  int

	// inverse caches the polynomial by which Solve multiplies to undo the CRC's shift
	// over inverseLen bytes.
	inverse    uint32
	inverseLen int
}

// Reset makes e the envelope of packets from source to UDPPort of dest.
func (e *Envelope) Reset(source netip.AddrPort, dest netip.Addr) {
	if source == e.source && dest == e.dest {
		return
	}
	e.source, e.dest = source, dest
	e.cachedIDs = 0
	b := be.AppendUint64(e.buf[:0], maskedLRH)
	if dest.Is4() {
		from, to := source.Addr().As16(), dest.As4()
		b = append(b, 0x45, 0xff, 0, 0, 0, 0, dontFragment>>8, 0, 0xff, protocolUDP, 0xff, 0xff)
		b = append(b, from[12:]...)
		b = append(b, to[:]...)
	} else {
		from, to := source.Addr().As16(), dest.As16()
		b = append(b, 0x6f, 0xff, 0xff, 0xff, 0, 0, protocolUDP, 0xff)
		b = append(b, from[:]...)
		b = append(b, to[:]...)
	}
	b = be.AppendUint16(b, source.Port())
	b = be.AppendUint16(b, UDPPort)
	b = append(b, 0, 0, 0xff, 0xff) // the UDP length, which headerCRC sets, and checksum
	e.n = len(b)
}

func (e *Envelope) is4() bool { return e.n == LRHLen+IPv4Len+UDPLen }

// sum returns the ICRC of a packet with the given IPv4 ID.
func (e *Envelope) sum(packet []byte, id uint16) uint32 {
	if int(id) >= len(e.headerCRCs) {
		return finish(e.headerCRC(len(packet), id), packet)
	}
	if len(packet) != e.cachedLen {
		e.cachedLen = len(packet)
		e.cachedIDs = 0
	}
	if e.cachedIDs&(1<<id) == 0 {
		e.headerCRCs[id] = e.headerCRC(len(packet), id)
		e.cachedIDs |= 1 << id
	}
	return finish(e.headerCRCs[id], packet)
}

// headerCRC returns the CRC of the headers before a packet of n bytes.
func (e *Envelope) headerCRC(n int, id uint16) uint32 {
	ip := e.buf[LRHLen:]
	length := uint16(UDPLen + n)
	if e.is4() {
		be.PutUint16(ip[2:], IPv4Len+length)
		be.PutUint16(ip[ipv4IDOffset:], id)
	} else {
		be.PutUint16(ip[4:], length)
	}
	be.PutUint16(e.buf[e.n-4:], length)
	return crc32.ChecksumIEEE(e.buf[:e.n])
}

// finish continues crc over a packet, up to its ICRC.
func finish(crc uint32, packet []byte) uint32 {
	saved := packet[variantByte]
	packet[variantByte] = 0xff
	crc = crc32.Update(crc, crc32.IEEETable, packet[:len(packet)-ICRCLen])
	packet[variantByte] = saved
	return crc
}

func trailer(packet []byte) []byte { return packet[len(packet)-ICRCLen:] }

// Seal writes the ICRC of a packet that will have the given IPv4 ID.
func (e *Envelope) Seal(packet []byte, id uint16) {
	binary.LittleEndian.PutUint32(trailer(packet), e.sum(packet, id))
}

// Verify reports whether the ICRC is right for a packet with the given IPv4 ID.
func (e *Envelope) Verify(packet []byte, id uint16) bool {
	return binary.LittleEndian.Uint32(trailer(packet)) == e.sum(packet, id)
}

// Solve is Verify for a receiver that cannot see the IPv4 ID, as on a UDP socket. It
// returns the ID for which the ICRC is right, if there is one. Finding the ID uses 16 of
// the CRC's 32 bits, which leaves 16 to detect corruption. IPv6 has no ID, so it keeps
// all 32. A right guess saves time.
func (e *Envelope) Solve(packet []byte, guess uint16) (id uint16, ok bool) {
	diff := binary.LittleEndian.Uint32(trailer(packet)) ^ e.sum(packet, guess)
	if diff == 0 || !e.is4() {
		return guess, diff == 0
	}
	// A CRC is linear. If only the ID is wrong, diff is the error in the ID, multiplied
	// by x once for each bit from the ID to the end. Dividing by that power of x gives
	// the error back. Any bit outside the ID's 16 means that the packet is corrupt.
	n := IPv4Len - ipv4IDOffset + UDPLen + len(packet) - ICRCLen
	if n != e.inverseLen {
		e.inverse = inversePower(8 * n)
		e.inverseLen = n
	}
	diff = multiply(diff, e.inverse)
	idError := uint16(diff<<8 | diff>>8&0xff) // the ID is big-endian, and the CRC little-endian
	return guess ^ idError, diff>>16 == 0
}

// These are 1 and 1/x, modulo the CRC's polynomial. The coefficient of x^0 is the top bit.
const (
	polyOne      = 1 << 31
	polyInverseX = crc32.IEEE<<1&(1<<32-1) | 1
)

// multiply returns a × b modulo the CRC's polynomial.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ crc32.IEEE&-(b&1)
	}
	return product
}

// inversePower returns x to the power -n.
func inversePower(n int) uint32 {
	result := uint32(polyOne)
	for base := uint32(polyInverseX); n > 0; n >>= 1 {
		if n&1 != 0 {
			result = multiply(result, base)
		}
		base = multiply(base, base)
	}
	return result
}

// SealLocal writes the ICRC of a packet that crosses an InfiniBand subnet after lrh, and
// after grh if that is not nil. It changes nothing else.
func SealLocal(packet []byte, lrh LRH, grh *GRH) {
	binary.LittleEndian.PutUint32(trailer(packet), sumLocal(packet, lrh, grh))
}

// VerifyLocal reports whether packet has the ICRC that SealLocal gives it.
func VerifyLocal(packet []byte, lrh LRH, grh *GRH) bool {
	return binary.LittleEndian.Uint32(trailer(packet)) == sumLocal(packet, lrh, grh)
}

func sumLocal(packet []byte, lrh LRH, grh *GRH) uint32 {
	b := make([]byte, 0, LRHLen+GRHLen)
	if grh == nil {
		// The packet stays in the subnet, where switches change only its virtual lane.
		lrh.VirtualLane = 0xf
		b = lrh.Append(b)
	} else {
		// A router replaces the whole LRH.
		masked := *grh
		masked.TrafficClass, masked.FlowLabel, masked.HopLimit = 0xff, MaxFlowLabel, 0xff
		b = masked.Append(be.AppendUint64(b, maskedLRH))
	}
	return finish(crc32.ChecksumIEEE(b), packet)
}
