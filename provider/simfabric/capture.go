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
	ethernetLen = 14
	protocolUDP = 17
	hopLimit    = 64
)

type capture struct {
	w   io.Writer
	err error
}

// Capture writes every packet to w, in pcap format, as it is sent: lost ones
// too, unless a filter dropped them. stop ends that, and returns w's first
// error. Wireshark and tshark decode both kinds of fabric.
//
// The fabric waits for each write, and w must not call it.
func (f *Fabric) Capture(w io.Writer) (stop func() error) {
	const nanosecondMagic, version, snapLen, linkEthernet, linkERF = 0xa1b23c4d, 4<<16 | 2, 1 << 16, 1, 197
	link := uint32(linkEthernet)
	if f.cfg.Kind == InfiniBand {
		link = linkERF // as from ibdump: tshark 4.0 does not know InfiniBand's own link type
	}
	c := &capture{w: w}
	c.write(words(nanosecondMagic, version, 0, 0, snapLen, link))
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

func words(values ...uint32) (b []byte) {
	for _, v := range values {
		b = binary.LittleEndian.AppendUint32(b, v)
	}
	return b
}

func (f *Fabric) recordMAD(r softib.Route, b []byte) {
	if len(f.captures) > 0 {
		f.record(&packet{data: wrapMAD(b), route: r})
	}
}

// record adds the outer headers and the ICRC, which nothing else needs.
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
	b := append(words(uint32(now.Unix()), uint32(now.Nanosecond()), uint32(len(frame)), uint32(len(frame))), frame...)
	for c := range f.captures {
		c.write(b)
	}
}

// frameInfiniBand returns p as a record of the Extensible Record Format.
func frameInfiniBand(p *packet, now time.Time) []byte {
	const headerLen, typeInfiniBand, varyingLength = 16, 21, 4
	r, size := p.route, uint16(ib.LRHLen+len(p.data)+ib.VCRCLen)
	b := words(uint32(int64(now.Nanosecond())<<32/int64(time.Second)), uint32(now.Unix()))
	for _, v := range []uint16{typeInfiniBand<<8 | varyingLength, headerLen + size, 0, size} {
		b = binary.BigEndian.AppendUint16(b, v)
	}
	ib.SealLocal(p.data, nil)
	b = ib.LRH{ServiceLevel: r.ServiceLevel, DestLID: r.RemoteLID, SourceLID: r.LocalLID, Length: ib.LRHLen + len(p.data)}.Append(b)
	return append(append(b, p.data...), 0, 0) // The VCRC is not computed.
}

func appendRoCE(b []byte, p *packet) []byte {
	be, r, length := binary.BigEndian, p.route, ib.UDPLen+len(p.data)
	for _, addr := range []netip.Addr{r.Addr, p.source} {
		raw := addr.As16()
		b = append(append(b, 2, 0), raw[12:]...) // a MAC address
	}
	if p.source.Is4() {
		const dontFragment = 0x40
		b = append(b, 0x08, 0x00)
		at := len(b)
		b = be.AppendUint16(append(b, 0x45, r.TrafficClass), uint16(ib.IPv4Len+length))
		b = append(b, 0, 0, dontFragment, 0, hopLimit, protocolUDP, 0, 0)
		b = append(append(b, p.source.AsSlice()...), r.Addr.AsSlice()...)
		be.PutUint16(b[at+10:], checksum(b[at:], 0))
	} else {
		b = be.AppendUint32(append(b, 0x86, 0xdd), 6<<28|uint32(r.TrafficClass)<<20|r.FlowLabel&ib.MaxFlowLabel)
		b = append(be.AppendUint16(b, uint16(length)), protocolUDP, hopLimit)
		b = append(append(b, p.source.AsSlice()...), r.Addr.AsSlice()...)
	}
	port := ib.SourcePort(r.FlowLabel)
	for _, v := range []uint16{port, ib.UDPPort, uint16(length), 0} {
		b = be.AppendUint16(b, v)
	}
	var envelope ib.Envelope
	envelope.Reset(netip.AddrPortFrom(p.source, port), r.Addr)
	envelope.Seal(p.data, 0)
	b = append(b, p.data...)
	if p.source.Is6() { // which requires a checksum, over both addresses and all that follows them
		udp := len(b) - length
		be.PutUint16(b[udp+6:], cmp.Or(checksum(b[udp-32:], protocolUDP+uint32(length)), 0xffff))
	}
	return b
}

// checksum adds an even number of bytes to sum, as the Internet protocols do.
func checksum(b []byte, sum uint32) uint16 {
	for i := 0; i < len(b); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(b[i:]))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}
