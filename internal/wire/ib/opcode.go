package ib

// An Opcode says what a packet is, and so which headers follow the BTH.
type Opcode uint8

// The opcodes of the reliable connected and unreliable datagram transports,
// and RoCEv2's congestion notification.
const (
	SendFirst          Opcode = 0x00
	SendMiddle         Opcode = 0x01
	SendLast           Opcode = 0x02
	SendLastImm        Opcode = 0x03
	SendOnly           Opcode = 0x04
	SendOnlyImm        Opcode = 0x05
	WriteFirst         Opcode = 0x06
	WriteMiddle        Opcode = 0x07
	WriteLast          Opcode = 0x08
	WriteLastImm       Opcode = 0x09
	WriteOnly          Opcode = 0x0a
	WriteOnlyImm       Opcode = 0x0b
	ReadRequest        Opcode = 0x0c
	ReadResponseFirst  Opcode = 0x0d
	ReadResponseMiddle Opcode = 0x0e
	ReadResponseLast   Opcode = 0x0f
	ReadResponseOnly   Opcode = 0x10
	Acknowledge        Opcode = 0x11
	CompareSwap        Opcode = 0x13
	FetchAdd           Opcode = 0x14
	SendLastInvalidate Opcode = 0x16
	SendOnlyInvalidate Opcode = 0x17
	UDSend             Opcode = 0x64
	UDSendImm          Opcode = 0x65
	CNP                Opcode = 0x81
)

// A Trait is a bit that describes a property of an opcode.
type Trait uint16

// The traits: the headers that a packet has, its place in its message, and the
// kind of message.
const (
	HasDETH Trait = 1 << iota
	HasRETH
	HasAETH
	HasImm
	HasInvalidate
	HasPayload
	First
	Last
	IsSend
	IsWrite
	IsRead
	IsResponse
	IsAtomic
	IsNotice

	only = First | Last
)

var traits = [256]Trait{
	SendFirst:          IsSend | HasPayload | First,
	SendMiddle:         IsSend | HasPayload,
	SendLast:           IsSend | HasPayload | Last,
	SendLastImm:        IsSend | HasPayload | Last | HasImm,
	SendOnly:           IsSend | HasPayload | only,
	SendOnlyImm:        IsSend | HasPayload | only | HasImm,
	WriteFirst:         IsWrite | HasPayload | First | HasRETH,
	WriteMiddle:        IsWrite | HasPayload,
	WriteLast:          IsWrite | HasPayload | Last,
	WriteLastImm:       IsWrite | HasPayload | Last | HasImm,
	WriteOnly:          IsWrite | HasPayload | only | HasRETH,
	WriteOnlyImm:       IsWrite | HasPayload | only | HasRETH | HasImm,
	ReadRequest:        IsRead | only | HasRETH,
	ReadResponseFirst:  IsResponse | HasPayload | First | HasAETH,
	ReadResponseMiddle: IsResponse | HasPayload,
	ReadResponseLast:   IsResponse | HasPayload | Last | HasAETH,
	ReadResponseOnly:   IsResponse | HasPayload | only | HasAETH,
	Acknowledge:        IsResponse | only | HasAETH,
	// Atomics are known only so that they can be refused: their operands are
	// left in the payload.
	CompareSwap:        IsAtomic | HasPayload | only,
	FetchAdd:           IsAtomic | HasPayload | only,
	SendLastInvalidate: IsSend | HasPayload | Last | HasInvalidate,
	SendOnlyInvalidate: IsSend | HasPayload | only | HasInvalidate,
	UDSend:             HasDETH | HasPayload | only,
	UDSendImm:          HasDETH | HasPayload | only | HasImm,
	CNP:                IsNotice | HasPayload | only,
}

// Is reports whether op has any of the traits in t.
func (op Opcode) Is(t Trait) bool { return traits[op]&t != 0 }

// HeaderLen returns the length of the BTH and the extended headers of op.
func (op Opcode) HeaderLen() int {
	t := traits[op]
	n := BTHLen
	if t&HasDETH != 0 {
		n += dethLen
	}
	if t&HasRETH != 0 {
		n += rethLen
	}
	if t&(HasAETH|HasImm|HasInvalidate) != 0 { // no opcode has two of them
		n += wordLen
	}
	return n
}

// A Syndrome is the first byte of an AETH: a kind, and five bits of detail.
type Syndrome uint8

// The kinds of syndrome. An ACK's detail is a credit code. The detail of an RNR NAK,
// for "receiver not ready", is the code of the delay before a retry.
const (
	ACK    Syndrome = 0x00
	RNRNAK Syndrome = 0x20
	NAK    Syndrome = 0x60
)

// The NAKs, and the ACK that sets no limit.
const (
	NAKSequence       = NAK
	NAKInvalidRequest = NAK | 1
	NAKAccess         = NAK | 2
	NAKOperation      = NAK | 3
	ACKUnlimited      = ACK | detailMask

	detailMask = 0x1f
)

// Kind returns ACK, RNRNAK, NAK or a reserved value.
func (s Syndrome) Kind() Syndrome { return s &^ detailMask }

// Detail returns the low five bits.
func (s Syndrome) Detail() uint8 { return uint8(s & detailMask) }

// Credits returns the number of receive buffers that an ACK advertises. It reports false
// for ACKUnlimited, which carries no count.
func (s Syndrome) Credits() (int, bool) {
	switch code := int(s.Detail()); {
	case code == detailMask:
		return 0, false
	case code < 2:
		return code, true
	default:
		return (2 + code%2) << (code/2 - 1), true
	}
}

// CreditACK returns the ACK with the largest credit count that is at most n.
func CreditACK(n int) Syndrome {
	s := ACK
	for ; s+1 < ACKUnlimited; s++ {
		if next, _ := (s + 1).Credits(); next > n {
			break
		}
	}
	return s
}
