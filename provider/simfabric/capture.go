package simfabric

import (
	"cmp"
	"encoding/binary"
	"io"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	ethernetLen   = 14
	etherTypeIPv4 = 0x0800
	etherTypeIPv6 = 0x86dd
	protocolUDP   = 17
	hopLimit      = 64
)

// A capture is one call of Capture. It writes nothing more after its first error.
type capture struct {
	w   io.Writer
	err error
}

// Capture writes every packet to w, in pcap format, as it is sent. That includes
// packets that are later lost, but not those that a filter drops. stop ends the
// capture, and returns w's first error. Wireshark and tshark decode both kinds of
// fabric.
//
// The fabric waits for each write, and w must not call the fabric.
func (f *Fabric) Capture(w io.Writer) (stop func() error) {
	// These are the fields of a pcap file's header.
	const (
		nanosecondMagic = 0xa1b23c4d
		version         = 4<<16 | 2 // 2.4
		snapLen         = 1 << 16
		linkEthernet    = 1
		linkERF         = 197 // the Extensible Record Format
	)
	link := uint32(linkEthernet)
	if f.cfg.Kind == InfiniBand {
		// tshark 4.0 does not know InfiniBand's own link type. ibdump writes ERF too.
		link = linkERF
	}
	c := &capture{w: w}
	c.write(littleEndian32(nanosecondMagic, version, 0, 0, snapLen, link))
	f.locked(func() { f.captures[c] = struct{}{} })
	return func() error {
		f.locked(func() { delete(f.captures, c) })
		return c.err
	}
}

func (c *capture) write(b []byte) {
	if c.err == nil {
		_, c.err = c.w.Write(b)
	}
}

func littleEndian32(values ...uint32) (b []byte) {
	for _, v := range values {
		b = binary.LittleEndian.AppendUint32(b, v)
	}
	return b
}

// recordMAD records a management datagram to or from the subnet administrator.
func (f *Fabric) recordMAD(r softib.Route, b []byte) {
	if len(f.captures) > 0 {
		f.record(&packet{data: wrapMAD(b), route: r})
	}
}

// record writes p to every capture. It adds the outer headers and the invariant
// CRC (ICRC), which the simulation otherwise does without.
func (f *Fabric) record(p *packet) {
	if len(f.captures) == 0 {
		return
	}
	now := time.Now()
	var frame []byte
	if f.cfg.Kind == InfiniBand {
		frame = frameInfiniBand(p, now)
	} else {
		frame = appendRoCE(nil, p)
	}
	length := uint32(len(frame))
	b := littleEndian32(uint32(now.Unix()), uint32(now.Nanosecond()), length, length) // the record's header
	b = append(b, frame...)
	for c := range f.captures {
		c.write(b)
	}
}

// frameInfiniBand returns p as a record of the Extensible Record Format.
func frameInfiniBand(p *packet, now time.Time) []byte {
	const (
		headerLen      = 16
		typeInfiniBand = 21
		varyingLength  = 4 // a flag
	)
	size := uint16(ib.LRHLen + len(p.data) + ib.VCRCLen)
	// The timestamp is a fixed-point number of seconds, with 32 bits of fraction.
	fraction := uint32(int64(now.Nanosecond()) << 32 / int64(time.Second))
	b := littleEndian32(fraction, uint32(now.Unix()))
	b = appendUint16s(b, typeInfiniBand<<8|varyingLength, headerLen+size, 0, size)

	lrh := ib.LRH{
		ServiceLevel: p.route.ServiceLevel,
		DestLID:      p.route.RemoteLID,
		SourceLID:    p.route.LocalLID,
		Length:       ib.LRHLen + len(p.data),
	}
	ib.SealLocal(p.data, lrh, nil)
	b = lrh.Append(b)
	b = append(b, p.data...)
	return append(b, 0, 0) // The link's own CRC, the VCRC, is not computed.
}

// appendRoCE appends p as an Ethernet frame, with IP and UDP headers.
func appendRoCE(b []byte, p *packet) []byte {
	r := p.route
	length := ib.UDPLen + len(p.data)
	b = appendMAC(b, r.Addr)
	b = appendMAC(b, p.source)
	if p.source.Is4() {
		b = appendIPv4(b, p, length)
	} else {
		b = appendIPv6(b, p, length)
	}
	port := ib.SourcePort(r.FlowLabel)
	b = appendUint16s(b, port, ib.UDPPort, uint16(length), 0)

	var envelope ib.Envelope
	envelope.Reset(netip.AddrPortFrom(p.source, port), r.Addr)
	envelope.Seal(p.data, 0)
	b = append(b, p.data...)
	if p.source.Is6() {
		// IPv6 requires a UDP checksum. It covers both addresses, which are the 32
		// bytes before the UDP header, and all that follows them.
		udp := len(b) - length
		sum := checksum(b[udp-32:], protocolUDP+uint32(length))
		binary.BigEndian.PutUint16(b[udp+6:], cmp.Or(sum, 0xffff))
	}
	return b
}

// appendMAC appends a locally administered MAC address that is made from addr.
func appendMAC(b []byte, addr netip.Addr) []byte {
	raw := addr.As16()
	b = append(b, 2, 0)
	return append(b, raw[12:]...)
}

// appendIPv4 appends the EtherType, and the IP header for a payload of length bytes.
func appendIPv4(b []byte, p *packet, length int) []byte {
	const dontFragment = 0x40
	b = appendUint16s(b, etherTypeIPv4)
	start := len(b)
	b = append(b, 0x45, p.route.TrafficClass)
	b = appendUint16s(b, uint16(ib.IPv4Len+length))
	b = append(b, 0, 0, dontFragment, 0, hopLimit, protocolUDP, 0, 0)
	b = append(b, p.source.AsSlice()...)
	b = append(b, p.route.Addr.AsSlice()...)
	binary.BigEndian.PutUint16(b[start+10:], checksum(b[start:], 0))
	return b
}

// appendIPv6 appends the EtherType, and the IP header for a payload of length bytes.
func appendIPv6(b []byte, p *packet, length int) []byte {
	r := p.route
	b = appendUint16s(b, etherTypeIPv6)
	b = binary.BigEndian.AppendUint32(b, 6<<28|uint32(r.TrafficClass)<<20|r.FlowLabel&ib.MaxFlowLabel)
	b = appendUint16s(b, uint16(length))
	b = append(b, protocolUDP, hopLimit)
	b = append(b, p.source.AsSlice()...)
	return append(b, r.Addr.AsSlice()...)
}

// appendUint16s appends the values in network byte order.
func appendUint16s(b []byte, values ...uint16) []byte {
	for _, v := range values {
		b = binary.BigEndian.AppendUint16(b, v)
	}
	return b
}

// checksum returns the Internet checksum of b, whose length is even, with sum
// added in.
func checksum(b []byte, sum uint32) uint16 {
	for i := 0; i < len(b); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(b[i:]))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}
