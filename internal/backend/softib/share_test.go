package softib_test

import (
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// However many peers send at once, the data in flight fits the receive buffer, nothing
// is retransmitted, and each peer gets its share.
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

// A long path holds many times the receive buffer, but each burst fits that.
func TestDistantSenderIsPaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, count = 1 << 20, 24
		n := newNetwork(t)
		n.delay = time.Millisecond
		s, _, _ := n.setup()
		sender, receiver := conformance.Connect(t, s)
		target := receiver.Register(make([]byte, size), verbs.RemoteWrite)
		sender.Post(slices.Repeat([]verbs.SendWR{{
			Op: verbs.OpWrite, Flags: verbs.Divisible, RemoteAddr: target.Addr, RemoteKey: target.RemoteKey,
			Segments: []verbs.Segment{{Buf: make([]byte, size)}},
		}}, count)...)

		start := time.Now()
		for sender.QP.Delivery().Pending {
			time.Sleep(20 * time.Microsecond)
			bytes := 0
			for _, r := range n.sent() {
				bytes += len(r.Payload)
			}
			require.LessOrEqual(t, bytes, capacity*11/10)
		}
		require.Less(t, time.Since(start), 24*2*n.delay, "one buffer in each round trip would take 96 of them")
	})
}

func TestOnlyAnOverflowFromAfarEnlargesTheBuffer(t *testing.T) {
	for _, delay := range []time.Duration{100 * time.Microsecond, 10 * time.Millisecond} {
		for _, overflows := range []uint32{0, 1} {
			synctest.Test(t, func(t *testing.T) {
				n := newNetwork(t)
				n.delay = delay
				s, _, _ := n.setup()
				sender, _ := conformance.Connect(t, s)
				receiver := n.ports[serverAddr]
				receiver.overflows.Store(overflows)
				packets := 0
				n.lose(func(record) bool {
					packets++
					return packets == 1
				})
				sender.Post(verbs.SendWR{Op: verbs.OpFlush})
				sender.Do(verbs.SendWR{Op: verbs.OpFlush})
				require.Equal(t, overflows > 0 && delay > time.Millisecond, receiver.enlarged.Load())
			})
		}
	}
}
