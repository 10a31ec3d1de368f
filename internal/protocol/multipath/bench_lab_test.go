//go:build lab && linux

package multipath_test

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/qos"
)

// These benchmarks run between two network namespaces, with default settings, and
// give Linux's Multipath TCP its turns in the same run:
//
//	internal/test/lab/run -n 0 ./internal/protocol/multipath -run '^$' -bench Standby -benchtime 1x

var (
	cuts    = flag.Int("cuts", 100, "number of cuts for each contender in BenchmarkSilentCuts")
	seconds = flag.Int("seconds", 60, "time for each contender in BenchmarkFalseAlarms")
	rounds  = flag.Int("rounds", 9, "number of turns for each contender in the other benchmarks")
	only    = flag.String("contenders", "mptcp,iwarp,roce", "the contenders; name only one when profiling")
	backup  = flag.Bool("mptcp-backup", true, "keep Multipath TCP's second subflow as a standby, unless striping")

	benchRails = []lab.Rail{lab.RXE1, lab.RXE2}
)

// A testbed is a client's view of the server's namespace.
type testbed struct {
	*testing.B
	server lab.Machine
	addrs  [2]netip.Addr
	port   uint16 // for package bench; serveTraffic is two ports higher
}

// betweenNamespaces runs client in a namespace of its own, with a server in another.
// Both ends send on each rail at no more than its rate, unless that is zero.
func betweenNamespaces(b *testing.B, stripe bool, rates [2]qos.Rate, client func(*testbed)) {
	number := func(name string) int {
		n, err := strconv.Atoi(os.Getenv(name))
		require.NoError(b, err)
		return n
	}
	if role := lab.Role(); role != "" {
		*cuts, *seconds, *rounds = number("CUTS"), number("DURATION"), number("ROUNDS")
		*only = os.Getenv("CONTENDERS")
		tb := &testbed{B: b, port: uint16(number("PORT"))}
		tb.server = lab.Numbered(number("SERVER"))
		tb.addrs = [2]netip.Addr{tb.server.Addr(benchRails[0]), tb.server.Addr(benchRails[1])}
		if role == "server" {
			tb.serve()
		} else {
			client(tb)
		}
		return
	}

	near, far := lab.Namespace(b), lab.Namespace(b)
	for _, m := range []lab.Machine{near, far} {
		m.Run(b, "ip mptcp limits set subflows 2 add_addr_accepted 2")
		for i, rate := range rates {
			if rate > 0 {
				m.Limit(b, benchRails[i], int64(rate))
			}
		}
	}
	use := "backup"
	if stripe || !*backup {
		use = ""
	}
	far.Run(b, "ip mptcp endpoint add %v dev %s signal %s", far.Addr(benchRails[1]), benchRails[1].Interface(), use)
	settings := []lab.Option{
		lab.Env("PORT", lab.Port(b)), lab.Env("SERVER", far.Number()), lab.Env("CUTS", *cuts), lab.Env("ROUNDS", *rounds),
		lab.Env("DURATION", *seconds), lab.Env("CONTENDERS", *only),
	}
	server := far.Spawn(b, "server", settings...)
	server.WaitFor("listening")
	p := near.Spawn(b, "client", settings...)
	require.NoError(b, p.Exit(time.Hour))
	for line := range strings.Lines(p.Output()) {
		if figure, ok := strings.CutPrefix(line, "figure "); ok {
			var value float64
			var unit string
			_, err := fmt.Sscan(figure, &value, &unit)
			require.NoError(b, err)
			b.ReportMetric(value, unit)
		}
	}
	b.ReportMetric(0, "ns/op")
}

func (tb *testbed) report(value float64, unit ...string) {
	fmt.Printf("\nfigure %f %s\n", value, strings.Join(unit, "-"))
}

func (tb *testbed) serve() {
	rdma, tcp := tb.listen(tb.port + 2)
	go serveTraffic(rdma)
	go serveTraffic(tcp)
	rdma, tcp = tb.listen(tb.port)
	fmt.Println("listening")
	server := bench.Server{Failed: func(net.Addr, error) {}} // the client reports failures
	go func() { _ = server.Serve(context.Background(), tcp) }()
	require.NoError(tb, server.Serve(context.Background(), rdma))
}

// listen listens for RDMA on port, and for TCP on the next.
func (tb *testbed) listen(port uint16) (rdma, tcp net.Listener) {
	lc := conn.ListenConfig{SoftwareRoCE: true, Advertise: conn.Advertise{Only: railPrefixes(tb.server, benchRails...)}}
	rdma, err := lc.Listen(tb.Context(), "rdma", fmt.Sprint("0.0.0.0:", port))
	require.NoError(tb, err)
	var tcpConfig net.ListenConfig
	tcpConfig.SetMultipathTCP(true)
	tcp, err = tcpConfig.Listen(tb.Context(), "tcp4", fmt.Sprint(":", port+1))
	require.NoError(tb, err)
	return rdma, tcp
}

// dial connects a contender on the first rail alone if need is zero, and otherwise
// on both.
func (tb *testbed) dial(contender string, need qos.Requirements) net.Conn {
	return tb.dialPort(contender, need, tb.port, func(c net.Conn) error {
		_, err := bench.AskPorts(c)
		return err
	})
}

// dialPort is dial for the server at port, to which greet sends something harmless.
func (tb *testbed) dialPort(contender string, need qos.Requirements, port uint16, greet func(net.Conn) error) net.Conn {
	several := need != qos.Requirements{}
	if contender == "mptcp" {
		var d net.Dialer
		d.SetMultipathTCP(several)
		c, err := d.Dial("tcp", netip.AddrPortFrom(tb.addrs[0], port+1).String())
		require.NoError(tb, err)
		// The second subflow follows the first data.
		for start := time.Now(); several && subflows(tb, c) < 2; time.Sleep(time.Millisecond) {
			require.Less(tb, time.Since(start), 5*time.Second, "Multipath TCP made no second subflow")
			require.NoError(tb, greet(c))
		}
		return c
	}
	var d conn.Dialer
	if several {
		d.Paths = pathsel.Require(need)
	}
	c, err := d.Dial(contender, netip.AddrPortFrom(tb.addrs[0], port).String())
	require.NoError(tb, err)
	require.Equal(tb, several, c.(*conn.Conn).Info().Redundant)
	return c
}

var workloads = map[string]func(net.Conn) bench.Test{
	"64B_round_trips": func(c net.Conn) bench.Test { return bench.RoundTrip(c, 64) },
	"64KiB_writes":    func(c net.Conn) bench.Test { return bench.Bulk(c, 64<<10) },
}

// compare reports each contender's speed with need, over that on the first rail alone.
func (tb *testbed) compare(need qos.Requirements, turn time.Duration, workload func(net.Conn) bench.Test) {
	var all []bench.Measurement
	for contender := range strings.SplitSeq(*only, ",") {
		one, both := tb.dial(contender, qos.Requirements{}), tb.dial(contender, need)
		defer one.Close()
		defer both.Close()
		all = append(all, bench.Measurement{
			Name: contender, Contenders: []bench.Contender{{Test: workload(one)}, {Test: workload(both)}},
		})
	}
	comparisons, err := bench.Schedule{Rounds: *rounds, Each: turn}.Compare(tb.Context(), all)
	require.NoError(tb, err)
	for _, c := range comparisons {
		one, both := c.Results[0], c.Results[1]
		if both.Latency != nil {
			tb.report(1/both.Speed, c.Name, "time/one")
			tb.report(1e6/both.OperationsPerSecond, c.Name, "µs")
		} else {
			tb.report(both.Speed, c.Name, "rate/one")
			tb.report(both.BytesPerSecond/1e6, c.Name, "MB/s")
		}
		tb.report(both.Cores/both.OperationsPerSecond/(one.Cores/one.OperationsPerSecond), c.Name, "cpu/one")
	}
}

// BenchmarkStandby compares a connection that has a standby with one that has none.
func BenchmarkStandby(b *testing.B) {
	run := func(name string, workload func(net.Conn) bench.Test) {
		b.Run(name, func(b *testing.B) {
			betweenNamespaces(b, false, [2]qos.Rate{}, func(tb *testbed) {
				tb.compare(qos.Requirements{Survive: qos.Port}, 200*time.Millisecond, workload)
			})
		})
	}
	for name, workload := range workloads {
		run(name, workload)
	}
	run("1MiB_writes", func(c net.Conn) bench.Test { return bench.Bulk(c, 1<<20) })
}

// BenchmarkStriping compares two rate-limited links with the faster of them.
func BenchmarkStriping(b *testing.B) {
	for name, rates := range map[string][2]qos.Rate{"1to1": {qos.Gbps, qos.Gbps}, "4to1": {qos.Gbps, qos.Gbps / 4}} {
		b.Run(name, func(b *testing.B) {
			betweenNamespaces(b, true, rates, func(tb *testbed) {
				tb.compare(qos.Requirements{Prefer: qos.Preferences{Stripe: true}}, 500*time.Millisecond, workloads["64KiB_writes"])
			})
		})
	}
}

// subflows returns the number of c's established subflows.
func subflows(tb testing.TB, c net.Conn) int {
	raw, err := c.(*net.TCPConn).SyscallConn()
	require.NoError(tb, err)
	// MPTCP_TCPINFO fills a struct mptcp_subflow_data, and then a struct tcp_info,
	// cut to size_user bytes, for each subflow. That begins with the state.
	const solMPTCP, mptcpTCPInfo, established = 284, 2, 1
	data := struct {
		size, count, sizeKernel, sizeUser uint32
		states                            [8]uint8
	}{size: 16, sizeUser: 1}
	length, errno := uint32(unsafe.Sizeof(data)), syscall.Errno(0)
	require.NoError(tb, raw.Control(func(fd uintptr) {
		_, _, errno = syscall.Syscall6(syscall.SYS_GETSOCKOPT, fd, solMPTCP, mptcpTCPInfo,
			uintptr(unsafe.Pointer(&data)), uintptr(unsafe.Pointer(&length)), 0)
	}))
	require.Zero(tb, errno, "the connection is not Multipath TCP")
	return bytes.Count(data.states[:], []byte{established})
}
