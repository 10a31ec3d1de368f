package softib_test

import (
	"encoding/binary"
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
	"github.com/rdmaconn/rdmaconn/qos"
)

func management(payload []byte) ib.Packet {
	return ib.Packet{
		Opcode: ib.UDSend, PKey: ib.DefaultPKey, DestQP: ib.ManagementQPN, QKey: ib.ManagementQKey,
		SourceQP: ib.ManagementQPN, Payload: payload,
	}
}

func TestBadPacketsAreCountedAndDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork(t)
		s, _, server := n.setup()
		client, _ := conformance.Connect(t, s)

		// This would end the connection, if it were taken for the client's.
		fatal := n.flush(client)
		fatal.Opcode, fatal.PSN = ib.FetchAdd, (fatal.PSN+1)&ib.Mask24
		changed := func(change func(*ib.Packet)) softib.Arrival {
			p := fatal
			change(&p)
			return from(clientAddr, p)
		}
		good := from(clientAddr, fatal)
		for _, test := range []struct {
			name    string
			arrival softib.Arrival
			want    softib.Counters
		}{
			{"wrong ICRC", softib.Arrival{From: good.From, Packet: good.Packet, Err: softib.ErrChecksum}, softib.Counters{Corrupt: 1}},
			{"empty", softib.Arrival{From: good.From}, softib.Counters{Truncated: 1}},
			{"cut short", softib.Arrival{From: good.From, Packet: good.Packet[:ib.BTHLen]}, softib.Counters{Truncated: 1}},
			{"unknown opcode", changed(func(p *ib.Packet) { p.Opcode = 0x3f }), softib.Counters{Malformed: 1}},
			{"half a MAD", from(clientAddr, management(make([]byte, 100))), softib.Counters{Malformed: 1}},
			{"stranger", from(address(9), fatal), softib.Counters{Unsolicited: 1}},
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

// requests returns the REQs among some packets.
func requests(sent []record) (all []*mad.REQ) {
	for _, r := range sent {
		if _, msg, err := mad.Decode(r.Payload); err == nil {
			if req, ok := msg.(*mad.REQ); ok {
				all = append(all, req)
			}
		}
	}
	return all
}

func TestRequestFloodIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const backlog, flood = 8, 5000
		n := newNetwork(t)
		s, _, server := n.setup()
		client, _ := conformance.Connect(t, s)
		req := requests(n.sent())[0]
		l, err := server.Listen(netip.AddrPortFrom(serverAddr, 0), verbs.ListenConfig{Backlog: backlog})
		require.NoError(t, err)
		defer l.Close()

		req.Service = mad.SpaceTCP.Service(l.Addr().Port())
		for i := range uint64(flood) {
			req.LocalID++
			req.GUID++
			n.arrive(serverAddr, from(clientAddr, management(mad.Encode(i, req))))
		}
		n.flush(client)
		require.EqualValues(t, flood-backlog, server.Counters().Overflowed)
	})
}

// Identifiers of one process's connections differ in every bit, and by no rule.
func TestIdentifiersAreUnpredictable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const count = 64
		n := newNetwork(t)
		s, _, _ := n.setup()
		ids := map[string][]uint32{}
		for range count {
			client, _ := conformance.Connect(t, s)
			req := requests(n.sent())[0]
			key := client.Register(make([]byte, 1), verbs.RemoteRead).RemoteKey
			for name, id := range map[string]uint32{"QPN": req.QPN, "PSN": req.PSN, "ID": req.LocalID, "key": key} {
				ids[name] = append(ids[name], id)
			}
		}
		for name, all := range ids {
			varied, steps := uint32(0), map[uint32]bool{}
			for i := 1; i < count; i++ {
				varied |= all[i] ^ all[0]
				steps[all[i]-all[i-1]] = true
			}
			require.EqualValues(t, ib.Mask24, varied&ib.Mask24, name)
			require.Greater(t, len(steps), count-4, name)
		}
	})
}

func TestOneKeepaliveServesAPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const conns, intervals = 100, 40
		n := newNetwork(t)
		s, client, server := n.setup()
		var ends []*conformance.End
		for range conns {
			a, b := conformance.Connect(t, s)
			ends = append(ends, a, b)
		}
		time.Sleep(intervals * qos.DefaultFailureTimeout / 4)
		require.InDelta(t, intervals, client.Counters().Keepalives, 1)
		require.InDelta(t, intervals, server.Counters().Keepalives, 1)

		n.lose(func(record) bool { return true })
		cut := time.Now()
		for _, e := range ends {
			require.ErrorIs(t, e.Failure(), verbs.ErrPeerLost)
		}
		require.LessOrEqual(t, time.Since(cut), qos.DefaultFailureTimeout)
	})
}

func TestStoppedProcessDoesNotBlameItsPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork(t)
		s, client, _ := n.setup()
		end, _ := conformance.Connect(t, s)
		time.Sleep(time.Second)
		// That is longer than its own patience, and shorter than the peer's timeout.
		n.stop(clientAddr, qos.DefaultFailureTimeout*8/10)
		end.Do(verbs.SendWR{Op: verbs.OpFlush})
		require.Zero(t, client.Counters().Timeouts)
	})
}

// However many send at once, no more is on its way than the buffer holds, nothing
// is sent twice, and each gets its share.
func TestSendersShareTheBuffer(t *testing.T) {
	for _, senders := range []int{1, 3, 5, 40} {
		synctest.Test(t, func(t *testing.T) {
			n := newNetwork(t)
			n.delay = 100 * time.Microsecond
			s, client, _ := n.setup()
			var starts []func()
			source, sink := make([]byte, 1<<20), make([]byte, 1<<20)
			for i := range senders {
				s.Local = address(10 + i)
				sender, receiver := conformance.Connect(t, s)
				target := receiver.Register(sink, verbs.RemoteWrite)
				wr := verbs.SendWR{
					Op: verbs.OpWrite, Flags: verbs.Divisible, RemoteAddr: target.Addr, RemoteKey: target.RemoteKey,
					Segments: []verbs.Segment{{Buf: source}},
				}
				starts = append(starts, func() { sender.Post(slices.Repeat([]verbs.SendWR{wr}, 24)...) })
			}
			for _, start := range starts {
				start()
			}
			time.Sleep(5 * time.Millisecond)
			n.sent()

			const trips = 50
			total, shares := 0, map[netip.Addr]int{}
			for range trips {
				time.Sleep(2 * n.delay)
				before := total
				for _, r := range n.sent() {
					if r.to == serverAddr {
						shares[r.from] += len(r.Payload)
						total += len(r.Payload)
					}
				}
				require.LessOrEqual(t, total-before, capacity, "%d senders", senders)
			}
			require.Greater(t, total, trips*capacity*2/3, "%d senders", senders)
			require.Len(t, shares, senders)
			for _, share := range shares {
				require.InEpsilon(t, total/senders, share, 0.25, "%d senders", senders)
			}
			require.Zero(t, client.Counters().Retransmitted)
		})
	}
}

// FuzzInput sends a port with a connection and a listener any packets at all,
// which may borrow the connection's numbers. Another connection must not notice.
func FuzzInput(f *testing.F) {
	frame := func(borrow byte, p ib.Packet) []byte {
		b := p.Append(nil)
		return append(binary.BigEndian.AppendUint16([]byte{borrow}, uint16(len(b))), b...)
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
			victim, _ := conformance.Connect(t, s)
			s.Local = address(3)
			bystander, _ := conformance.Connect(t, s)
			last := n.flush(victim)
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
			bystander.Do(verbs.SendWR{Op: verbs.OpFlush})
		})
	})
}
