package cm

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

func TestUnsolicitedMessagesAreCountedAndIgnored(t *testing.T) {
	w := newTestNet(t)
	client, server := w.connect()
	ids, wrong := client.ids, mad.IDs{LocalID: client.ids.LocalID + 1, RemoteID: client.ids.RemoteID}
	stranger := Route{Local: serverAddr.Addr(), Remote: netip.MustParseAddr("192.0.2.9")}
	for _, m := range []mad.Message{w.sent[0], &mad.DREQ{IDs: ids, RemoteQPN: server.qpn}, &mad.REJ{IDs: ids}} {
		w.server.Receive(w.now, stranger, mad.Encode(0, m))
	}
	for _, m := range []mad.Message{
		&mad.DREQ{IDs: ids, RemoteQPN: server.qpn + 1}, &mad.DREQ{IDs: wrong, RemoteQPN: server.qpn}, &mad.REJ{IDs: wrong},
		&mad.MRA{}, &mad.REP{}, &mad.RTU{}, &mad.DREP{}, &mad.SIDRRep{},
	} {
		w.server.Receive(w.now, inward, mad.Encode(0, m))
	}
	good := mad.Encode(0, &mad.DREQ{IDs: ids, RemoteQPN: server.qpn})
	for n := range good {
		w.server.Receive(w.now, inward, good[:n])
	}
	w.server.Receive(w.now, inward, mad.Encode(0, request(0)))
	stats := w.server.Stats()
	assert.Equal(t, []int64{11, mad.Size + 1}, []int64{stats.Unsolicited, stats.Malformed})
	server.expect(t, nil)
}

func TestIdentifiersAreUnpredictable(t *testing.T) {
	seen := map[uint64]bool{}
	for range 4 {
		w := newTestNet(t, func(c *Config) { c.Rand = nil })
		a, b := w.dial(), w.dial()
		for _, v := range []uint64{w.client.cfg.GUID, a.tid, uint64(a.ids.LocalID), uint64(b.ids.LocalID - a.ids.LocalID)} {
			seen[v] = true
		}
	}
	assert.Len(t, seen, 16)
}

// FuzzReceive runs a program of calls, waits and datagrams. Each datagram is one
// that was really sent, with a byte changed, so that it reaches a connection.
func FuzzReceive(f *testing.F) {
	f.Add([]byte{0, 0, 0, 0, 1, 1, 0, 0, 2, 0, 0, 0, 1, 9, 0, 0, 3, 0, 0, 0, 5, 0, 24, 1, 6, 1, 17, 6})
	f.Add([]byte{0, 0, 0, 0, 1, 1, 0, 0, 4, 0, 0, 0, 7, 0, 0, 0, 5, 1, 17, 7, 1, 200, 0, 0})
	f.Fuzz(func(t *testing.T, program []byte) {
		w := newTestNet(t)
		sides := []*side{w.dial()}
		program = program[:min(len(program), 400)]
		for ; len(program) >= 4; program = program[4:] {
			op, n := program[0]%8, int(program[1])
			switch op {
			case 0:
				sides = append(sides, w.dial())
			case 1:
				w.run(time.Duration(n*n) * latency)
			case 2:
				if c := w.listener.Next(); c != nil {
					sides = append(sides, w.accept(c))
				}
			case 3:
				sides[n%len(sides)].Close(w.now)
			case 4:
				w.resolve(nil)
			case 5, 6:
				b := mad.Encode(0, w.sent[n%len(w.sent)])
				b[program[2]] ^= program[3]
				if op == 5 {
					w.server.Receive(w.now, inward, b)
				} else {
					w.client.Receive(w.now, outward, b)
				}
			case 7:
				sides[n%len(sides)].Establish()
			}
		}
		for _, s := range sides {
			upThenDown := len(s.events) == 2 && s.events[0] == nil && s.events[1] != nil
			require.True(t, len(s.events) < 2 || upThenDown, "the handler got %v", s.events)
			s.Close(w.now)
		}
		w.drain()
	})
}
