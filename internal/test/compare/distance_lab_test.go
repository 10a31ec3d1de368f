//go:build lab

package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"runtime/pprof"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

var (
	rounds     = flag.Int("rounds", 3, "turns that each contender gets over a link")
	congestion = flag.String("congestion", "cubic", "the congestion control of TCP and of software iWARP")
	profiles   = flag.String("profiles", "", "write the profile of each end to `directory`")
)

const (
	// A turn lasts turnRoundTrips, of which TCP's slow start takes about ten, or minTurn.
	turnRoundTrips = 24
	minTurn        = 600 * time.Millisecond

	pausedReaders   = 70
	readBeforePause = 6 << 20
)

// BenchmarkLabDistance compares one stream's rate with TCP's over a link that has
// delay and no bottleneck. Both may have 4 MiB on their way.
func BenchmarkLabDistance(b *testing.B) {
	const ms = time.Millisecond
	for _, roundTrip := range []time.Duration{ms / 10, 2 * ms, 20 * ms, 40 * ms, 100 * ms, 300 * ms} {
		for _, size := range []int{64, 1 << 10, 4 << 10, 64 << 10, 1 << 20} {
			b.Run(fmt.Sprintf("%gms/%dB", float64(roundTrip)/float64(ms), size), func(b *testing.B) {
				if !enterFlows(b) {
					return
				}
				var flows []*flow
				for _, network := range []string{"tcp", "iwarp", "roce"} {
					flows = append(flows, startFlow(b, network, network, roundTrip))
				}
				compareFlows(b, size, flows)
			})
		}
	}
}

// BenchmarkLabPausedReaders compares a new stream's rate between two processes
// whose earlier streams have stopped reading with that between two fresh ones.
func BenchmarkLabPausedReaders(b *testing.B) {
	const roundTrip = 20 * time.Millisecond
	for _, network := range []string{"tcp", "iwarp", "roce"} {
		b.Run(network, func(b *testing.B) {
			if !enterFlows(b) {
				return
			}
			// Larger buffers would put all of the machine's TCP under memory pressure, in both flows.
			lab.Host.Run(b, "echo 4096 131072 %d >/proc/sys/net/ipv4/tcp_rmem", 6<<20)
			alone, beside := startFlow(b, "alone", network, roundTrip), startFlow(b, "beside", network, roundTrip)
			for range pausedReaders {
				beside.source.Send("65536 0")
				beside.sink.WaitFor("paused")
			}
			compareFlows(b, 64<<10, []*flow{alone, beside})
		})
	}
}

// enterFlows reports whether this process is the one that conducts the benchmark.
// In the process of a flow's end, it does that end's work.
func enterFlows(b *testing.B) bool {
	if role := lab.Role(); role != "" {
		runEnd(role)
		return false
	}
	flags := fmt.Sprintf("-rounds=%d -congestion=%s -profiles=%s", *rounds, *congestion, *profiles)
	if !lab.Isolate(b, lab.Args(flags)) {
		return false
	}
	// The send buffer alone limits TCP's window.
	lab.Host.Run(b, "cd /proc/sys/net/ipv4; echo 4096 16384 %d >tcp_wmem; echo 4096 131072 %d >tcp_rmem", 4<<20, 32<<20)
	return true
}

// A flow is a sending and a receiving process, with a link of their own.
type flow struct {
	name         string
	roundTrip    time.Duration
	source, sink *lab.Process
}

func startFlow(b *testing.B, name, network string, roundTrip time.Duration) *flow {
	link := lab.NewLink(b, lab.Shape{RoundTrip: roundTrip})
	settings := []lab.Option{
		lab.Env("NETWORK", network),
		lab.Env("ADDRESS", link.Far.String()+":7471"),
		lab.Args(fmt.Sprintf("-congestion=%s -profiles=%s", *congestion, *profiles)),
	}
	f := &flow{name: name, roundTrip: roundTrip}
	f.sink = lab.Host.Spawn(b, "sink", settings...)
	f.sink.WaitFor("listening")
	f.source = lab.Host.Spawn(b, "source", settings...)
	b.Cleanup(func() {
		for _, end := range []*lab.Process{f.source, f.sink} {
			end.CloseInput()
			end.Wait()
		}
	})
	return f
}

// turn opens a stream, and returns its bytes per second over the whole turn and over
// the second half.
func (f *flow) turn(b *testing.B, size int) (whole, steady float64) {
	length := max(turnRoundTrips*f.roundTrip, minTurn)
	f.source.Send(fmt.Sprint(size, " ", int64(length)))
	var halves [2]float64
	for i, text := range f.sink.WaitFor(`read (\d+) (\d+)`)[1:] {
		n, err := strconv.Atoi(text)
		require.NoError(b, err)
		halves[i] = float64(n)
	}
	f.source.WaitFor("ended")
	return (halves[0] + halves[1]) / length.Seconds(), 2 * halves[1] / length.Seconds()
}

// compareFlows gives the flows turns, and reports the medians of their steady rates
// and of each round's ratios to the first flow.
func compareFlows(b *testing.B, size int, flows []*flow) {
	figures := make(map[string][]float64)
	for round := range *rounds {
		whole, steady := make([]float64, len(flows)), make([]float64, len(flows))
		for turn := range flows {
			i := (turn + round) % len(flows)
			whole[i], steady[i] = flows[i].turn(b, size)
		}
		add := func(unit string, value float64) { figures[unit] = append(figures[unit], value) }
		add(flows[0].name+"-MB/s", steady[0]/1e6)
		for i := 1; i < len(flows); i++ {
			add(flows[i].name+"-steady", steady[i]/steady[0])
			add(flows[i].name+"-whole", whole[i]/whole[0])
		}
	}
	b.ReportMetric(0, "ns/op")
	for unit, values := range figures {
		b.ReportMetric(bench.Quantile(values, 0.5), unit)
	}
}

// runEnd is the sink or the source of a flow, until its input ends.
func runEnd(role string) {
	t := transport{Network: os.Getenv("NETWORK"), Congestion: *congestion}
	if *profiles != "" {
		check(pprof.StartCPUProfile(must(os.Create(fmt.Sprintf("%s/%s-%s.prof", *profiles, t.Network, role)))))
		defer pprof.StopCPUProfile()
	}
	address, commands := os.Getenv("ADDRESS"), bufio.NewScanner(os.Stdin)
	if role == "sink" {
		l := must(t.listenAt(address))
		fmt.Println("listening")
		go func() {
			for {
				go readTurn(must(l.Accept()))
			}
		}()
		commands.Scan()
		return
	}
	dial := (&conn.Dialer{Providers: t.providers()}).DialContext
	if t.Network == "tcp" {
		dial = (&net.Dialer{Control: bench.UseCongestionControl(t.Congestion)}).DialContext
	}
	for commands.Scan() {
		var size int
		var length time.Duration
		must(fmt.Sscan(commands.Text(), &size, &length))
		go writeTurn(must(dial(context.Background(), t.Network, address)), size, length)
	}
}

// writeTurn sends the turn's length, and then blocks until the sink ends the stream.
func writeTurn(c net.Conn, size int, length time.Duration) {
	err := binary.Write(c, binary.BigEndian, length)
	for block := make([]byte, size); err == nil; {
		_, err = c.Write(block)
	}
	abort(c)
	fmt.Println("ended")
}

// readTurn counts what arrives in each half of the turn. With a length of zero it
// reads a little and then leaves the stream open for good.
func readTurn(c net.Conn) {
	var length time.Duration
	check(binary.Read(c, binary.BigEndian, &length))
	if length == 0 {
		must(io.CopyN(io.Discard, c, readBeforePause))
		fmt.Println("paused")
		time.Sleep(time.Hour)
	}
	defer abort(c)
	var halves [2]int
	start, buf := time.Now(), make([]byte, 64<<10)
	for {
		n := must(c.Read(buf))
		half := time.Since(start) * 2 / length
		if half >= 2 {
			fmt.Println("read", halves[0], halves[1])
			return
		}
		halves[half] += n
	}
}

func abort(c net.Conn) {
	switch c := c.(type) {
	case *conn.Conn:
		c.Abort()
	case *net.TCPConn:
		_ = c.SetLinger(0) // it fails if the peer has reset the connection
		_ = c.Close()
	}
}
