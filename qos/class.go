package qos

import (
	"fmt"
	"strconv"
	"strings"
)

// A Class tells the network how to treat a connection's packets. It holds one value
// for each kind of network. On IP networks that is a DSCP, the priority mark in the IP
// header. On InfiniBand it is a QoS class, which the subnet maps to a service level.
// The zero Class leaves both to the system.
type Class uint32

const (
	dscpBits     = 6
	maxDSCP      = 1<<dscpBits - 1
	maxQoSClass  = 1<<12 - 1
	defaultClass = "default"
)

// The named classes. Their DSCPs are those of RFC 4594. InfiniBand has no
// standard QoS classes: the subnet manager's policy gives these their meaning.
const (
	DefaultClass Class = 0
	LowLatency   Class = 1<<dscpBits | 18 // AF21, QoS class 1
	Bulk         Class = 2<<dscpBits | 10 // AF11, QoS class 2
	Background   Class = 3<<dscpBits | 8  // CS1, QoS class 3
)

// NewClass returns the class with the given DSCP (0 to 63) and InfiniBand QoS
// class (0 to 4095).
func NewClass(dscp, qosClass int) (Class, error) {
	if dscp < 0 || dscp > maxDSCP {
		return 0, fmt.Errorf("qos: DSCP %d is outside 0 to %d", dscp, maxDSCP)
	}
	if qosClass < 0 || qosClass > maxQoSClass {
		return 0, fmt.Errorf("qos: QoS class %d is outside 0 to %d", qosClass, maxQoSClass)
	}
	return Class(qosClass<<dscpBits | dscp), nil
}

// DSCP returns the differentiated services code point.
func (c Class) DSCP() uint8 { return uint8(c & maxDSCP) }

// TrafficClass returns the IPv4 TOS or IPv6 traffic class byte: the DSCP with
// both ECN bits clear.
func (c Class) TrafficClass() uint8 { return c.DSCP() << 2 }

// QoSClass returns the InfiniBand QoS class.
func (c Class) QoSClass() uint16 { return uint16(c >> dscpBits & maxQoSClass) }

// String returns the class's name, or "DSCP/QoS class" as in "26/5".
func (c Class) String() string {
	switch c {
	case DefaultClass:
		return defaultClass
	case LowLatency:
		return "low-latency"
	case Bulk:
		return "bulk"
	case Background:
		return "background"
	}
	return fmt.Sprintf("%d/%d", c.DSCP(), c.QoSClass())
}

// ParseClass reads what [Class.String] prints, or a DSCP by itself.
func ParseClass(s string) (Class, error) {
	withoutSeparators := strings.NewReplacer("-", "", "_", "", " ", "").Replace
	text := strings.ToLower(strings.TrimSpace(s))
	for _, c := range []Class{DefaultClass, LowLatency, Bulk, Background} {
		if withoutSeparators(text) == withoutSeparators(c.String()) {
			return c, nil
		}
	}
	dscpText, qosClassText, paired := strings.Cut(text, "/")
	if !paired {
		qosClassText = "0"
	}
	dscp, dscpErr := strconv.Atoi(strings.TrimSpace(dscpText))
	qosClass, qosClassErr := strconv.Atoi(strings.TrimSpace(qosClassText))
	if dscpErr != nil || qosClassErr != nil {
		return 0, fmt.Errorf("qos: unknown class %.64q: "+
			"want default, low-latency, bulk, background, DSCP or DSCP/QOSCLASS", s)
	}
	return NewClass(dscp, qosClass)
}

// MarshalText implements [encoding.TextMarshaler].
func (c Class) MarshalText() ([]byte, error) { return []byte(c.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (c *Class) UnmarshalText(text []byte) error { return unmarshal(c, text, ParseClass) }
