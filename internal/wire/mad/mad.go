// Package mad encodes and decodes InfiniBand management datagrams (MADs): the header
// that all classes share (mad.go), the messages of the connection manager (cm.go, with
// cursor.go), and the way that those carry IP addresses and ports (ipcm.go). It has no
// locks or goroutines.
package mad

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// Constants common to all management datagrams.
const (
	Size        = 256
	HeaderSize  = 24
	BaseVersion = 1
	// QPN and QKey address the general services queue pair of a port.
	QPN  = 1
	QKey = 0x80010000
)

// The management classes in use.
const (
	ClassSA = 0x03 // the subnet administrator
	ClassCM = 0x07 // the connection manager
)

// The methods that all classes share.
const (
	MethodGet        = 0x01
	MethodSet        = 0x02
	MethodSend       = 0x03
	MethodTrap       = 0x05
	MethodReport     = 0x06
	MethodGetResp    = 0x81
	MethodReportResp = 0x86
)

// ErrMalformed is wrapped by every error from decoding.
var ErrMalformed = errors.New("malformed management datagram")

// A Header begins every management datagram.
type Header struct {
	BaseVersion, Class, ClassVersion, Method uint8
	Status, ClassSpecific                    uint16
	// TID is the transaction ID, which a response copies from its request.
	TID       uint64
	Attribute uint16
	Modifier  uint32
}

// ParseHeader decodes the header at the start of b.
func ParseHeader(b []byte) (Header, error) {
	if len(b) < HeaderSize {
		return Header{}, fmt.Errorf("%w: %d bytes", ErrMalformed, len(b))
	}
	return Header{
		BaseVersion:   b[0],
		Class:         b[1],
		ClassVersion:  b[2],
		Method:        b[3],
		Status:        binary.BigEndian.Uint16(b[4:]),
		ClassSpecific: binary.BigEndian.Uint16(b[6:]),
		TID:           binary.BigEndian.Uint64(b[8:]),
		Attribute:     binary.BigEndian.Uint16(b[16:]),
		Modifier:      binary.BigEndian.Uint32(b[20:]),
	}, nil
}

// Put encodes h into the first HeaderSize bytes of b.
func (h Header) Put(b []byte) {
	b[0], b[1], b[2], b[3] = h.BaseVersion, h.Class, h.ClassVersion, h.Method
	binary.BigEndian.PutUint16(b[4:], h.Status)
	binary.BigEndian.PutUint16(b[6:], h.ClassSpecific)
	binary.BigEndian.PutUint64(b[8:], h.TID)
	binary.BigEndian.PutUint16(b[16:], h.Attribute)
	b[18], b[19] = 0, 0
	binary.BigEndian.PutUint32(b[20:], h.Modifier)
}

// An MTU is the code for the largest payload of a packet.
type MTU uint8

// The codes.
const (
	MTU256 MTU = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// Bytes returns the size that m stands for, or 0 if m is not a code.
func (m MTU) Bytes() int {
	if m < MTU256 || m > MTU4096 {
		return 0
	}
	return 128 << m
}

// MTUWithin returns the code of the largest MTU that is at most n bytes, or 0.
func MTUWithin(n int) MTU {
	m := MTU4096
	for m > 0 && m.Bytes() > n {
		m--
	}
	return m
}
