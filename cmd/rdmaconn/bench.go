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
	// unixAddress, if not empty, is where the server also listens on a Unix socket.
	unixAddress string

	// sameHost are the contenders that follow TCP and the report's provider.
	sameHost       []namedConn
	endpoints      []*bench.Endpoint
	report         benchReport
	timelineReport timelineReport
}

type benchReport struct {
	Provider    string            `json:"provider,omitempty"`
	Local       string            `json:"local,omitempty"`
	Remote      string            `json:"remote,omitempty"`
	Rounds      int               `json:"rounds"`
	TestTime    time.Duration     `json:"test_ns"`
	Comparisons []benchComparison `json:"comparisons"`
	// NoSharedMemory says why shared memory was not measured, though the server is on this host.
	NoSharedMemory string `json:"no_shared_memory,omitempty"`
	// Rails are those that carried the pages of --mode transfer.
	Rails []railShare `json:"rails,omitempty"`
	kindReport
	failure
}

func newBench() *cobra.Command {
	var b benchCommand
	cmd := &cobra.Command{
		Use:   "bench [ADDRESS | --listen ADDRESS]",
		Short: "Measure latency and throughput beside TCP's",
		Long: `bench measures latency and throughput beside TCP's.

With no address it starts a second process, and measures TCP, software iWARP, a
Unix socket and shared memory. Between hosts, run it with --listen on one and
with that address on the other; the listener also opens a random port for TCP
and one for endpoints. To an address of this host it adds shared memory, or says
why it cannot.

The modes write, read and send measure that operation of an Endpoint: one at a
time for the round trip, and pipelined for throughput. TCP makes one write for
each operation.

The mode transfer writes and reads batches of scattered pages with package
transfer, over every rail, and shows each rail's share. An operation is a page,
and TCP makes one write for each. The listener opens one more random port for it.

These four modes and --timeline use shared memory only with --network shm.

The contenders take turns, and figures are medians over the rounds. Spread is the
range of the middle half of the rounds. cpu/op is the processor time of one
operation. Both it and cores count both ends.

In JSON, each comparison's results are TCP's and the provider's. The Unix socket
and shared memory are beside them, in same_host.

With --timeline it only writes, and shows the rate and the state of each path
after every --time, so that a failover can be watched.

The server is always rdmaconn bench. After an upgrade, TCP and endpoints go to
the address that the stream moved to. A connection that --plain-tcp has made
plain is measured as a stream, which shows what this library adds to TCP.`,
		Example: `  rdmaconn bench
  rdmaconn bench --network roce
  rdmaconn bench --network shm --mode write
  rdmaconn bench --listen :7471
  rdmaconn bench --mode read --json storage:7471
  rdmaconn bench --mode transfer --size 64KiB storage:7471
  rdmaconn bench --survive port --timeline 30s storage:7471`,
		Args: cobra.MaximumNArgs(1),
		RunE: b.run,
	}
	b.add(cmd)
	b.addListen(cmd, &b.listen)
	addChoice(cmd, &b.mode, "mode", "m", "what to measure: a net.Conn, an operation of an Endpoint, or transfers",
		"stream", "write", "read", "send", transferMode)
	flags := cmd.Flags()
	flags.BoolVar(&b.json, "json", false, "print the results as JSON")
	flags.VarP((*byteCount)(&b.size), "size", "s",
		"`bytes` in one operation, such as 512 or 4KiB (default 64 for latency, 64 KiB and 1 MiB for throughput)")
	flags.IntVar(&b.schedule.Rounds, "rounds", 5, "number of turns that each test gets")
	flags.DurationVarP(&b.schedule.Each, "time", "t", 200*time.Millisecond,
		"length of one turn; the default shrinks when more than two take turns")
	flags.DurationVar(&b.timeline, "timeline", 0, "write for this long, and show the rate and the paths over time")
	flags.BoolVar(&b.noCRC, "no-crc", false, "turn off software iWARP's CRC, if both ends agree")
	flags.StringVar(&b.congestion, "congestion", "",
		"TCP congestion control `algorithm`, for TCP and software iWARP alike")
	flags.DurationVar(&b.busyPoll, "busy-poll", 0,
		"how long a blocked RDMA call spins before it sleeps; 0 is while that pays, and -1s never")
	flags.Var((*byteCount)(&b.udpBuffer), "udp-buffer", "socket buffer that software RoCE asks for, in `bytes`")
	flags.BoolVar(&b.attached, attachedFlag, false, "stop listening when standard input ends")
	flags.StringVar(&b.unixAddress, unixFlag, "", "listen on this Unix socket too")
	for _, name := range []string{attachedFlag, unixFlag} {
		_ = flags.MarkHidden(name) // this fails only for an unknown flag
	}
	return cmd
}

func (b *benchCommand) run(cmd *cobra.Command, args []string) error {
	if err := b.validate(cmd, args); err != nil {
		return err
	}
	if b.listen != "" {
		return b.serve(cmd)
	}
	// The slices are not nil, so that JSON prints them as [] and not as null.
	b.report = benchReport{Rounds: b.schedule.Rounds, TestTime: b.schedule.Each, Comparisons: []benchComparison{}}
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

func (b *benchCommand) validate(cmd *cobra.Command, args []string) error {
	switch s := b.schedule; {
	case len(args) > 0 && b.listen != "":
		return usageError("give an address to dial or --listen, not both")
	case b.size < 0 || b.size > bench.MaxSize:
		return usageError(fmt.Sprintf("--size is from 1 to %d", bench.MaxSize))
	case s.Rounds < 1 || s.Rounds > maxRounds || s.Each < time.Millisecond || s.Each > maxTestTime:
		return usageError(fmt.Sprintf("--rounds is from 1 to %d, and --time from 1ms to %v", maxRounds, maxTestTime))
	case b.timeline < 0 || b.timeline > maxTimeline || (b.timeline > 0 && b.mode != "stream"):
		return usageError(fmt.Sprintf("--timeline is at most %v, and only for --mode stream", maxTimeline))
	case b.mode == transferMode:
		return refuseForTransfers(cmd)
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
	for _, p := range b.sharedDir.apply(conn.SystemProviders()) {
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

// benchDialer returns a dialer with all the flags applied.
func (b *benchCommand) benchDialer() *conn.Dialer {
	d := b.dialer()
	d.Providers = b.providers(true)
	d.BusyPoll = b.busyPoll
	return d
}

func (b *benchCommand) measure(cmd *cobra.Command, address string) error {
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	c, shared, err := b.dialStreams(ctx, cmd, address)
	if err != nil {
		return err
	}
	defer closeOnCancel(ctx, c)()
	if unix := b.dialUnix(ctx, cmd); unix != nil {
		defer closeOnCancel(ctx, unix)()
		b.sameHost = append(b.sameHost, namedConn{"unix", unix})
	}
	if shared != nil {
		defer closeOnCancel(ctx, shared)()
		b.sameHost = append(b.sameHost, namedConn{providerName(shared.Info()), shared})
	}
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

	if b.mode == transferMode {
		return b.measureTransfers(ctx, cmd, c, tcp)
	}
	measurements := b.measurements(b.report.Provider, c, tcp)
	if op, ok := endpointModes[b.mode]; ok {
		defer b.closeEndpoints()
		d := b.benchDialer()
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
	if n := len(measurements[0].Contenders); n > 2 && !cmd.Flags().Changed("time") {
		// More contenders do not make the default run longer.
		b.schedule.Each = (b.schedule.Each * 2 / time.Duration(n)).Round(time.Millisecond)
		b.report.TestTime = b.schedule.Each
	}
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
	for _, c := range comparisons {
		report.Comparisons = append(report.Comparisons, splitSameHost(c, len(b.sameHost)))
	}
	if b.json {
		return nil
	}
	fmt.Fprintf(cmd.OutOrStdout(), "%s from %s to %s: medians of %d rounds of %v\n",
		report.Provider, report.Local, report.Remote, report.Rounds, report.TestTime)
	return bench.WriteTables(cmd.OutOrStdout(), comparisons)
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

// measurements returns the stream tests, each of which compares c and b.sameHost with tcp.
func (b *benchCommand) measurements(name string, c, tcp net.Conn) []bench.Measurement {
	onEach := func(what string, size int, test streamTest) bench.Measurement {
		m := versusTCP(what, size, tcp, test, bench.Contender{Name: name, Test: test(c, size)})
		for _, other := range b.sameHost {
			m.Contenders = append(m.Contenders, bench.Contender{Name: other.name, Test: test(other.Conn, size)})
		}
		return m
	}
	all := []bench.Measurement{
		onEach("round trip", cmp.Or(b.size, 64), bench.RoundTrip),
		onEach("throughput", cmp.Or(b.size, 64<<10), bench.Bulk),
	}
	if b.size == 0 {
		all = append(all, onEach("throughput", 1<<20, bench.Bulk))
	}
	return all
}
