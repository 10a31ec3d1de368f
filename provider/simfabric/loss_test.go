package simfabric_test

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
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// Faults are there from the first REQ to the last DREP. A quarter of the seeds
// have the full 10% loss each way, and the others a random part of it.
func TestEveryByteArrivesOnceAndInOrder(t *testing.T) {
	var total simfabric.LinkStats
	ran := 0
	for seed := range uint64(scale(1000)) {
		bubble(t, fmt.Sprint(seed), func(t *testing.T) {
			random, loss := rand.New(rand.NewPCG(seed, 0)), 0.1
			if seed%8 >= 2 {
				loss *= random.Float64()
			}
			r := pair(t, simfabric.Config{Kind: kinds[seed%2], Seed: seed, MTU: 256 << random.IntN(5), Faults: simfabric.Faults{
				Loss:    1 - math.Sqrt(1-loss), // on each of two links
				Reorder: 0.01 + 0.1*random.Float64(), Duplicate: 0.01 + 0.05*random.Float64(),
				Delay: time.Microsecond << random.IntN(12), Jitter: time.Microsecond << random.IntN(8),
			}}, 1)
			size := 1 + random.IntN(48<<10)
			if seed%50 < 2 { // enough to grow the window and go round it
				size += 512 << 10
			}
			transfer(t, r.streams(), size)
			requireNothingLeft(t, r)
			c := r.uplink().Stats()
			total.Lost, total.Reordered, total.Duplicated = total.Lost+c.Lost, total.Reordered+c.Reordered, total.Duplicated+c.Duplicated
			ran++
		})
	}
	t.Logf("%d seeds, and on one link: %+v", ran, total)
	require.Greater(t, min(total.Lost, total.Reordered, total.Duplicated), int64(ran))
}

// requireNothingLeft checks that the hosts fall silent and free their queue pairs.
func requireNothingLeft(t *testing.T, r rig) {
	t.Helper()
	time.Sleep(30 * time.Second)
	sent := r.a.Stats().Sent + r.b.Stats().Sent
	time.Sleep(30 * time.Second)
	require.Equal(t, sent, r.a.Stats().Sent+r.b.Stats().Sent, "packets are still being sent")
	require.Zero(t, r.a.Port(0).Device().QueuePairs(), "the dialer's queue pairs")
	require.Zero(t, r.b.Port(0).Device().QueuePairs(), "the listener's queue pairs")
}

// A story must end in the same way whatever happens to one of its packets.
type story func(t *testing.T, s conntest.Setup)

// converse has one end speak and close, and the other hear it all.
func converse(t *testing.T, speaker *conn.Conn, hearer func() *conn.Conn) {
	t.Helper()
	_, err := io.WriteString(speaker, "hello")
	require.NoError(t, err)
	require.NoError(t, speaker.Close())
	c := hearer()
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

var stories = map[string]story{
	"the dialer speaks and closes": func(t *testing.T, s conntest.Setup) {
		l, requireEmpty := listenOnce(t, s)
		converse(t, s.Dial(t, l), func() *conn.Conn { return conntest.Accept(t, l) })
		requireEmpty()
	},
	"the acceptor speaks and closes": func(t *testing.T, s conntest.Setup) {
		l, requireEmpty := listenOnce(t, s)
		client := s.Dial(t, l)
		converse(t, conntest.Accept(t, l), func() *conn.Conn { return client })
		requireEmpty()
	},
	"both close at once": func(t *testing.T, s conntest.Setup) {
		l, requireEmpty := listenOnce(t, s)
		exchange(t, s.Dial(t, l), conntest.Accept(t, l), 10)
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
		converse(t, s.Dial(t, l), func() *conn.Conn { return conntest.Accept(t, l) })
		requireEmpty()
	},
	"nothing listens": func(t *testing.T, s conntest.Setup) {
		l := s.Listener(t)
		require.NoError(t, l.Close())
		_, err := s.Dialer.Dial(s.Network, l.Addr().String())
		require.ErrorIs(t, err, conn.ErrNoListener)
	},
}

// This takes in every packet, and not only the connection manager's.
func TestEachPacketLostDuplicatedAndDelayed(t *testing.T) {
	const timeout = time.Second
	verdicts := map[string]simfabric.Verdict{
		"lost":                  {Drop: true},
		"duplicated":            {Duplicate: true},
		"duplicated late":       {Duplicate: true, Delay: timeout / 8},
		"duplicated after all":  {Duplicate: true, Delay: 5 * timeout},
		"delayed a little":      {Delay: 3 * time.Millisecond},
		"delayed past a repeat": {Delay: timeout / 8},
		"delayed past the end":  {Delay: 5 * timeout},
	}
	for _, kind := range kinds {
		hit := map[simfabric.PacketType]bool{}
		// play returns the types of the packets that were sent.
		play := func(name string, tell story, victim int, v simfabric.Verdict) (sent []simfabric.PacketType) {
			bubble(t, kind.String()+"/"+name, func(t *testing.T) {
				r := pair(t, simfabric.Config{Kind: kind, Faults: simfabric.Faults{Delay: time.Millisecond / 2}}, 1)
				r.Filter(func(p simfabric.Packet) simfabric.Verdict {
					if sent = append(sent, p.Type); len(sent) != victim {
						return simfabric.Verdict{}
					}
					hit[p.Type] = true
					return v
				})
				tell(t, r.within(timeout))
				requireNothingLeft(t, r)
			})
			return sent
		}
		for name, tell := range stories {
			for i, typ := range play(name, tell, 0, simfabric.Verdict{}) {
				for fault, v := range verdicts {
					play(fmt.Sprint(name, "/", i+1, " ", typ, " ", fault), tell, i+1, v)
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
