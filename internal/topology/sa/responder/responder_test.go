package responder

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// pair is two hosts on one cable. The tests of package sa cover switches.
type pair struct{}

var gidA, gidB = netip.MustParseAddr("fe80::1"), netip.MustParseAddr("fe80::2")

func (pair) Ports() []Port {
	return []Port{
		{NodeGUID: 1, Number: 1, LID: 4, LMC: 2, GID: gidA, Rate: qos.Gbps, MTU: 4096, PeerLID: 8, PeerNumber: 1},
		{NodeGUID: 2, Number: 1, LID: 8, LMC: 2, GID: gidB, Rate: qos.Gbps, MTU: 4096, PeerLID: 4, PeerNumber: 1},
	}
}
func (pair) OutPort(uint16, uint16) uint8 { return samad.NoPort }
func (pair) Policy(uint64, uint16) Policy { return Policy{} }

var allPaths = samad.Message{
	Method: samad.GetTable, Attribute: samad.AttrPath, Mask: samad.PathSGID | samad.PathDGID,
	Data: samad.Encode(samad.PathRecord{SGID: gidA, DGID: gidB}),
}

func TestTableKeepsToItsWindow(t *testing.T) {
	var last samad.Message
	r := New(pair{}, func(_ uint16, b []byte) { last, _ = samad.Parse(b) })
	r.Handle(4, allPaths.Marshal())
	require.EqualValues(t, 1, last.RMPP.Segment)
	r.Handle(4, last.Ack(1, 3).Marshal())
	require.EqualValues(t, 3, last.RMPP.Segment)
	r.Handle(4, last.Ack(3, 99).Marshal())
	require.EqualValues(t, 6, last.RMPP.Segment)
	r.Handle(4, last.Ack(6, 99).Marshal())
	require.Empty(t, r.transfers)
}

func FuzzHandle(f *testing.F) {
	f.Add(allPaths.Marshal(), samad.Message{Method: samad.GetTable.Response()}.Ack(1, 1<<32-1).Marshal())
	for _, a := range []samad.Attribute{samad.AttrNode, samad.AttrLink, samad.AttrLFT, samad.AttrPortInfo} {
		f.Add(samad.Message{Method: samad.Get, Attribute: a}.Marshal(), samad.Message{Method: samad.Set, Attribute: samad.AttrInformInfo}.Marshal())
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		r := New(pair{}, func(_ uint16, b []byte) {
			m, err := samad.Parse(b)
			require.NoError(t, err)
			require.Len(t, b, mad.Size)
			require.True(t, m.Method.IsResponse())
		})
		r.Handle(4, first)
		r.Handle(4, second)
	})
}
