//go:build lab && linux

package transfer_test

import (
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/qos"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// These benchmarks run between two network namespaces, with default settings:
//
//	internal/test/lab/run -n 0 ./transfer -run '^$' -bench LabTwoRails -benchtime 1x

var (
	benchRounds = flag.Int("bench-rounds", 15, "turns for each contender in a benchmark")
	benchCuts   = flag.Int("bench-cuts", 100, "number of cuts in each of BenchmarkLabSilentCuts")

	benchNetworks = []string{"iwarp", "roce"}
	benchRails    = []lab.Rail{lab.RXE1, lab.RXE2}
)

const (
	benchPageSize = 16 << 10
	// benchTicketRail carries no pages, and is neither limited nor cut.
	benchTicketRail = lab.SIW
)

// benchFlags passes the flags on to another process.
func benchFlags() lab.Option {
	return lab.Args(fmt.Sprintf("-bench-rounds=%d -bench-cuts=%d", *benchRounds, *benchCuts))
}

func benchListen(b *testing.B, network, address string, cfg transfer.Config) *transfer.Node {
	node, err := transfer.Listen(b.Context(), network, address, cfg)
	require.NoError(b, err)
	b.Cleanup(func() { node.Close() })
	return node
}

// benchReport reports the median, the 99th percentile and the greatest of values.
func benchReport(b *testing.B, values []float64, unit string) {
	b.ReportMetric(0, "ns/op")
	for name, q := range map[string]float64{"p50": 0.5, "p99": 0.99, "max": 1} {
		b.ReportMetric(bench.Quantile(values, q), name+"-"+unit)
	}
}

// A benchBed is an initiator's view of the owner's namespace.
type benchBed struct {
	*testing.B
	network string
	owner   lab.Machine
	// servers has the address of a bench.Server whose node has one rail, and of one whose node has two.
	servers []string
}

// benchBetweenNamespaces runs initiator for each network and each operation. Both ends send on each rail at
// no more than rate, unless that is zero.
func benchBetweenNamespaces(b *testing.B, rate qos.Rate, initiator func(benchBed, conn.Op)) {
	for _, network := range benchNetworks {
		for _, op := range []conn.Op{conn.OpWrite, conn.OpRead} {
			b.Run(network+"-"+op.String(), func(b *testing.B) {
				number, isInside := os.LookupEnv("OWNER")
				if !isInside {
					benchEnterNamespace(b, rate)
					return
				}
				n, err := strconv.Atoi(number)
				require.NoError(b, err)
				bed := benchBed{B: b, network: network, owner: lab.Numbered(n)}
				if lab.Role() == "owner" {
					bed.serve()
					return
				}
				bed.servers = bed.owner.Spawn(b, "owner", lab.Env("OWNER", n)).WaitFor(`listening on (\S+) (\S+)`)[1:]
				initiator(bed, op)
			})
		}
	}
}

func benchEnterNamespace(b *testing.B, rate qos.Rate) {
	near, far := lab.Namespace(b), lab.Namespace(b)
	for _, rail := range benchRails {
		if rate > 0 {
			near.Limit(b, rail, int64(rate))
			far.Limit(b, rail, int64(rate))
		}
	}
	near.Enter(b, lab.Env("OWNER", far.Number()), benchFlags())
}

// serve runs until the process is killed.
func (b benchBed) serve() {
	var advertised []netip.Prefix
	line := "listening on"
	for _, rail := range benchRails {
		advertised = append(advertised, netip.PrefixFrom(b.owner.Addr(rail), 32))
		node := benchListen(b.B, b.network, "0.0.0.0:0", transfer.Config{Advertise: slices.Clone(advertised)})
		l, err := net.Listen("tcp", netip.AddrPortFrom(b.owner.Addr(benchTicketRail), 0).String())
		require.NoError(b, err)
		server := bench.Server{
			Node:   func() (*transfer.Node, error) { return node, nil },
			Failed: func(net.Addr, error) {}, // the initiator reports failures
		}
		go func() { b.Error(server.Serve(b.Context(), l)) }()
		line += " " + l.Addr().String()
	}
	fmt.Println(line)
	<-b.Context().Done()
}

// lease returns a new node, and pages that it reaches over the given number of rails.
func (b benchBed) lease(rails int) (node *transfer.Node, pages *bench.Pages, end func()) {
	node, err := transfer.Listen(b.Context(), b.network, "127.0.0.1:0", transfer.Config{})
	require.NoError(b, err)
	server, err := net.Dial("tcp", b.servers[rails-1])
	require.NoError(b, err)
	transfers, err := bench.NewTransfers(b.Context(), node, server)
	require.NoError(b, err)
	pages, err = transfers.Lease(benchPageSize)
	require.NoError(b, err)
	require.Len(b, node.Stats().Rails, rails)
	return node, pages, func() {
		require.NoError(b, node.Close())
		require.NoError(b, server.Close())
	}
}

// BenchmarkLabTwoRails compares two rate-limited rails with one of them, for one transfer after another.
func BenchmarkLabTwoRails(b *testing.B) {
	benchBetweenNamespaces(b, qos.Gbps, func(b benchBed, op conn.Op) {
		var m bench.Measurement
		for i, name := range []string{"one", "two"} {
			_, pages, end := b.lease(i + 1)
			defer end()
			m.Contenders = append(m.Contenders, bench.Contender{Name: name, Test: pages.Test(op, 1)})
		}
		schedule := bench.Schedule{Rounds: *benchRounds, Each: 300 * time.Millisecond}
		compared, err := schedule.Compare(b.Context(), []bench.Measurement{m})
		require.NoError(b, err)
		results := compared[0].Results
		for _, r := range results {
			b.ReportMetric(r.BytesPerSecond/1e6, r.Name+"-MB/s")
		}
		b.ReportMetric(results[1].Speed, "two/one")
		b.ReportMetric(0, "ns/op")
	})
}

// BenchmarkLabSilentCuts cuts each of two rails in turn, under a new node each time that makes one transfer
// after another. The stall is the whole time of the longest transfer. A cut counts only if it has made the
// node send something again, and the others are reported as missed.
func BenchmarkLabSilentCuts(b *testing.B) {
	benchBetweenNamespaces(b, 0, func(b benchBed, op conn.Op) {
		var stalls, usual []float64
		missed, longestMissed := 0, 0.0
		for len(stalls) < *benchCuts {
			times, resent := b.moveThroughCut(op, benchRails[len(stalls)%len(benchRails)])
			if !resent {
				missed++
				longestMissed = max(longestMissed, slices.Max(times))
				require.Less(b, missed, *benchCuts, "the cuts do not meet the transfers")
				continue
			}
			stalls = append(stalls, slices.Max(times))
			usual = append(usual, bench.Quantile(times, 0.5))
		}
		benchReport(b.B, stalls, "ms")
		b.ReportMetric(bench.Quantile(usual, 0.5), "usual-ms")
		b.ReportMetric(float64(missed), "missed")
		b.ReportMetric(longestMissed, "missed-max-ms")
	})
}

// moveThroughCut returns the milliseconds of each transfer.
func (b benchBed) moveThroughCut(op conn.Op, rail lab.Rail) (times []float64, resent bool) {
	node, pages, end := b.lease(len(benchRails))
	defer end()
	var isCut atomic.Bool
	ended := make(chan error, 1)
	go func() {
		var err error
		for afterCut := 0; afterCut < 3 && err == nil; {
			if isCut.Load() {
				afterCut++
			}
			start := time.Now()
			err = pages.Move(op)
			times = append(times, time.Since(start).Seconds()*1000)
		}
		ended <- err
	}()
	mend := b.owner.Cut(b, rail)
	defer mend()
	isCut.Store(true)
	require.NoError(b, <-ended)
	return times, slices.ContainsFunc(node.Stats().Rails, func(r transfer.Rail) bool { return r.BytesResent > 0 })
}
