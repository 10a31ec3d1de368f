package softiwarp

import (
	"encoding/binary"

	"github.com/rdmaconn/rdmaconn/qos"
)

// A savedSYN is what the headers of the peer's SYN say.
type savedSYN struct {
	class qos.Class
	clock tcpClock
}

// parseSYN reads the IP and TCP headers of a SYN. It finds no clock behind IPv6's
// extension headers.
func parseSYN(headers []byte) savedSYN {
	const ipv6Len, tcpLen, protocolTCP = 40, 20, 6
	if len(headers) < ipv6Len { // which is also the shortest IPv4 and TCP headers together
		return savedSYN{}
	}
	trafficClass, ipLen, protocol := headers[1], int(headers[0]&0xf)*4, headers[9]
	if version := headers[0] >> 4; version == 6 {
		trafficClass, ipLen, protocol = headers[0]<<4|headers[1]>>4, ipv6Len, headers[6]
	}
	syn := savedSYN{class: classOf(trafficClass >> 2)}
	if protocol == protocolTCP && len(headers) > ipLen+tcpLen {
		syn.clock = findTimestamp(headers[ipLen+tcpLen:])
	}
	return syn
}

// classOf returns the traffic class that has the given DSCP.
func classOf(dscp uint8) qos.Class {
	for _, class := range [...]qos.Class{qos.LowLatency, qos.Bulk, qos.Background} {
		if class.DSCP() == dscp {
			return class
		}
	}
	class, _ := qos.NewClass(int(dscp), 0) // any six bits are a valid DSCP
	return class
}

// findTimestamp returns the sender's clock from TCP's options (RFC 7323).
func findTimestamp(options []byte) tcpClock {
	const end, padding, timestamps, timestampsLen = 0, 1, 8, 10
	for len(options) >= timestampsLen && options[0] != end {
		kind, size := options[0], int(options[1])
		switch {
		case kind == padding:
			size = 1
		case kind == timestamps && size == timestampsLen:
			return tcpClock{value: binary.BigEndian.Uint32(options[2:]), known: true}
		case size < 2 || size > len(options):
			return tcpClock{}
		}
		options = options[size:]
	}
	return tcpClock{}
}
