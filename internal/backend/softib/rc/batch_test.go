package rc_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestDividedWriteHasPacketsOfOneLength(t *testing.T) {
	o := defaults()
	o.BatchBytes = 65000
	for _, base := range []int{2*mtu + 1, 3*mtu - 8, 64*mtu - 8, 1024*mtu - 4} {
		for size := base; size < base+10; size++ {
			l, data := newLink(t, o), randomBytes(size)
			remote := l.b.expose(make([]byte, size))
			l.b.receive(0)
			l.a.post(divisible(data, remote))
			l.finish()
			requireSame(t, data, remote.Buf)
			require.Len(t, l.b.done, 1)
			require.LessOrEqual(t, len(l.a.sent), size/mtu+2)
			for _, p := range l.a.sent {
				require.Equal(t, l.a.sent[0].Len(), p.Len(), "size %d", size)
			}
		}
	}
}

func TestHeaderJoinsTheWriteBehindIt(t *testing.T) {
	const header = 32
	o := defaults()
	o.BatchBytes = 65000
	for _, gap := range []int{0, 1} {
		l, data := newLink(t, o), randomBytes(header+8*mtu)
		remote := l.b.expose(make([]byte, len(data)+gap))
		head, body := divisible(data[:header], remote), divisible(data[header:], remote)
		head.Op, head.Flags = verbs.OpWrite, verbs.Inline|verbs.Divisible
		body.Flags |= verbs.Inline
		body.RemoteAddr += uint64(header + gap)
		l.b.receive(0)
		l.a.post(head, body)
		l.finish()
		requireSame(t, data[:header], remote.Buf[:header])
		requireSame(t, data[header:], remote.Buf[header+gap:])
		require.Len(t, l.a.done, 1)
		require.Equal(t, gap == 0, l.a.sent[0].Len() == l.a.sent[1].Len())
	}
}

func TestOnlySustainedTransfersWaitToFillABatch(t *testing.T) {
	const batch, packets = 8, 10
	o := defaults()
	o.BatchBytes = batch * (mtu + 32)
	l, data := newLink(t, o), randomBytes(packets*mtu-4)
	remote := l.b.expose(make([]byte, len(data)))
	write := func() int {
		l.a.sent = nil
		l.b.receive(0)
		l.a.post(divisible(data, remote))
		return len(l.a.sent)
	}
	require.Equal(t, packets, write())
	require.Equal(t, packets, write())
	for !l.a.Blocked() {
		write()
	}
	l.finish()

	require.Equal(t, batch, write())
	require.True(t, l.a.HasDelayed())
	require.False(t, l.a.Blocked())
	l.a.SendDelayed(l.now)
	require.Len(t, l.a.sent, packets)

	l.run(time.Second)
	require.Equal(t, packets, write())
}
