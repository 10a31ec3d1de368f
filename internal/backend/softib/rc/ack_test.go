package rc_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// The requester sends its Write again, which draws an answer before its Read does.
func TestNoACKHasThePSNOfARead(t *testing.T) {
	for _, size := range []int{0, mtu, 3 * mtu} {
		l, data, got := newLink(t, defaults()), randomBytes(size+1), make([]byte, size)
		l.lose(func(from *end, _ *ib.Packet) bool { return from == l.b && l.a.stats.Timeouts == 0 })
		l.a.post(rdma(verbs.OpWrite, randomBytes(1), l.b.expose(make([]byte, 1))), rdma(verbs.OpRead, got, l.b.expose(data)))
		l.finish()
		requireSame(t, data[:size], got)
		require.NotZero(t, l.b.stats.Duplicates)
		for _, p := range l.b.sent {
			require.False(t, p.Opcode == ib.Acknowledge && p.PSN > 1000, "an acknowledgement of %d", p.PSN)
		}
	}
}

func TestGapDrawsOneNAK(t *testing.T) {
	l, data := newLink(t, defaults()), randomBytes(10*mtu)
	l.loseOnce(l.a, 1003)
	got := l.b.receive(len(data))
	l.a.post(send(data))
	l.finish()
	requireSame(t, data, got)
	require.Equal(t, 1, l.b.count(ib.NAKSequence))
	require.EqualValues(t, 1003, l.b.sent[0].PSN)
	require.EqualValues(t, 7, l.a.stats.Retransmitted)
	require.Zero(t, l.a.stats.Timeouts)
	require.LessOrEqual(t, l.now, 4*oneWay)
}
