package multipath_test

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// onLoopback returns a Setup with a path on each provider.
func onLoopback(plan conn.PathPlan, providers ...provider.Provider) conntest.Setup {
	addr := conntest.Loopback()
	var routes []route
	for _, p := range providers {
		routes = append(routes, route{p, addr})
	}
	return conntest.Setup{
		Network: "rdma", Address: netip.AddrPortFrom(addr, 0).String(),
		Listen: conn.ListenConfig{Providers: providers}, Dialer: conn.Dialer{Paths: over(plan, routes...)},
	}
}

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

// On software iWARP, data goes straight into the buffer of a Read that waits,
// wherever in a frame that buffer begins and ends.
func TestReadsOfAnySizeMeetFramesOfAnySize(t *testing.T) {
	setup := onLoopback(conn.PathPlan{}, iwarp.Software(iwarp.Config{}), iwarp.Software(iwarp.Config{}))
	client, server := setup.Pair(t)
	want := make([]byte, 16<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want) // it cannot fail
	size := func(r *rand.Rand) int { return 1 + r.IntN(256<<r.IntN(11)) }
	go func() {
		defer client.Close()
		for r, rest := rand.New(rand.NewPCG(1, 0)), want; len(rest) > 0; {
			n, err := client.Write(rest[:min(size(r), len(rest))])
			if rest = rest[n:]; err != nil {
				return
			}
			if r.IntN(4) == 0 {
				time.Sleep(50 * time.Microsecond) // so that the reader waits
			}
		}
	}()
	buf := make([]byte, 256<<10)
	for r, at := rand.New(rand.NewPCG(2, 0)), 0; at < len(want); {
		n, err := server.Read(buf[:size(r)])
		require.NoError(t, err)
		require.True(t, bytes.Equal(want[at:at+n], buf[:n]), "%d bytes at %d", n, at)
		at += n
	}
	_, err := server.Read(buf)
	require.Equal(t, io.EOF, err)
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
			require.NotZero(t, resent[1], "the second path never stood in for the first")
		})
	}
}
