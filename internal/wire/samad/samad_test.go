package samad

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/qos"
)

var (
	gidA, gidB = netip.MustParseAddr("fe80::10:3"), netip.MustParseAddr("fe80::10:6")

	path = PathRecord{
		ServiceID: 0x01061b59, DGID: gidB, SGID: gidA, DLID: 29, SLID: 12, FlowLabel: 0xabcde, HopLimit: 7,
		TrafficClass: 0x48, Reversible: true, NumPaths: 5, PartitionKey: 0x8001, QoSClass: 0x123, ServiceLevel: 4,
		MTU: MTUWithin(2048), Rate: 15, PacketLifetime: 18, Preference: 2,
	}
	samples = []Record{
		path,
		NodeRecord{LID: 8, Type: Switch, NumPorts: 36, SystemGUID: 1, NodeGUID: 2, PortGUID: 3, Port: 4, Description: "leaf1"},
		LinkRecord{FromLID: 8, FromPort: 1, ToPort: 2, ToLID: 24},
		LFTRecord{LID: 8, Block: 3, Ports: [LFTBlock]uint8{0: NoPort, 63: 2}},
		PortInfoRecord{LID: 12, Port: 1, LMC: 2, Lanes: 4, LaneRate: 25 * qos.Gbps},
		InformInfo{Trap: TrapLinkState, Subscribe: true},
		Notice{Trap: TrapPortDown, GID: gidB},
		Notice{Trap: TrapLinkState, LID: 10},
	}
)

// stable decodes data, checks that the record survives being encoded and decoded again,
// and returns it.
func stable[R interface {
	Decodable[R]
	comparable
}](t *testing.T, data []byte, stride int) Record {
	records, _ := DecodeTable[R](data, stride)
	r, err := Decode[R](data)
	if err != nil {
		require.Empty(t, records)
		return nil
	}
	for _, want := range append(records, r) {
		got, err := Decode[R](Encode(want))
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	return r
}

var codecs = map[Attribute]func(*testing.T, []byte, int) Record{
	AttrPath: stable[PathRecord], AttrNode: stable[NodeRecord], AttrLink: stable[LinkRecord], AttrLFT: stable[LFTRecord],
	AttrPortInfo: stable[PortInfoRecord], AttrInformInfo: stable[InformInfo], AttrNotice: stable[Notice],
}

func TestRecordsRoundTrip(t *testing.T) {
	for _, r := range samples {
		b := Encode(r)
		assert.Equal(t, r, codecs[r.Attribute()](t, b, len(b)))
		assert.Nil(t, codecs[r.Attribute()](t, b[:r.size()-1], len(b)))
	}
}

func TestTableGoesByItsStride(t *testing.T) {
	data := bytes.Repeat(append(Encode(path), make([]byte, 8)...), 3)
	records, err := DecodeTable[PathRecord](data[:len(data)-9], 72)
	require.NoError(t, err)
	assert.Equal(t, []PathRecord{path, path}, records)
	_, err = DecodeTable[PathRecord](data, 8)
	require.ErrorContains(t, err, "too short for a PathRecord")
}

func FuzzParse(f *testing.F) {
	for _, r := range samples {
		b := Encode(r)
		f.Add(Message{Method: GetTable.Response(), Attribute: r.Attribute(), Stride: len(b), Data: b}.Segment(1).Marshal())
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := Parse(b)
		if err != nil {
			return
		}
		again, err := Parse(m.Marshal())
		require.NoError(t, err)
		again.Data = again.Data[:len(m.Data)]
		require.Equal(t, m, again)
		for _, check := range codecs {
			check(t, m.Payload(), m.Stride)
		}
	})
}
