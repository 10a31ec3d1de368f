package rc_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestCongestionWindow(t *testing.T) {
	l, data := newLink(t, defaults()), randomBytes(8<<20)
	remote := l.b.expose(make([]byte, len(data)))
	l.a.post(rdma(verbs.OpWrite, data, remote))
	require.Equal(t, []int{32, 64, 128}, []int{l.packetsPerRTT(), l.packetsPerRTT(), l.packetsPerRTT()}, "slow start")

	l.loseOnce(l.a, l.a.sent[len(l.a.sent)-1].PSN+1)
	require.Equal(t, []int{256, 512, 256}, []int{l.packetsPerRTT(), l.packetsPerRTT(), l.packetsPerRTT()}, "a loss in slow start")
	for range 4 {
		require.InDelta(t, 258, l.packetsPerRTT(), 3, "then slow growth")
	}

	afterTimeout := func(of *end) []int {
		l.lose(func(from *end, _ *ib.Packet) bool { return from == of })
		l.run(10 * time.Millisecond)
		l.delays, l.a.sent = nil, nil
		for len(l.a.sent) == 0 {
			l.run(oneWay / 2)
		}
		return []int{l.packetsPerRTT(), l.packetsPerRTT(), l.packetsPerRTT()}
	}
	require.InDeltaSlice(t, []int{1, 259, 259}, afterTimeout(l.b), 2, "a timeout that lost no data")
	require.Equal(t, []int{1, 1, 4}, afterTimeout(l.a), "a timeout that did")
	require.Equal(t, []int{8, 16}, []int{l.packetsPerRTT(), l.packetsPerRTT()}, "slow start again")
	l.finish()
	requireSame(t, data, remote.Buf)
}
