package simulated

import (
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// Faults are there from the first REQ to the last DREP. A quarter of the seeds
// have the full 10% loss each way, and the others a random part of it.
func TestEveryByteArrivesOnceAndInOrder(t *testing.T) {
	var total simfabric.LinkStats
	ran := 0
	for seed := range uint64(scale(1000)) {
		simtest.Run(t, fmt.Sprint(seed), func(t *testing.T) {
			random, loss := rand.New(rand.NewPCG(seed, 0)), 0.1
			if seed%8 >= 2 {
				loss *= random.Float64()
			}
			r := simtest.Pair(t, simfabric.Config{Kind: simtest.Kinds[seed%2], Seed: seed, MTU: 256 << random.IntN(5), Faults: simfabric.Faults{
				Loss:    1 - math.Sqrt(1-loss), // on each of two links
				Reorder: 0.01 + 0.1*random.Float64(), Duplicate: 0.01 + 0.05*random.Float64(),
				Delay: time.Microsecond << random.IntN(12), Jitter: time.Microsecond << random.IntN(8),
			}}, 1)
			size := 1 + random.IntN(48<<10)
			if seed%50 < 2 { // enough to grow the window and go round it
				size += 512 << 10
			}
			simtest.Transfer(t, r.Setup(), size)
			simtest.RequireNothingLeft(t, r)
			c := r.Uplink().Stats()
			total.Lost += c.Lost
			total.Reordered += c.Reordered
			total.Duplicated += c.Duplicated
			ran++
		})
	}
	t.Logf("%d seeds, and on one link: %+v", ran, total)
	require.Greater(t, min(total.Lost, total.Reordered, total.Duplicated), int64(ran))
}

// A scenario must end in the same way whatever happens to one of its packets.
type scenario func(t *testing.T, s conntest.Setup)

// writeCloseAndRead has one end write and close, and the other end read everything.
func writeCloseAndRead(t *testing.T, writer *conn.Conn, reader func() *conn.Conn) {
	t.Helper()
	_, err := io.WriteString(writer, "hello")
	require.NoError(t, err)
	require.NoError(t, writer.Close())
	c := reader()
	conntest.RequireStream(t, c, []byte("hello"))
	require.NoError(t, c.Close())
}

// listenOnce returns a listener, and a check that it has nothing left to accept.
func listenOnce(t *testing.T, s conntest.Setup) (l *conn.Listener, requireEmpty func()) {
	l = s.Listener(t)
	return l, func() {
		t.Helper()
		require.NoError(t, l.SetDeadline(time.Now().Add(time.Minute)))
		_, err := l.Accept()
		require.ErrorIs(t, err, os.ErrDeadlineExceeded, "a connection too many")
	}
}

var scenarios = map[string]scenario{
	"the dialer writes and closes": func(t *testing.T, s conntest.Setup) {
		l, requireEmpty := listenOnce(t, s)
		writeCloseAndRead(t, s.Dial(t, l), func() *conn.Conn { return conntest.Accept(t, l) })
		requireEmpty()
	},
	"the acceptor writes and closes": func(t *testing.T, s conntest.Setup) {
		l, requireEmpty := listenOnce(t, s)
		client := s.Dial(t, l)
		writeCloseAndRead(t, conntest.Accept(t, l), func() *conn.Conn { return client })
		requireEmpty()
	},
	"both close at once": func(t *testing.T, s conntest.Setup) {
		l, requireEmpty := listenOnce(t, s)
		simtest.Exchange(t, s.Dial(t, l), conntest.Accept(t, l), 10)
		requireEmpty()
	},
	"the dialer aborts": func(t *testing.T, s conntest.Setup) {
		client, server := s.Pair(t)
		client.Abort()
		_, err := server.Read(make([]byte, 1))
		require.ErrorIs(t, err, conn.ErrPeerLost)
		require.NoError(t, server.Close())
	},
	"the acceptor is slow": func(t *testing.T, s conntest.Setup) {
		s.Listen.Trace = &conn.Trace{StageStart: func(step conn.Step) {
			if step.Stage == conn.StageQP {
				time.Sleep(s.Dialer.FailureTimeout / 5)
			}
		}}
		l, requireEmpty := listenOnce(t, s)
		writeCloseAndRead(t, s.Dial(t, l), func() *conn.Conn { return conntest.Accept(t, l) })
		requireEmpty()
	},
	"nothing listens": func(t *testing.T, s conntest.Setup) {
		l := s.Listener(t)
		require.NoError(t, l.Close())
		_, err := s.Dialer.Dial(s.Network, l.Addr().String())
		require.ErrorIs(t, err, conn.ErrNoListener)
	},
}

// This covers every packet, and not only the connection manager's.
func TestEachPacketLostDuplicatedAndDelayed(t *testing.T) {
	const timeout = time.Second
	verdicts := map[string]simfabric.Verdict{
		"lost":                          {Drop: true},
		"duplicated":                    {Duplicate: true},
		"duplicated late":               {Duplicate: true, Delay: timeout / 8},
		"duplicated after all":          {Duplicate: true, Delay: 5 * timeout},
		"delayed a little":              {Delay: 3 * time.Millisecond},
		"delayed past a retransmission": {Delay: timeout / 8},
		"delayed past the end":          {Delay: 5 * timeout},
	}
	for _, kind := range simtest.Kinds {
		hit := map[simfabric.PacketType]bool{}
		// play returns the types of the packets that were sent.
		play := func(name string, run scenario, target int, v simfabric.Verdict) (sent []simfabric.PacketType) {
			simtest.Run(t, kind.String()+"/"+name, func(t *testing.T) {
				r := simtest.Pair(t, simfabric.Config{Kind: kind, Faults: simfabric.Faults{Delay: time.Millisecond / 2}}, 1)
				r.Filter(func(p simfabric.Packet) simfabric.Verdict {
					sent = append(sent, p.Type)
					if len(sent) != target {
						return simfabric.Verdict{}
					}
					hit[p.Type] = true
					return v
				})
				run(t, r.SetupWithTimeout(timeout))
				simtest.RequireNothingLeft(t, r)
			})
			return sent
		}
		for name, run := range scenarios {
			for i, typ := range play(name, run, 0, simfabric.Verdict{}) {
				for fault, v := range verdicts {
					play(fmt.Sprint(name, "/", i+1, " ", typ, " ", fault), run, i+1, v)
				}
			}
		}
		for _, typ := range []simfabric.PacketType{
			simfabric.REQ, simfabric.MRA, simfabric.REJ, simfabric.REP, simfabric.RTU, simfabric.DREQ, simfabric.DREP,
			simfabric.Data, simfabric.Ack,
		} {
			require.True(t, hit[typ], "no %s was tried on %v", typ, kind)
		}
	}
}
