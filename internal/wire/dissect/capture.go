package dissect

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"
)

// decodeERF skips the record header in which captures hold InfiniBand's packets.
func decodeERF(b []byte, p gopacket.PacketBuilder) error {
	const headerLen = 16
	valid := len(b) >= headerLen &&
		b[8] == erfInfiniBand &&
		int(be.Uint16(b[10:])) == len(b) && // the record's length
		int(be.Uint16(b[14:])) == len(b)-headerLen // the packet's length
	if !valid {
		return errors.New("not an ERF record of one InfiniBand packet")
	}
	return decodeLRH(b[headerLen:], p)
}

// ReadCapture decodes every packet of a pcap file.
func ReadCapture(r io.Reader) ([]gopacket.Packet, error) {
	file, err := pcapgo.NewReader(r)
	if err != nil {
		return nil, err
	}
	var first gopacket.Decoder = file.LinkType()
	if file.LinkType() == linkERF {
		first = gopacket.DecodeFunc(decodeERF)
	}
	var packets []gopacket.Packet
	for {
		data, info, err := file.ReadPacketData()
		if err == io.EOF {
			return packets, nil
		}
		if err != nil {
			return nil, err
		}
		p := gopacket.NewPacket(data, first, gopacket.NoCopy)
		if failure := p.ErrorLayer(); failure != nil {
			return nil, fmt.Errorf("packet %d: %w", len(packets)+1, failure.Error())
		}
		p.Metadata().CaptureInfo = info
		packets = append(packets, p)
	}
}

// WriteMADs writes a pcap file in which each datagram goes from src to dst, two
// IPv4 addresses, as RoCEv2 with an ICRC of zero.
func WriteMADs(w io.Writer, src, dst netip.Addr, mads [][]byte) error {
	file := pcapgo.NewWriter(w)
	err := file.WriteFileHeader(1<<16, layers.LinkTypeEthernet)
	for _, mad := range mads {
		mac := net.HardwareAddr{2, 0, 0, 0, 0, 1}
		// A BTH and a DETH, from queue pair 1 to queue pair 1 with the management Q_Key.
		headers := []byte{udSend, 0, 0xff, 0xff, 0, 0, 0, 1, 0, 0, 0, 0, 0x80, 1, 0, 0, 0, 0, 0, 1}
		buf := gopacket.NewSerializeBuffer()
		err = errors.Join(err, gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true},
			&layers.Ethernet{SrcMAC: mac, DstMAC: mac, EthernetType: layers.EthernetTypeIPv4},
			&layers.IPv4{Version: 4, TTL: 64, Protocol: layers.IPProtocolUDP, SrcIP: src.AsSlice(), DstIP: dst.AsSlice()},
			&layers.UDP{SrcPort: 0xc000, DstPort: rocePort},
			gopacket.Payload(headers), gopacket.Payload(mad), gopacket.Payload{0, 0, 0, 0}))
		n := len(buf.Bytes())
		err = errors.Join(err, file.WritePacket(gopacket.CaptureInfo{CaptureLength: n, Length: n}, buf.Bytes()))
	}
	return err
}
