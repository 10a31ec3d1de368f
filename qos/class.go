package qos

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/base/spelling"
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

// ParseClass reads what [Class.String] prints, or a DSCP by itself. A DSCP is a number,
// such as 26 or 0x1a, or a standard name, such as AF31, CS3 or EF.
func ParseClass(s string) (Class, error) {
	text := plainText(s)
	var names []string
	for _, c := range []Class{DefaultClass, LowLatency, Bulk, Background} {
		if foldName(text) == foldName(c.String()) {
			return c, nil
		}
		names = append(names, c.String())
	}
	dscpText, qosClassText, paired := strings.Cut(text, "/")
	if !paired {
		qosClassText = "0"
	}
	dscp, isDSCP := parseDSCP(strings.TrimSpace(dscpText))
	qosClass, err := strconv.Atoi(strings.TrimSpace(qosClassText))
	if !isDSCP || err != nil {
		const want = "want default, low-latency, bulk, background, DSCP or DSCP/QOSCLASS, " +
			"where DSCP is 0 to 63, AF11 to AF43, CS0 to CS7 or EF"
		return 0, fmt.Errorf("qos: unknown class %.64q: %s", s, spelling.Hint(text, names, want))
	}
	class, err := NewClass(dscp, qosClass)
	if dscp > maxDSCP && dscp <= math.MaxUint8 {
		// Many RDMA tools take the whole byte, whose top six bits are the DSCP.
		return 0, fmt.Errorf("%w; if it is a TOS byte, write %d", err, dscp>>2)
	}
	return class, err
}

// dscpNames holds the names in IANA's registry of DSCPs, as foldName gives them, and the
// usual names for the default.
var dscpNames = map[string]int{
	"df": 0, "be": 0, "besteffort": 0, "le": 1, "voiceadmit": 44, "ef": 46,
	"cs0": 0, "cs1": 8, "cs2": 16, "cs3": 24, "cs4": 32, "cs5": 40, "cs6": 48, "cs7": 56,
	"af11": 10, "af12": 12, "af13": 14, "af21": 18, "af22": 20, "af23": 22,
	"af31": 26, "af32": 28, "af33": 30, "af41": 34, "af42": 36, "af43": 38,
}

// parseDSCP reads a name or a number. It does not check the number's range.
func parseDSCP(s string) (dscp int, ok bool) {
	if dscp, ok := dscpNames[foldName(s)]; ok {
		return dscp, true
	}
	base := 10
	digits, isHex := strings.CutPrefix(strings.ToLower(s), "0x")
	if isHex {
		base = 16
	}
	n, err := strconv.ParseInt(digits, base, 0)
	return int(n), err == nil
}

// MarshalText implements [encoding.TextMarshaler].
func (c Class) MarshalText() ([]byte, error) { return []byte(c.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (c *Class) UnmarshalText(text []byte) error { return unmarshal(c, text, ParseClass) }
