package multipath_test

import (
	"context"
	"math/rand/v2"
	"net"
	"runtime"
	"slices"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func TestPromises(t *testing.T) {
	for name, plan := range modes {
		t.Run(name+"/simulated", func(t *testing.T) {
			conntest.Run(t, func(t *testing.T) conntest.Setup { return newRig(t, simfabric.Config{}, 2, plan).Setup })
		})
		if runtime.GOOS == "linux" {
			t.Run(name+"/iwarp and roce", func(t *testing.T) {
				conntest.Run(t, func(*testing.T) conntest.Setup {
					return onLoopback(plan, iwarp.Software(iwarp.Config{}), roce.Software(roce.Config{}))
				})
			})
		}
	}
}

// TestNettestWhilePathsAreCut has one rail or the other cut at all times, from the
// first packets of each subtest on.
func TestNettestWhilePathsAreCut(t *testing.T) {
	const cutFor = 150 * time.Millisecond
	for name, plan := range modes {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var resent [2]int64
			nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
				r := newRig(t, simfabric.Config{}, 2, plan)
				client, server := r.Pair(t)
				for _, c := range []*conn.Conn{client, server} {
					if _, err := c.Ping(t.Context()); err != nil {
						return nil, nil, nil, err
					}
				}
				start, spared := time.Now(), rand.N(20)
				r.Filter(func(p simfabric.Packet) simfabric.Verdict {
					cut := int(time.Since(start)/cutFor) % 2
					spared--
					return simfabric.Verdict{Drop: spared < 0 && (p.From == r.a.Port(cut) || p.From == r.b.Port(cut))}
				})
				return client, server, func() {
					for i, p := range slices.Concat(client.Info().Paths, server.Info().Paths) {
						resent[i%2] += p.BytesResent
					}
					client.Close()
					server.Close()
				}, nil
			})
			require.NotZero(t, resent[1], "the second path never took over from the first")
		})
	}
}

func TestDialContextIsNotKept(t *testing.T) {
	type key struct{}
	providers := []provider.Provider{iwarp.Software(iwarp.Config{}), iwarp.Software(iwarp.Config{})}
	for _, s := range []conntest.Setup{newRig(t, simfabric.Config{}, 2, standby).Setup, onLoopback(conn.PathPlan{}, providers...)} {
		l := s.Listener(t)
		value := new([1 << 20]byte)
		kept := weak.Make(value)
		c, err := s.Dialer.DialContext(context.WithValue(t.Context(), key{}, value), s.Network, l.Addr().String())
		require.NoError(t, err)
		require.Len(t, c.(*conn.Conn).Info().Paths, 2)
		require.Eventually(t, func() bool {
			runtime.GC()
			return kept.Value() == nil
		}, 30*time.Second, time.Millisecond)
		require.NoError(t, c.Close())
	}
}

func TestDroppedConnIsClosed(t *testing.T) {
	r := newRig(t, simfabric.Config{}, 2, standby)
	l := r.Listener(t)
	_, err := r.Dialer.Dial("rdma", l.Addr().String())
	require.NoError(t, err)
	server := conntest.Accept(t, l)
	require.Eventually(t, func() bool {
		runtime.GC()
		return r.queuePairs() == 0
	}, 30*time.Second, time.Millisecond)
	conntest.RequireStream(t, server, []byte{})
}
