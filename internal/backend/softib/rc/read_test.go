package rc_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// longRead is a request from a peer that does not split long Reads.
func longRead(psn uint32, r *verbs.Region) *ib.Packet {
	return &ib.Packet{Opcode: ib.ReadRequest, PSN: psn, Addr: r.Addr, Key: r.RemoteKey, Length: uint32(len(r.Buf))}
}

func TestLongReads(t *testing.T) {
	const packets = 1024
	begin := func() (*link, *verbs.Region) {
		o := defaults()
		o.ResponderDepth = 1
		l := newLink(t, o)
		r := l.b.expose(randomBytes(packets * mtu))
		l.b.Input(0, longRead(1000, r))
		require.Less(t, len(l.b.sent), packets/4, "the answer is paced")
		return l, r
	}
	t.Run("OverTheDepth", func(t *testing.T) {
		l, r := begin()
		l.b.Input(0, longRead(1000+packets, r))
		require.ErrorContains(t, l.b.Err(), "depth of 1")
		require.Equal(t, 1, l.b.count(ib.NAKInvalidRequest))
	})
	t.Run("StrayDuplicate", func(t *testing.T) {
		l, r := begin()
		l.run(time.Second)
		require.Len(t, l.b.opcodes(), packets)
		l.b.Input(l.now, longRead(1000, r))
		l.b.Input(l.now, longRead(1000+packets, r))
		l.run(time.Second)
		require.NoError(t, l.b.Err())
		require.EqualValues(t, 1000+2*packets-1, l.b.sent[len(l.b.sent)-1].PSN)
	})
	t.Run("Revoked", func(t *testing.T) {
		l, r := begin()
		l.b.sent = nil
		require.NoError(t, r.Close())
		l.run(time.Second)
		require.ErrorIs(t, l.b.Err(), verbs.ErrAccess)
		require.Equal(t, []ib.Opcode{ib.Acknowledge}, l.b.opcodes())
	})
	// Linux's rxe fails a Read that has an ACK amid its responses.
	t.Run("NoACKOvertakes", func(t *testing.T) {
		l, _ := begin()
		l.b.Input(0, &ib.Packet{Opcode: ib.WriteOnly, PSN: 1000 + packets, AckRequest: true})
		l.run(time.Second)
		require.Equal(t, packets, slices.Index(l.b.opcodes(), ib.Acknowledge))
	})
}

// An adapter that was told a depth of 6 may have 8 Reads in flight, or serve only 4.
func TestDepthsAllowForRounding(t *testing.T) {
	o := defaults()
	o.InitiatorDepth, o.ResponderDepth = 6, 6
	eightReads := func(packets uint32) (*link, *verbs.Region) {
		l := newLink(t, o)
		r := l.b.expose(randomBytes(int(packets) * mtu))
		for i := range uint32(8) {
			l.b.Input(0, longRead(1000+i*packets, r))
		}
		return l, r
	}
	t.Run("Served", func(t *testing.T) {
		l, r := eightReads(1024)
		require.NoError(t, l.b.Err())
		l.b.Input(0, longRead(1000+8*1024, r))
		require.ErrorIs(t, l.b.Err(), verbs.ErrProtocol)
	})
	t.Run("Remembered", func(t *testing.T) {
		l, r := eightReads(1)
		l.b.sent = nil
		l.b.Input(0, longRead(1000, r))
		require.Equal(t, []ib.Opcode{ib.ReadResponseOnly}, l.b.opcodes())
	})
	t.Run("Asked", func(t *testing.T) {
		for signals, want := range map[rc.Signals]int{rc.NoSignals: 4, rc.Latest: 6} {
			o.signals = signals
			l := newLink(t, o)
			read := rdma(verbs.OpRead, make([]byte, 1), l.b.expose(randomBytes(1)))
			l.a.post(slices.Repeat([]verbs.SendWR{read}, 8)...)
			require.Len(t, l.a.sent, want)
			l.finish()
		}
	})
}
