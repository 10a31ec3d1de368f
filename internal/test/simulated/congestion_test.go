package simulated

import (
	"bytes"
	"fmt"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Most of these tests drive queue pairs directly, so that no stream's window hides what the
// transport does.

// A flow is a connection that carries RDMA Writes or Reads of one size.
type flow struct {
	*conformance.End
	wr verbs.SendWR
}

func newFlow(t *testing.T, r simtest.Rig, op verbs.Op, memory []byte) flow {
	client, server := conformance.Connect(t, conformance.Setup{
		Client: simtest.Provider(r.A), Server: simtest.Provider(r.B), ListenAddr: r.B.Port(0).Addr(),
	})
	half := len(memory) / 2
	remote := server.Register(memory[half:], verbs.RemoteWrite|verbs.RemoteRead)
	return flow{client, verbs.SendWR{
		Op: op, Flags: verbs.Signaled, RemoteAddr: remote.Addr, RemoteKey: remote.RemoteKey,
		Segments: []verbs.Segment{{Buf: memory[:half]}},
	}}
}

// carry completes n requests with up to window of them posted, and returns how long that took.
func (f flow) carry(n, window int) time.Duration {
	start := time.Now()
	f.Post(slices.Repeat([]verbs.SendWR{f.wr}, min(n, window))...)
	for i := range n {
		f.Sent()
		if i+window < n {
			f.Post(f.wr)
		}
	}
	return time.Since(start)
}

// The receiver's buffer is a quarter of the window. TCP, which starts with 14 KiB, needs
// eight round trips to reach the window, and then carries it once in each.
func TestALongPathCarriesAWindowInEachRoundTrip(t *testing.T) {
	const size, window, windows = 64 << 10, 64, 4
	for _, ms := range []time.Duration{5, 20, 40, 100, 300} {
		rtt := ms * time.Millisecond
		simtest.Run(t, rtt.String(), func(t *testing.T) {
			r := simtest.Pair(t, simfabric.Config{Faults: simfabric.Faults{Delay: rtt / 4}}, 1)
			f := newFlow(t, r, verbs.OpWrite, make([]byte, 2*size))
			took := f.carry(windows*window, window)
			require.Less(t, took, (8+windows)*rtt)
			require.Zero(t, r.A.Stats().Retransmitted)
			require.InEpsilon(t, rtt, f.QP.Delivery().MinRoundTrip, 0.01)
		})
	}
}

// Reno would need a thousand round trips.
func TestALongPathRegainsItsRateAfterALoss(t *testing.T) {
	const size, window, rtt = 64 << 10, 64, 100 * time.Millisecond
	simtest.Run(t, "", func(t *testing.T) {
		r := simtest.Pair(t, simfabric.Config{Faults: simfabric.Faults{Delay: rtt / 4}}, 1)
		f := newFlow(t, r, verbs.OpWrite, make([]byte, 2*size))
		packets := 0
		r.Filter(func(p simfabric.Packet) simfabric.Verdict {
			if p.Type == simfabric.Data {
				packets++
			}
			return simfabric.Verdict{Drop: p.Type == simfabric.Data && packets == 200}
		})
		took := f.carry(10*window, window)
		require.Less(t, took, 50*rtt)
		require.Less(t, f.carry(window, window), 2*rtt)
	})
}

func TestABottleneckIsUsedWell(t *testing.T) {
	const rate = 100 * qos.Mbps
	for _, test := range []struct {
		flows, size, count int
		rtt, queue         time.Duration
		least              float64 // of the link's rate
	}{
		{1, 64 << 10, 200, 200 * time.Microsecond, 50 * time.Millisecond, 0.7},
		{1, 64 << 10, 200, 20 * time.Millisecond, 50 * time.Millisecond, 0.6},
		{1, 64 << 10, 200, 20 * time.Millisecond, 2 * time.Millisecond, 0.4},
		{testsize.FewerIfSlow(1000), 20e3, 1, 200 * time.Microsecond, 50 * time.Millisecond, 0.7},
		{200, 100e3, 1, 20 * time.Millisecond, 2 * time.Millisecond, 0.3},
	} {
		simtest.Run(t, fmt.Sprint(test.flows, " flows,", test.rtt, ",queue ", test.queue), func(t *testing.T) {
			r := simtest.Pair(t, simfabric.Config{MTU: 1024}, 1)
			r.Uplink().Impair(simfabric.Faults{Rate: rate, Delay: test.rtt / 2, Queue: test.queue})
			memory := make([]byte, 2*test.size)
			var flows []flow
			for range test.flows {
				flows = append(flows, newFlow(t, r, verbs.OpWrite, memory))
			}
			start := time.Now()
			for _, f := range flows[1:] {
				f.Post(f.wr)
			}
			flows[0].carry(test.count, 64)
			for _, f := range flows[1:] {
				f.Sent()
			}
			used := float64(8*test.flows*test.size*test.count) / time.Since(start).Seconds() / float64(rate)
			require.Greater(t, used, test.least)
			stats := r.Uplink().From(r.A.Port(0)).Stats()
			require.Less(t, stats.Overflowed, stats.Packets/3, "the link is flooded")
		})
	}
}

// A queue of a minute holds the whole window, which takes two failure timeouts to cross.
func TestALinkThatSlowsDownDeliversItsWindow(t *testing.T) {
	const size, window, rate = 64 << 10, 16, 400 * qos.Kbps
	for _, rtt := range []time.Duration{200 * time.Microsecond, 40 * time.Millisecond} {
		for _, queue := range []time.Duration{50 * time.Millisecond, time.Minute} {
			for _, loss := range []float64{0, 0.05} {
				simtest.Run(t, fmt.Sprint(rtt, ",queue ", queue, ",loss ", loss), func(t *testing.T) {
					r := simtest.Pair(t, simfabric.Config{MTU: 1024}, 1)
					r.Uplink().Impair(simfabric.Faults{Delay: rtt / 2})
					f := newFlow(t, r, verbs.OpWrite, make([]byte, 2*size))
					f.carry(4*window, window)
					r.Uplink().Impair(simfabric.Faults{Delay: rtt / 2, Rate: rate, Queue: queue, Loss: loss})
					used := 8 * size * window / f.carry(window, window).Seconds() / float64(rate)
					require.Greater(t, used, 0.25)
					if loss == 0 && queue == time.Minute {
						require.Less(t, r.A.Stats().Retransmitted, int64(20), "what is only queued is not sent again")
					}
				})
			}
		}
	}
}

// Connections share a congestion window, which must not make a hundred as slow as one.
func TestManyConnectionsOnALossyPathCarryMoreThanOne(t *testing.T) {
	const size, rtt = 16 << 10, 40 * time.Millisecond
	simtest.Run(t, "", func(t *testing.T) {
		r := simtest.Pair(t, simfabric.Config{MTU: 1024}, 1)
		memory := make([]byte, 2*size)
		flows := make([]flow, 100)
		for i := range flows {
			flows[i] = newFlow(t, r, verbs.OpWrite, memory)
		}
		r.Uplink().Impair(simfabric.Faults{Delay: rtt / 2, Loss: 0.02})
		time.Sleep(2 * qos.DefaultFailureTimeout) // The path forgets that it was short.
		alone := flows[0].carry(len(flows), len(flows))
		start := time.Now()
		for _, f := range flows {
			f.Post(f.wr)
		}
		for _, f := range flows {
			f.Sent()
		}
		require.Less(t, time.Since(start), alone/4)
	})
}

func TestReadsFillALongPath(t *testing.T) {
	const size, count, rtt = 1 << 20, 16, 100 * time.Millisecond
	simtest.Run(t, "", func(t *testing.T) {
		r := simtest.Pair(t, simfabric.Config{Faults: simfabric.Faults{Delay: rtt / 4}}, 1)
		f := newFlow(t, r, verbs.OpRead, make([]byte, 2*size))
		// The four Reads that may be in flight ask for 1 MiB together.
		require.Less(t, f.carry(count, count), (8+count)*rtt)
	})
}

// Each packet takes many times the round trip that the handshake measured.
func TestASlowLinkIsNotFilledWithRetransmissions(t *testing.T) {
	const size, count = 8 << 10, 100
	for _, rate := range []qos.Rate{400 * qos.Kbps, 2 * qos.Mbps, 10 * qos.Mbps} {
		simtest.Run(t, rate.String(), func(t *testing.T) {
			r := simtest.Pair(t, simfabric.Config{}, 1)
			f := newFlow(t, r, verbs.OpWrite, make([]byte, 2*size))
			f.carry(10, 1)
			r.Uplink().Impair(simfabric.Faults{Rate: rate})
			used := 8 * size * count / f.carry(count, 4).Seconds() / float64(rate)
			require.Greater(t, used, 0.8)
		})
	}
}

func TestWriteAndCloseDeliverAllWhenTheLinkSlowsDown(t *testing.T) {
	for _, queue := range []time.Duration{50 * time.Millisecond, time.Minute} {
		for _, loss := range []float64{0, 0.05} {
			simtest.Run(t, fmt.Sprint("queue ", queue, ",loss ", loss), func(t *testing.T) {
				const delay = time.Millisecond
				r := simtest.Pair(t, simfabric.Config{MTU: 1024}, 1)
				r.Uplink().Impair(simfabric.Faults{Delay: delay})
				client, server := r.Setup().Pair(t)
				data := conntest.Bytes(1, 5<<20)
				var reader errgroup.Group
				var got []byte
				reader.Go(func() (err error) {
					got, err = io.ReadAll(server)
					return err
				})
				_, err := client.Write(data[:4<<20])
				require.NoError(t, err)
				time.Sleep(10 * delay)

				r.Uplink().Impair(simfabric.Faults{Delay: delay, Rate: 400 * qos.Kbps, Queue: queue, Loss: loss})
				_, err = client.Write(data[4<<20:])
				require.NoError(t, err)
				require.NoError(t, client.Close())
				require.NoError(t, reader.Wait())
				require.True(t, bytes.Equal(data, got))
			})
		}
	}
}

// Each connection sends a packet out of turn during the outage.
func TestManyConnectionsResumePromptlyAfterAnOutage(t *testing.T) {
	const size, rtt = 8 << 10, 100 * time.Millisecond
	simtest.Run(t, "", func(t *testing.T) {
		r := simtest.Pair(t, simfabric.Config{Faults: simfabric.Faults{Delay: rtt / 4}}, 1)
		memory := make([]byte, 2*size)
		flows := make([]flow, 300)
		for i := range flows {
			flows[i] = newFlow(t, r, verbs.OpWrite, memory)
		}
		r.Uplink().Cut()
		for _, f := range flows {
			f.Post(f.wr)
		}
		time.Sleep(qos.DefaultFailureTimeout / 4)
		r.Uplink().Mend()
		mended := time.Now()
		for _, f := range flows {
			f.Sent()
		}
		require.Less(t, time.Since(mended), 4*time.Second)
	})
}
