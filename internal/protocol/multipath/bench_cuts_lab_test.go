//go:build lab && linux

package multipath_test

import (
	"encoding/binary"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A traffic is a kind of use of a connection. Each end repeats its step, with a buffer of
// the given size. The client's step returns how long it was kept waiting.
type traffic struct {
	name   string
	size   int
	server func(net.Conn, []byte) error
	client func(net.Conn, []byte) (time.Duration, error)
	// idle means that nothing is sent from well before the cut until after it.
	idle bool
}

var traffics = []traffic{
	{name: "round_trips", size: 64, server: echoBlock, client: timeStep(exchangeBlock)},
	{name: "upload", size: 64 << 10, server: readBlock, client: timeStep(writeBlock)},
	{name: "download", size: 64 << 10, server: writeBlock, client: timeStep(readBlock)},
	{name: "trickle", size: 64, server: writeTime, client: readAge},
	{name: "after_idleness", size: 64, server: echoBlock, client: timeStep(exchangeBlock), idle: true},
}

func readBlock(c net.Conn, b []byte) error {
	_, err := io.ReadFull(c, b)
	return err
}

func writeBlock(c net.Conn, b []byte) error {
	_, err := c.Write(b)
	return err
}

func echoBlock(c net.Conn, b []byte) error {
	if err := readBlock(c, b); err != nil {
		return err
	}
	return writeBlock(c, b)
}

func exchangeBlock(c net.Conn, b []byte) error {
	if err := writeBlock(c, b); err != nil {
		return err
	}
	return readBlock(c, b)
}

func timeStep(step func(net.Conn, []byte) error) func(net.Conn, []byte) (time.Duration, error) {
	return func(c net.Conn, b []byte) (time.Duration, error) {
		return timed(func() error { return step(c, b) })
	}
}

// writeTime waits for 2 ms, and sends the time. The two ends share a clock.
func writeTime(c net.Conn, b []byte) error {
	time.Sleep(2 * time.Millisecond)
	binary.BigEndian.PutUint64(b, uint64(time.Now().UnixNano()))
	return writeBlock(c, b)
}

func readAge(c net.Conn, b []byte) (time.Duration, error) {
	err := readBlock(c, b)
	return time.Since(time.Unix(0, int64(binary.BigEndian.Uint64(b)))), err
}

// serveTraffic serves the traffic whose index each client sends first.
func serveTraffic(l net.Listener) {
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer c.Close()
			var index [1]byte
			err := echoBlock(c, index[:])
			for index[0] == noTraffic && err == nil {
				err = echoBlock(c, index[:])
			}
			if err != nil {
				return // the client reports failures
			}
			kind := traffics[index[0]]
			for block := make([]byte, kind.size); err == nil; {
				err = kind.server(c, block)
			}
		}()
	}
}

// noTraffic is an index that the server only sends back.
const noTraffic = 0xff

// dialTraffic returns a connection over both rails, whose server has begun traffics[index].
func (tb *testbed) dialTraffic(contender string, index int) net.Conn {
	c := tb.dialPort(contender, qos.Requirements{Survive: qos.Port}, tb.port+2, func(c net.Conn) error {
		return exchangeBlock(c, []byte{noTraffic})
	})
	require.NoError(tb, exchangeBlock(c, []byte{byte(index)}))
	return c
}

// A cutFunc cuts a machine's cable on one rail.
type cutFunc func(lab.Machine, testing.TB, lab.Rail) (mend func())

// BenchmarkSilentCuts cuts the rail in use under a connection, a new one each time, and
// reports the longest that the client was then kept waiting.
func BenchmarkSilentCuts(b *testing.B) {
	directions := map[string]cutFunc{
		"both_ways": lab.Machine.Cut, "to_server": lab.Machine.CutInbound, "to_client": lab.Machine.CutOutbound,
	}
	for index, kind := range traffics {
		b.Run(kind.name, func(b *testing.B) {
			for direction, cut := range directions {
				b.Run(direction, func(b *testing.B) {
					betweenNamespaces(b, false, [2]qos.Rate{}, func(tb *testbed) { tb.reportStalls(index, cut) })
				})
			}
		})
	}
}

func (tb *testbed) reportStalls(index int, cut cutFunc) {
	stalls := make(map[string][]float64)
	for range *cuts {
		for contender := range strings.SplitSeq(*only, ",") {
			stalls[contender] = append(stalls[contender], tb.stall(contender, index, cut).Seconds()*1000)
		}
	}
	for contender, all := range stalls {
		for name, q := range map[string]float64{"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1} {
			tb.report(bench.Quantile(all, q), contender, name, "ms")
		}
	}
}

func (tb *testbed) stall(contender string, index int, cut cutFunc) (longest time.Duration) {
	kind := traffics[index]
	c := tb.dialTraffic(contender, index)
	defer c.Close()
	require.NoError(tb, c.SetDeadline(time.Now().Add(20*time.Second)))
	rail := benchRails[0]
	// More than the buffers hold has to pass after the cut, so that it needs a failover.
	stepsAfterCut := 256
	if kind.size < 1<<10 {
		stepsAfterCut = 3
	}
	if rdma, ok := c.(*conn.Conn); ok {
		rail = railOf(rdma.Info().Path)
		defer rdma.Abort()
	}

	var isCut atomic.Bool
	ended := make(chan error, 1)
	run := func() {
		var err error
		for block := make([]byte, kind.size); stepsAfterCut > 0 && err == nil; {
			if isCut.Load() {
				stepsAfterCut--
			}
			var waited time.Duration
			waited, err = kind.client(c, block)
			longest = max(longest, waited)
		}
		ended <- err
	}
	if !kind.idle {
		go run()
	}
	time.Sleep(20 * time.Millisecond)
	mend := cut(tb.server, tb, rail)
	defer mend()
	isCut.Store(true)
	if kind.idle {
		run()
	}
	require.NoError(tb, <-ended, contender)
	return longest
}

// BenchmarkFalseAlarms counts the suspicions of paths that are never cut. The client's
// count includes those that the server raises.
func BenchmarkFalseAlarms(b *testing.B) {
	for index, kind := range traffics {
		b.Run(kind.name, func(b *testing.B) {
			betweenNamespaces(b, false, [2]qos.Rate{}, func(tb *testbed) {
				for contender := range strings.SplitSeq(*only, ",") {
					if contender != "mptcp" {
						tb.report(float64(tb.suspicions(contender, index)), contender, "alarms")
					}
				}
				tb.report(float64(*seconds), "seconds")
			})
		})
	}
}

func (tb *testbed) suspicions(contender string, index int) int {
	kind := traffics[index]
	c := tb.dialTraffic(contender, index).(*conn.Conn)
	defer c.Abort()
	block := make([]byte, kind.size)
	for start := time.Now(); time.Since(start) < time.Duration(*seconds)*time.Second; {
		_, err := kind.client(c, block)
		require.NoError(tb, err)
		if kind.idle {
			time.Sleep(50 * time.Millisecond)
		}
	}
	return total(c).Suspicions
}
