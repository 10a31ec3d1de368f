package rc_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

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
