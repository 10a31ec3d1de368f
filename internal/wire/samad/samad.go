// Package samad encodes and decodes the management datagrams (MADs) of InfiniBand's
// subnet administrator (SA), the service that answers queries about a subnet.
//
// samad.go has the messages, and rmpp.go splits long ones into segments. The records
// that they carry are in path.go, topology.go and trap.go. The package has no locks or
// goroutines.
package samad

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// ClassVersion is the version of the SA's class that this package implements.
const ClassVersion = 2

// Sizes in bytes.
const (
	// HeaderLen covers the common, RMPP and SA headers.
	HeaderLen = 56
	// DataLen is the room for records in one MAD.
	DataLen = mad.Size - HeaderLen
)

var be = binary.BigEndian

// A Method is the operation that a message requests or responds to.
type Method uint8

// The methods of requests. [Method.Response] gives those of their responses.
const (
	Get      Method = mad.MethodGet
	Set      Method = mad.MethodSet
	Report   Method = mad.MethodReport
	GetTable Method = 0x12

	responseBit Method = 0x80
)

// Response returns the method that answers m.
func (m Method) Response() Method {
	if m == Set {
		m = Get
	}
	return m | responseBit
}

// IsResponse reports whether m is the method of a response.
func (m Method) IsResponse() bool { return m&responseBit != 0 }

// An Attribute is a kind of record.
type Attribute uint16

// The kinds of record.
const (
	AttrNotice     Attribute = 0x02
	AttrInformInfo Attribute = 0x03
	AttrNode       Attribute = 0x11
	AttrPortInfo   Attribute = 0x12
	AttrLFT        Attribute = 0x15
	AttrLink       Attribute = 0x20
	AttrPath       Attribute = 0x35
)

var attributeNames = map[Attribute]string{
	AttrNotice:     "Notice",
	AttrInformInfo: "InformInfo",
	AttrNode:       "NodeRecord",
	AttrPortInfo:   "PortInfoRecord",
	AttrLFT:        "LinearForwardingTableRecord",
	AttrLink:       "LinkRecord",
	AttrPath:       "PathRecord",
}

func (a Attribute) String() string {
	if name, ok := attributeNames[a]; ok {
		return name
	}
	return fmt.Sprintf("attribute %#04x", uint16(a))
}

// A Status is the outcome of a request. Any but zero is an error.
type Status uint16

// The statuses that all classes share, then the SA's own.
const (
	StatusBusy        Status = 0x0001
	StatusUnsupported Status = 0x000c

	StatusNoResources    Status = 1 << 8
	StatusInvalid        Status = 2 << 8
	StatusNoRecords      Status = 3 << 8
	StatusTooManyRecords Status = 4 << 8
	StatusInvalidGID     Status = 5 << 8
	StatusTooFewFields   Status = 6 << 8
	StatusDenied         Status = 7 << 8
)

var statusTexts = map[Status]string{
	StatusBusy:           "busy",
	StatusUnsupported:    "method or attribute not supported",
	StatusNoResources:    "out of resources",
	StatusInvalid:        "invalid request",
	StatusNoRecords:      "no records",
	StatusTooManyRecords: "too many records",
	StatusInvalidGID:     "invalid GID",
	StatusTooFewFields:   "too few components",
	StatusDenied:         "request denied",
}

func (s Status) Error() string {
	if text, ok := statusTexts[s]; ok {
		return text
	}
	return fmt.Sprintf("status %#04x", uint16(s))
}

// Busy reports whether the same request may succeed later.
func (s Status) Busy() bool { return s&StatusBusy != 0 || s == StatusNoResources }

// A Mask says which fields of a request's record the returned records must match.
type Mask uint64

// A Message is an SA MAD, or a response that was reassembled from several.
type Message struct {
	Method    Method
	Status    Status
	TID       uint64
	Attribute Attribute
	RMPP      RMPP
	// Stride is the distance from one record of a table to the next, in bytes.
	// It is a multiple of 8.
	Stride int
	Mask   Mask
	Data   []byte
}

// Parse decodes a message. Its Data is part of b.
func Parse(b []byte) (Message, error) {
	if len(b) < HeaderLen {
		return Message{}, fmt.Errorf("samad: %d bytes are too few for a message", len(b))
	}
	h, err := mad.ParseHeader(b)
	if err != nil {
		return Message{}, err
	}
	if h.BaseVersion != mad.BaseVersion || h.Class != mad.ClassSA || h.ClassVersion != ClassVersion {
		return Message{}, errors.New("samad: not a message of the subnet administrator's class")
	}
	return Message{
		Method:    Method(h.Method),
		Status:    Status(h.Status),
		TID:       h.TID,
		Attribute: Attribute(h.Attribute),
		RMPP: RMPP{
			Type: RMPPType(b[25]), Flags: RMPPFlags(b[26] & 7), Status: b[27],
			Segment: be.Uint32(b[28:]), Extent: be.Uint32(b[32:]),
		},
		Stride: 8 * int(be.Uint16(b[44:])),
		Mask:   Mask(be.Uint64(b[48:])),
		Data:   b[HeaderLen:],
	}, nil
}

// Marshal encodes m, padded to mad.Size. It carries no SA key.
func (m Message) Marshal() []byte {
	b := make([]byte, max(mad.Size, HeaderLen+len(m.Data)))
	h := mad.Header{
		BaseVersion: mad.BaseVersion, Class: mad.ClassSA, ClassVersion: ClassVersion, Method: uint8(m.Method),
		Status: uint16(m.Status), TID: m.TID, Attribute: uint16(m.Attribute),
	}
	h.Put(b)
	if m.RMPP != (RMPP{}) {
		b[24] = rmppVersion
		b[25] = byte(m.RMPP.Type)
		b[26] = noResponseTime<<3 | byte(m.RMPP.Flags)
		b[27] = m.RMPP.Status
		be.PutUint32(b[28:], m.RMPP.Segment)
		be.PutUint32(b[32:], m.RMPP.Extent)
	}
	be.PutUint16(b[44:], uint16(m.Stride/8))
	be.PutUint64(b[48:], uint64(m.Mask))
	copy(b[HeaderLen:], m.Data)
	return b
}

// A Record is one of this package's record types.
type Record interface {
	// Attribute returns the record's kind.
	Attribute() Attribute
	size() int
	put(b []byte)
}

// A Decodable is a record type that can be read from the wire.
type Decodable[R any] interface {
	Record
	decode(b []byte) R
}

// Encode returns r's bytes, padded to its stride in a table.
func Encode(r Record) []byte {
	b := make([]byte, (r.size()+7)&^7)
	r.put(b)
	return b
}

// Decode returns the record that data begins with.
func Decode[R Decodable[R]](data []byte) (R, error) {
	var r R
	if len(data) < r.size() {
		return r, fmt.Errorf("samad: %d bytes are too few for a %v", len(data), r.Attribute())
	}
	return r.decode(data), nil
}

// DecodeTable returns the whole records in data, which lie stride bytes apart.
func DecodeTable[R Decodable[R]](data []byte, stride int) ([]R, error) {
	var r R
	if stride == 0 { // an empty table has no stride
		return nil, nil
	}
	if stride < r.size() {
		return nil, fmt.Errorf("samad: a stride of %d bytes is too short for a %v", stride, r.Attribute())
	}
	records := make([]R, 0, len(data)/stride+1)
	for ; len(data) >= r.size(); data = data[min(stride, len(data)):] {
		records = append(records, r.decode(data))
	}
	return records, nil
}
