package dissect

import (
	"math/big"
	"slices"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
)

// A MAD is a management datagram.
type MAD struct {
	layers.BaseLayer
	// Kind is the name of a connection manager's message, such as "REQ", or
	// empty for another class.
	Kind string
	// Fields holds every field as a number in hexadecimal, without leading
	// zeros. The names are tshark's without "infiniband.", where it has them.
	Fields map[string]string
}

// LayerType returns LayerTypeMAD.
func (*MAD) LayerType() gopacket.LayerType { return LayerTypeMAD }

// A span locates a field: the offset of its first byte, its first bit counted from the top
// of that byte, and its width in bits.
type span struct {
	name             string
	offset, bit, len int
}

var header = []span{
	{"baseversion", 0, 0, 8}, {"mgmtclass", 1, 0, 8}, {"classversion", 2, 0, 8}, {"method", 3, 0, 8},
	{"status", 4, 0, 16}, {"classspecific", 6, 0, 16}, {"transactionid", 8, 0, 64}, {"attributeid", 16, 0, 16},
	{"attributemodifier", 20, 0, 32}, {"data", 24, 0, 232 * 8},
}

func path(prefix string, at int) []span {
	return []span{
		{prefix + "locallid", at, 0, 16}, {prefix + "remotelid", at + 2, 0, 16},
		{prefix + "localgid", at + 4, 0, 128}, {prefix + "remotegid", at + 20, 0, 128},
		{prefix + "flowlabel", at + 36, 0, 20}, {prefix + "pktrate", at + 39, 2, 6},
		{prefix + "tfcclass", at + 40, 0, 8}, {prefix + "hoplim", at + 41, 0, 8},
		{prefix + "sl", at + 42, 0, 4}, {prefix + "subnetlocal", at + 42, 4, 1},
		{prefix + "localacktout", at + 43, 0, 5},
	}
}

// ipHeader covers private data of n bytes that begins with IP addresses.
func ipHeader(at, n int) []span {
	return []span{
		{".ip_cm.majv", at, 0, 4}, {".ip_cm.minv", at, 4, 4}, {".ip_cm.ipv", at + 1, 0, 4},
		{".ip_cm.sport", at + 2, 0, 16}, {".ip_cm.sip", at + 4, 0, 128}, {".ip_cm.dip", at + 20, 0, 128},
		{".ip_cm.private", at + 36, 0, (n - 36) * 8},
	}
}

func serviceID(at int) []span {
	return []span{
		{".serviceid.prefix", at, 0, 40}, {".serviceid.protocol", at + 5, 0, 8}, {".serviceid.dport", at + 6, 0, 16},
	}
}

func withIDs(rest ...span) []span {
	return append(rest, span{".localcommid", 0, 0, 32}, span{".remotecommid", 4, 0, 32})
}

var messages = map[uint16]struct {
	kind, prefix string
	spans        []span
}{
	0x10: {"REQ", "cm.req", slices.Concat([]span{
		{"", 0, 0, 32}, {".localcaguid", 16, 0, 64}, {".localqkey", 28, 0, 32}, {".localqpn", 32, 0, 24},
		{".responderres", 35, 0, 8}, {".localeecn", 36, 0, 24}, {".initdepth", 39, 0, 8}, {".remoteeecn", 40, 0, 24},
		{".remoteresptout", 43, 0, 5}, {".transpsvctype", 43, 5, 2}, {".e2eflowctrl", 43, 7, 1},
		{".startpsn", 44, 0, 24}, {".localresptout", 47, 0, 5}, {".retrcount", 47, 5, 3}, {".pkey", 48, 0, 16},
		{".pppmtu", 50, 0, 4}, {".rdcexist", 50, 4, 1}, {".rnrretrcount", 50, 5, 3},
		{".maxcmretr", 51, 0, 4}, {".srq", 51, 4, 1}, {".ext_transport", 51, 5, 3},
	}, serviceID(8), path(".prim_", 52), path(".alt_", 96), ipHeader(140, 92))},
	0x11: {"MRA", "cm.mra", withIDs(span{".msgmraed", 8, 0, 2}, span{".timeout", 9, 0, 5},
		span{".private", 10, 0, 1776})},
	0x12: {"REJ", "cm.rej", withIDs(span{".msgrej", 8, 0, 2}, span{".rejinfolen", 9, 0, 7}, span{".reason", 10, 0, 16},
		span{".ari", 12, 0, 576}, span{".private", 84, 0, 1184})},
	0x13: {"REP", "cm.rep", []span{
		{"", 0, 0, 32}, {".remotecommid", 4, 0, 32}, {".localqkey", 8, 0, 32}, {".localqpn", 12, 0, 24},
		{".localeecn", 16, 0, 24}, {".startpsn", 20, 0, 24}, {".respres", 24, 0, 8}, {".initdepth", 25, 0, 8},
		{".tgtackdelay", 26, 0, 5}, {".failoveracc", 26, 5, 2}, {".e2eflowctrl", 26, 7, 1},
		{".rnrretrcount", 27, 0, 3}, {".srq", 27, 3, 1}, {".localcaguid", 28, 0, 64}, {".private", 36, 0, 1568},
	}},
	0x14: {"RTU", "cm.rtu", withIDs(span{".private", 8, 0, 1792})},
	0x15: {"DREQ", "cm.dreq", withIDs(span{".remoteqpn", 8, 0, 24}, span{".private", 12, 0, 1760})},
	0x16: {"DREP", "cm.drsp", withIDs(span{".private", 8, 0, 1792})},
	0x17: {"SIDR_REQ", "cm.sidr_req", slices.Concat([]span{{".requestid", 0, 0, 32}, {".pkey", 4, 0, 16}},
		serviceID(8), ipHeader(16, 216))},
	0x18: {"SIDR_REP", "cm.sidr_rep", append(serviceID(12),
		span{".requestid", 0, 0, 32}, span{".status", 4, 0, 8}, span{".infolen", 5, 0, 8}, span{".qpn", 8, 0, 24},
		span{".qkey", 20, 0, 32}, span{".info", 24, 0, 576}, span{".private", 96, 0, 1088})},
}

func decodeMAD(b []byte, p gopacket.PacketBuilder) error {
	if len(b) < 256 {
		return errShort
	}
	m := &MAD{BaseLayer: layers.BaseLayer{Contents: b}, Fields: map[string]string{}}
	extract := func(prefix string, from []byte, spans []span) {
		for _, s := range spans {
			n := (s.bit + s.len + 7) / 8
			v := new(big.Int).SetBytes(from[s.offset : s.offset+n])
			v.Rsh(v, uint(8*n-s.bit-s.len))
			v.Mod(v, new(big.Int).Lsh(big.NewInt(1), uint(s.len))) // keeps the low s.len bits
			m.Fields[prefix+s.name] = v.Text(16)
		}
	}
	extract("mad.", b, header)
	const classCM = 7
	if msg, ok := messages[be.Uint16(b[16:])]; ok && b[1] == classCM {
		m.Kind = msg.kind
		extract(msg.prefix, b[24:], msg.spans)
	}
	p.AddLayer(m)
	return nil
}
