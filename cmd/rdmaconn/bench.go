package main

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"time"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// The limits on a benchmark's length.
const (
	maxRounds   = 100
	maxTestTime = time.Minute
)

type benchCommand struct {
	connFlags
	listen     string
	json       bool
	mode       string
	size       int
	schedule   bench.Schedule
	noCRC      bool
	congestion string
	busyPoll   time.Duration
	udpBuffer  int
	attached   bool
	timeline   time.Duration

	endpoints      []*bench.Endpoint
	report         benchReport
	timelineReport timelineReport
}

type benchReport struct {
	Provider    string             `json:"provider,omitempty"`
	Local       string             `json:"local,omitempty"`
	Remote      string             `json:"remote,omitempty"`
	Rounds      int                `json:"rounds"`
	TestTime    time.Duration      `json:"test_ns"`
	Comparisons []bench.Comparison `json:"comparisons"`
	kindReport
	failure
}

func newBench() *cobra.Command {
	var b benchCommand
	cmd := &cobra.Command{
		Use:   "bench [ADDRESS | --listen ADDRESS]",
		Short: "Measure latency and throughput beside TCP's",
		Long: `bench measures latency and throughput beside TCP's.

With no address it starts a second process and measures over loopback. Between
hosts, run it with --listen on one and with that address on the other; the
listener also opens a random port for TCP and one for endpoints.

The modes write, read and send measure that operation of an Endpoint: one at a
time for the round trip, and pipelined for throughput. TCP makes one write for
each operation.

RDMA and TCP take turns, and figures are medians over the rounds. Spread is the
range of the middle half of the rounds, and cores counts both ends.

With --timeline it only writes, and shows the rate and the state of each path
after every --time, so that a failover can be watched.

The server is always rdmaconn bench. After an upgrade, TCP and endpoints go to
the address that the stream moved to. A connection that --plain-tcp has made
plain is measured as a stream, which shows what this library adds to TCP.`,
		Example: `  rdmaconn bench
  rdmaconn bench --network roce
  rdmaconn bench --listen :7471
  rdmaconn bench --mode read --json storage:7471
  rdmaconn bench --survive port --timeline 30s storage:7471`,
		Args: cobra.MaximumNArgs(1),
		RunE: b.run,
	}
	b.add(cmd)
	b.addListen(cmd, &b.listen)
	addChoice(cmd, &b.mode, "mode", "m", "what to measure: a net.Conn, or an operation of an Endpoint",
		"stream", "write", "read", "send")
	flags := cmd.Flags()
	flags.BoolVar(&b.json, "json", false, "print the results as JSON")
	flags.VarP((*byteCount)(&b.size), "size", "s",
		"`bytes` in one operation, such as 512 or 4KiB (default 64 for latency, 64 KiB and 1 MiB for throughput)")
	flags.IntVar(&b.schedule.Rounds, "rounds", 5, "number of turns that each test gets")
	flags.DurationVarP(&b.schedule.Each, "time", "t", 200*time.Millisecond, "length of one turn")
	flags.DurationVar(&b.timeline, "timeline", 0, "write for this long, and show the rate and the paths over time")
	flags.BoolVar(&b.noCRC, "no-crc", false, "turn off software iWARP's CRC, if both ends agree")
	flags.StringVar(&b.congestion, "congestion", "",
		"TCP congestion control `algorithm`, for TCP and software iWARP alike")
	flags.DurationVar(&b.busyPoll, "busy-poll", 0, "how long a blocked RDMA call spins before it sleeps")
	flags.Var((*byteCount)(&b.udpBuffer), "udp-buffer", "socket buffer that software RoCE asks for, in `bytes`")
	flags.BoolVar(&b.attached, attachedFlag, false, "stop listening when standard input ends")
	_ = flags.MarkHidden(attachedFlag) // this fails only for an unknown flag
	return cmd
}

func (b *benchCommand) run(cmd *cobra.Command, args []string) error {
	if err := b.validate(args); err != nil {
		return err
	}
	if b.listen != "" {
		return b.serve(cmd)
	}
	// The slices are not nil, so that JSON prints them as [] and not as null.
	b.report = benchReport{Rounds: b.schedule.Rounds, TestTime: b.schedule.Each, Comparisons: []bench.Comparison{}}
	b.timelineReport = timelineReport{Paths: []timelinePath{}, Intervals: []interval{}}
	err := b.measureAt(cmd, args)
	switch {
	case !b.json:
		return err
	case b.timeline > 0:
		return writeOutcome(cmd.OutOrStdout(), &b.timelineReport, err)
	default:
		return writeOutcome(cmd.OutOrStdout(), &b.report, err)
	}
}

func (b *benchCommand) validate(args []string) error {
	switch s := b.schedule; {
	case len(args) > 0 && b.listen != "":
		return usageError("give an address to dial or --listen, not both")
	case b.size < 0 || b.size > bench.MaxSize:
		return usageError(fmt.Sprintf("--size is from 1 to %d", bench.MaxSize))
	case s.Rounds < 1 || s.Rounds > maxRounds || s.Each < time.Millisecond || s.Each > maxTestTime:
		return usageError(fmt.Sprintf("--rounds is from 1 to %d, and --time from 1ms to %v", maxRounds, maxTestTime))
	case b.timeline < 0 || b.timeline > maxTimeline || (b.timeline > 0 && b.mode != "stream"):
		return usageError(fmt.Sprintf("--timeline is at most %v, and only for --mode stream", maxTimeline))
	}
	return nil
}

// measureAt measures against the address in args. Without one, it starts a server.
func (b *benchCommand) measureAt(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return b.measure(cmd, args[0])
	}
	address, stop, err := b.startServer(cmd)
	if err != nil {
		return err
	}
	defer stop()
	return b.measure(cmd, address)
}

// providers returns the system's providers with the flags applied.
func (b *benchCommand) providers(withSoftwareRoCE bool) []provider.Provider {
	var providers []provider.Provider
	for _, p := range conn.SystemProviders() {
		switch {
		case p.Backend() != provider.Software, p.Network() == "shm":
		case p.Network() == "iwarp":
			p = iwarp.Software(iwarp.Config{DisableCRC: b.noCRC, CongestionControl: b.congestion})
		case withSoftwareRoCE:
			p = roce.Software(roce.Config{SocketBuffer: b.udpBuffer})
		default:
			continue
		}
		providers = append(providers, p)
	}
	return providers
}

func (b *benchCommand) measure(cmd *cobra.Command, address string) error {
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	d := b.dialer()
	d.Providers = b.providers(true)
	d.BusyPoll = b.busyPoll
	c, err := d.DialStream(ctx, b.network, address)
	if err != nil {
		return err
	}
	defer closeOnCancel(ctx, c)()
	kind := kindOf(c.Info())
	kind.log(cmd)
	b.report.kindReport, b.timelineReport.kindReport = kind, kind
	if kind.Kind == kindPlain && b.mode != "stream" {
		return fmt.Errorf("--mode %s needs RDMA, and the connection is plain TCP", b.mode)
	}
	_ = c.SetDeadline(time.Now().Add(b.failureTimeout)) // if this fails, so does the next call
	ports, err := bench.AskPorts(c)
	if err != nil {
		return fmt.Errorf("is rdmaconn bench listening there? %w", err)
	}
	_ = c.SetDeadline(time.Time{})
	if b.timeline > 0 {
		return b.showTimeline(ctx, cmd.OutOrStdout(), c, &b.timelineReport)
	}

	b.report.Provider = providerName(c.Info())
	b.report.Local = c.LocalAddr().String()
	b.report.Remote = c.RemoteAddr().String()
	tcpDialer := net.Dialer{Timeout: b.failureTimeout, Control: bench.UseCongestionControl(b.congestion)}
	tcp, err := tcpDialer.DialContext(ctx, "tcp", withPort(serverAddr(c), ports.TCP))
	if err != nil {
		logf(cmd, "measuring without TCP: %v", err)
	} else {
		defer closeOnCancel(ctx, tcp)()
	}

	measurements := b.measurements(b.report.Provider, c, tcp)
	if op, ok := endpointModes[b.mode]; ok {
		defer b.closeEndpoints()
		d.Providers = []provider.Provider{c.Info().Path.Provider}
		endpointAddress := withPort(serverAddr(c), ports.Endpoint)
		measurements, err = b.endpointMeasurements(ctx, d, endpointAddress, op, tcp)
		if err != nil {
			return err
		}
	}
	return b.compare(ctx, cmd, measurements)
}

// serverAddr returns the address at which the server at the other end of c has its other
// ports. An upgraded stream was dialed through NAT or a proxy, which forwards only one port.
func serverAddr(c *conn.Conn) net.Addr {
	if info := c.Info(); info.Upgraded {
		return net.TCPAddrFromAddrPort(info.Path.Remote)
	}
	return c.RemoteAddr()
}

// compare runs the measurements and adds them to the report. It prints them as tables,
// unless JSON was asked for.
func (b *benchCommand) compare(ctx context.Context, cmd *cobra.Command, measurements []bench.Measurement) error {
	if isTerminal(cmd.ErrOrStderr()) {
		b.schedule.Progress = func(done, total int, next string) { showProgress(cmd.ErrOrStderr(), done, total, next) }
	}
	comparisons, err := b.schedule.Compare(ctx, measurements)
	if b.schedule.Progress != nil {
		fmt.Fprint(cmd.ErrOrStderr(), clearLine)
	}
	if err != nil {
		return err
	}
	report := &b.report
	report.Comparisons = comparisons
	if b.json {
		return nil
	}
	fmt.Fprintf(cmd.OutOrStdout(), "%s from %s to %s: medians of %d rounds of %v\n",
		report.Provider, report.Local, report.Remote, report.Rounds, report.TestTime)
	return bench.WriteTables(cmd.OutOrStdout(), report.Comparisons)
}

// A streamTest makes a test of blocks of one size on a stream.
type streamTest func(c net.Conn, size int) bench.Test

// versusTCP returns a measurement that compares rdma with baseline, run on tcp. If tcp is
// nil, it measures rdma alone.
func versusTCP(what string, size int, tcp net.Conn, baseline streamTest, rdma bench.Contender) bench.Measurement {
	m := bench.Measurement{Name: what, Size: size}
	if tcp != nil {
		m.Contenders = append(m.Contenders, bench.Contender{Name: "tcp", Test: baseline(tcp, size)})
	}
	m.Contenders = append(m.Contenders, rdma)
	return m
}

// measurements returns the stream tests, each of which compares c with tcp.
func (b *benchCommand) measurements(name string, c, tcp net.Conn) []bench.Measurement {
	both := func(what string, size int, test streamTest) bench.Measurement {
		return versusTCP(what, size, tcp, test, bench.Contender{Name: name, Test: test(c, size)})
	}
	all := []bench.Measurement{
		both("round trip", cmp.Or(b.size, 64), bench.RoundTrip),
		both("throughput", cmp.Or(b.size, 64<<10), bench.Bulk),
	}
	if b.size == 0 {
		all = append(all, both("throughput", 1<<20, bench.Bulk))
	}
	return all
}
