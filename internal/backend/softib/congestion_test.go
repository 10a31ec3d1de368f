package softib_test

import (
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// The GUIDs of two kinds of peer.
const adapter, ours = 0x0002c90300000001, 0x72dac10000000001

// acceptFrom has a server accept a request from the peer with the given
// GUID and UDP port. It returns the server's queue pair, and the first packet that this expects.
func (n *network) acceptFrom(guid uint64, udpPort uint16, mtu mad.MTU) (verbs.QP, ib.Packet) {
	t := n.t
	l, err := n.provider().Listen(netip.AddrPortFrom(serverAddr, 7471), verbs.ListenConfig{})
	require.NoError(t, err)
	req := &mad.REQ{
		LocalID: 1, Service: mad.SpaceTCP.Service(7471), GUID: guid, QPN: 17, PKey: ib.DefaultPKey, MTU: mtu,
		ResponderResources: 1, Primary: mad.Path{LocalGID: clientAddr, RemoteGID: serverAddr},
	}
	mad.IPHeader{Source: netip.AddrPortFrom(clientAddr, 1), Destination: serverAddr}.Put(req.Data[:])
	arrival := from(clientAddr, management(mad.Encode(1, req)))
	arrival.SourcePort = udpPort
	n.inject(serverAddr, arrival)
	request, err := l.Next(t.Context())
	require.NoError(t, err)
	qp, err := request.NewQP(conformance.Config())
	require.NoError(t, err)
	go request.Accept(t.Context(), verbs.Params{InitiatorDepth: 1}) //nolint:errcheck // the first packet completes it
	_, msg, err := mad.Decode(n.sent()[0].Payload)
	require.NoError(t, err)
	rep := msg.(*mad.REP)
	return qp, ib.Packet{Opcode: ib.WriteOnly, PKey: ib.DefaultPKey, DestQP: rep.QPN, PSN: rep.PSN}
}

func (n *network) notifications() int {
	return len(slices.DeleteFunc(n.sent(), func(r record) bool { return r.Opcode != ib.CNP }))
}

func TestWhoIsToldOfCongestion(t *testing.T) {
	const (
		capable = softib.ECN(2)
		marked  = softib.CongestionExperienced
		anyPort = 0xd000
		rxePort = 55410
	)
	for name, test := range map[string]struct {
		guid uint64
		ecn  softib.ECN
		port uint16
		gap  uint32
		want int
	}{
		"Marked":        {adapter, marked, anyPort, 0, 1},
		"Lost":          {adapter, capable, anyPort, 1, 1},
		"Neither":       {adapter, capable, anyPort, 0, 0},
		"NotECNCapable": {adapter, softib.NotECNCapable, 0, 1, 0},
		"RXE":           {adapter, marked, rxePort, 1, 0},
		"EarlyRXE":      {adapter, marked, 0xc000, 1, 0},
		"OurStack":      {ours, marked, anyPort, 1, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n := newNetwork(t)
				_, packet := n.acceptFrom(test.guid, test.port, mad.MTU1024)
				packet.PSN += test.gap
				arrival := from(clientAddr, packet)
				arrival.ECN = test.ecn
				n.inject(serverAddr, arrival)
				require.Equal(t, test.want, n.notifications())

				// A packet in each microsecond draws one in each 50.
				for range 500 {
					time.Sleep(time.Microsecond)
					n.inject(serverAddr, arrival)
				}
				require.Equal(t, 10*test.want, n.notifications())
			})
		})
	}
}

// An adapter answers a Read all at once, and a short packet takes as much room as a long one.
func TestReadsFromAnAdapterFitTheBuffer(t *testing.T) {
	const limit = 16 << 10
	for mtu, want := range map[mad.MTU]int{mad.MTU4096: limit, mad.MTU1024: limit, mad.MTU256: limit / 4} {
		synctest.Test(t, func(t *testing.T) {
			n := newNetwork(t)
			n.uncoalescedCapacity = limit
			qp, first := n.acceptFrom(adapter, 0, mtu)
			n.inject(serverAddr, from(clientAddr, first))
			n.sent()
			read := verbs.SendWR{Op: verbs.OpRead, Segments: []verbs.Segment{{Buf: make([]byte, 1<<20)}}}
			require.NoError(t, qp.PostSend([]verbs.SendWR{read}))
			require.EqualValues(t, want, n.sent()[0].Length)
			require.Equal(t, want, qp.Delivery().ReceiveLimit)
		})
	}
}
