//go:build lab && linux

package transfer_test

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/transfer"
)

const benchLeaseSize = 8 << 20

// A benchPeerState is what the initiator is doing when its lease is revoked.
type benchPeerState string

const (
	benchIdle    benchPeerState = "idle"    // it has finished a transfer
	benchWriting benchPeerState = "writing" // it writes the whole lease again and again
	benchFrozen  benchPeerState = "frozen"  // it has been stopped while it did that
)

// BenchmarkLabRevoke times Revoke over a simulated link that has delay and no bottleneck. Before each, it
// times a round trip of TCP between the same two processes.
func BenchmarkLabRevoke(b *testing.B) {
	for _, network := range benchNetworks {
		for _, roundTrip := range []time.Duration{time.Millisecond, 20 * time.Millisecond} {
			for _, state := range []benchPeerState{benchIdle, benchWriting, benchFrozen} {
				b.Run(fmt.Sprintf("%s-%v-%s", network, roundTrip, state), func(b *testing.B) {
					switch {
					case lab.Role() == "initiator":
						benchUseTickets(b, network, state)
					case lab.Isolate(b, benchFlags()):
						benchRevoke(b, network, roundTrip, state)
					}
				})
			}
		}
	}
}

func benchRevoke(b *testing.B, network string, roundTrip time.Duration, state benchPeerState) {
	link := lab.NewLink(b, lab.Shape{RoundTrip: roundTrip})
	node := benchListen(b, network, link.Far.String()+":0", transfer.Config{})
	pool, err := node.Register(make([]byte, benchLeaseSize))
	require.NoError(b, err)
	initiator := lab.Host.Spawn(b, "initiator", lab.Env("NEAR", link.Near))
	echo, err := net.Dial("tcp", initiator.WaitFor(`listening on (\S+)`)[1])
	require.NoError(b, err)
	defer echo.Close()

	var milliseconds, roundTrips, writeTimes []float64
	for range *benchRounds {
		baseline, err := bench.RoundTrip(echo, 64)(time.Nanosecond)
		require.NoError(b, err)
		lease, err := pool.Lease(conn.RemoteWrite, transfer.Range{Len: benchLeaseSize})
		require.NoError(b, err)
		sent := time.Now()
		initiator.Send(lease.Ticket().String())
		initiator.WaitFor("^written")
		writeTimes = append(writeTimes, time.Since(sent).Seconds()*1000)
		time.Sleep(roundTrip + rand.N(4*roundTrip)) // to any point of the next transfer
		if state == benchFrozen {
			initiator.Signal("STOP")
		}
		start := time.Now()
		require.NoError(b, lease.Revoke())
		took := time.Since(start)
		if state == benchFrozen {
			initiator.Signal("CONT")
		}
		if state != benchIdle {
			initiator.WaitFor("^revoked")
		}
		milliseconds = append(milliseconds, took.Seconds()*1000)
		roundTrips = append(roundTrips, float64(took)/float64(baseline.Latencies[0]))
	}
	benchReport(b, milliseconds, "ms")
	benchReport(b, roundTrips, "trips")
	b.ReportMetric(float64(node.Stats().Cutoffs), "cutoffs")
	b.ReportMetric(bench.Quantile(writeTimes, 0.5), "write-ms") // which shows what a quicker Revoke would cost
}

// benchUseTickets writes pages to the lease of each ticket in its input.
func benchUseTickets(b *testing.B, network string, state benchPeerState) {
	address := os.Getenv("NEAR") + ":0"
	pool, err := benchListen(b, network, address, transfer.Config{}).Register(make([]byte, benchLeaseSize))
	require.NoError(b, err)
	var blocks []transfer.Block
	for i, page := range rand.Perm(benchLeaseSize / benchPageSize) {
		blocks = append(blocks, transfer.Block{Local: page * benchPageSize, Remote: i * benchPageSize, Len: benchPageSize})
	}
	l, err := net.Listen("tcp", address)
	require.NoError(b, err)
	server := bench.Server{Failed: func(net.Addr, error) {}} // the owner reports failures
	go func() { _ = server.Serve(b.Context(), l) }()
	fmt.Println("listening on", l.Addr())

	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		ticket, err := transfer.ParseTicket(lines.Text())
		require.NoError(b, err)
		require.NoError(b, pool.Write(b.Context(), ticket, blocks...))
		fmt.Println("written")
		if state == benchIdle {
			continue
		}
		for err == nil {
			err = pool.Write(b.Context(), ticket, blocks...)
		}
		require.ErrorIs(b, err, transfer.ErrRevoked)
		fmt.Println("revoked")
	}
}
