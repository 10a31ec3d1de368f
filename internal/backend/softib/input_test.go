package softib_test

import (
	"encoding/binary"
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
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestBadPacketsAreCountedAndDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork(t)
		s, _, server := n.setup()
		client, _ := conformance.Connect(t, s)

		// This packet ends the connection if the server accepts it as the client's.
		fatal := n.flush(client)
		fatal.Opcode = ib.FetchAdd
		fatal.PSN = (fatal.PSN + 1) & ib.Mask24
		changed := func(change func(*ib.Packet)) softib.Arrival {
			p := fatal
			change(&p)
			return from(clientAddr, p)
		}
		good := from(clientAddr, fatal)
		corrupt := good
		corrupt.Err = softib.ErrChecksum
		for _, test := range []struct {
			name    string
			arrival softib.Arrival
			want    softib.Counters
		}{
			{"wrong ICRC", corrupt, softib.Counters{Corrupt: 1}},
			{"empty", softib.Arrival{From: good.From}, softib.Counters{Truncated: 1}},
			{"cut short", softib.Arrival{From: good.From, Packet: good.Packet[:ib.BTHLen]}, softib.Counters{Truncated: 1}},
			{"unknown opcode", changed(func(p *ib.Packet) { p.Opcode = 0x3f }), softib.Counters{Malformed: 1}},
			{"half a MAD", from(clientAddr, management(make([]byte, 100))), softib.Counters{Malformed: 1}},
			{"other sender", from(address(9), fatal), softib.Counters{Unsolicited: 1}},
			{"other queue pair", changed(func(p *ib.Packet) { p.DestQP ^= 1 }), softib.Counters{Unsolicited: 1}},
			{"other partition", changed(func(p *ib.Packet) { p.PKey = 0x8001 }), softib.Counters{Unsolicited: 1}},
			{"datagram", changed(func(p *ib.Packet) { p.Opcode = ib.UDSend }), softib.Counters{Unsolicited: 1}},
			{"congestion notice", changed(func(p *ib.Packet) { p.Opcode = ib.CNP }), softib.Counters{}},
		} {
			before := server.Counters()
			n.inject(serverAddr, test.arrival)
			after := server.Counters()
			require.Equal(t, test.want, softib.Counters{
				Malformed: after.Malformed - before.Malformed, Truncated: after.Truncated - before.Truncated,
				Corrupt: after.Corrupt - before.Corrupt, Unsolicited: after.Unsolicited - before.Unsolicited,
			}, test.name)
			require.Equal(t, before.Received+1, after.Received, test.name)
			require.Empty(t, n.sent(), test.name)
		}

		n.inject(serverAddr, good)
		require.ErrorIs(t, client.Failure(), verbs.ErrDisconnected)
	})
}

// FuzzInput sends arbitrary packets to a port that has two connections. The packets may
// use the QPN and PSNs of one connection. The other connection must keep working.
func FuzzInput(f *testing.F) {
	frame := func(useConnIDs byte, p ib.Packet) []byte {
		b := p.Append(nil)
		return append(binary.BigEndian.AppendUint16([]byte{useConnIDs}, uint16(len(b))), b...)
	}
	for op := range ib.SendOnlyInvalidate + 1 {
		f.Add(frame(1, ib.Packet{Opcode: op, PKey: ib.DefaultPKey}))
	}
	for _, msg := range []mad.Message{
		&mad.REQ{}, &mad.MRA{}, &mad.REJ{}, &mad.REP{}, &mad.RTU{}, &mad.DREQ{}, &mad.DREP{}, &mad.SIDRReq{}, &mad.SIDRRep{},
	} {
		f.Add(slices.Repeat(frame(0, management(mad.Encode(1, msg))), 2))
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		synctest.Test(t, func(t *testing.T) {
			n := newNetwork(t)
			s, _, _ := n.setup()
			target, _ := conformance.Connect(t, s)
			s.Local = address(3)
			other, _ := conformance.Connect(t, s)
			last := n.flush(target)
			for len(script) >= 3 {
				size := min(int(binary.BigEndian.Uint16(script[1:])), len(script)-3)
				packet := slices.Clone(script[3:][:size])
				if script[0]%2 == 1 && size >= ib.BTHLen {
					binary.BigEndian.PutUint32(packet[4:], last.DestQP)
					binary.BigEndian.PutUint32(packet[8:], last.PSN+1+uint32(int8(packet[11])))
				}
				n.inject(serverAddr, softib.Arrival{From: softib.Route{Addr: clientAddr}, Packet: packet})
				script = script[3+size:]
			}
			time.Sleep(2 * qos.DefaultFailureTimeout)
			other.Do(verbs.SendWR{Op: verbs.OpFlush})
		})
	})
}
