package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const maxPings = 1_000_000

type pingCommand struct {
	connFlags
	count    int
	interval time.Duration
	json     bool

	// mu guards the fields below during the dial, whose attempts report concurrently.
	mu     sync.Mutex
	out    io.Writer
	report pingReport
	dialed bool // the dial has returned, so stageDone must leave the report alone
}

type pingReport struct {
	Stages        []pingStage     `json:"stages"`
	Provider      string          `json:"provider,omitempty"`
	Local         string          `json:"local,omitempty"`
	Remote        string          `json:"remote,omitempty"`
	DialTime      time.Duration   `json:"dial_ns"`
	DetectionTime time.Duration   `json:"detection_ns"`
	RoundTrips    []time.Duration `json:"round_trips_ns"`
	kindReport
	failure
}

type pingStage struct {
	Provider string        `json:"provider,omitempty"`
	Stage    conn.Stage    `json:"stage"`
	Took     time.Duration `json:"took_ns"`
	Error    string        `json:"error,omitempty"`
}

func newPing() *cobra.Command {
	var p pingCommand
	cmd := &cobra.Command{
		Use:   "ping ADDRESS",
		Short: "Time each stage of connecting, then round trips",
		Long: `ping connects to a stream listener, shows each stage with its time, and then
times round trips.

The listener may be any program that uses this library or rsockets. It sees one
connection that sends nothing: the round trips are answered below it.

Towards an rsockets program on iWARP a round trip ends with TCP's acknowledgement,
which may be delayed by 40 ms. An iWARP adapter other than siw does not show that,
so there ping times only the connecting.

With --plain-tcp any TCP server will do. ping then says why the connection is
plain, and succeeds without round trips. With --upgrade it says whether the
stream moved, and times round trips on the path that it ended up on.`,
		Example: `  rdmaconn ping storage:7471
  rdmaconn ping --plain-tcp --upgrade storage:7471
  rdmaconn ping --network roce --count 100 --interval 10ms --json 10.0.0.5:7471`,
		Args: cobra.ExactArgs(1),
		RunE: p.run,
	}
	p.add(cmd)
	cmd.Flags().IntVarP(&p.count, "count", "c", 5, "number of round trips")
	cmd.Flags().DurationVarP(&p.interval, "interval", "i", 200*time.Millisecond, "time between round trips")
	cmd.Flags().BoolVar(&p.json, "json", false, "print the report as JSON")
	return cmd
}

func (p *pingCommand) run(cmd *cobra.Command, args []string) error {
	if p.count < 1 || p.count > maxPings || p.interval < 0 {
		return usageError(fmt.Sprintf("--count is from 1 to %d, and --interval is not negative", maxPings))
	}
	p.report = pingReport{Stages: []pingStage{}, RoundTrips: []time.Duration{}}
	p.out = cmd.OutOrStdout()
	if p.json {
		p.out = io.Discard
	}
	err := p.ping(cmd.Context(), args[0])
	if !p.json {
		return err
	}
	return writeOutcome(cmd.OutOrStdout(), &p.report, err)
}

func (p *pingCommand) printf(format string, args ...any) {
	fmt.Fprintln(p.out, printable(fmt.Sprintf(format, args...)))
}

func (p *pingCommand) ping(ctx context.Context, address string) error {
	d := p.dialer()
	d.Trace = &conn.Trace{StageDone: p.stageDone}
	start := time.Now()
	c, err := d.DialStream(ctx, p.network, address)
	p.mu.Lock()
	p.dialed = true
	p.report.DialTime = time.Since(start)
	p.mu.Unlock()
	if err != nil {
		return err
	}
	defer c.Close()

	info := c.Info()
	r := &p.report
	r.Provider = providerName(info)
	r.Local = c.LocalAddr().String()
	r.Remote = c.RemoteAddr().String()
	r.DetectionTime = info.DetectionTime
	r.kindReport = kindOf(info)
	p.printf("connected %s to %s over %s in %v", r.Local, r.Remote, describeCarrier(info), round(r.DialTime))
	if r.Kind != kindRDMA {
		p.printf("%s", r.describe())
	}
	if info.DetectionTime > 0 {
		p.printf("a dead peer is noticed within %v", round(info.DetectionTime))
	} else {
		p.printf("no bound is known on noticing a dead peer")
	}
	if r.Kind == kindPlain {
		p.printf("no round trips: over plain TCP only the server's application could answer them")
		return nil
	}
	return p.timeRoundTrips(ctx, c)
}

func (p *pingCommand) timeRoundTrips(ctx context.Context, c *conn.Conn) error {
	defer p.summarise()
	for i := range p.count {
		if i > 0 {
			select {
			case <-time.After(p.interval):
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		rtt, err := c.Ping(ctx)
		if errors.Is(err, errors.ErrUnsupported) {
			return fmt.Errorf("connected, but cannot time round trips: %w", err)
		}
		if err != nil {
			return err
		}
		p.report.RoundTrips = append(p.report.RoundTrips, rtt)
		p.printf("round trip %d: %v", i+1, round(rtt))
	}
	return nil
}

func (p *pingCommand) stageDone(step conn.Step, took time.Duration, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.dialed {
		return // this attempt lost to another, and finished after the dial
	}
	stage := pingStage{Stage: step.Stage, Took: took}
	if step.Provider != nil {
		stage.Provider = verbs.Name(step.Provider)
	}
	outcome := ""
	if staged, ok := errors.AsType[*conn.StageError](err); ok {
		stage.Error = staged.Err.Error()
		outcome = "  " + stage.Error
	}
	p.report.Stages = append(p.report.Stages, stage)
	p.printf("%-15s %-17s %9v%s", stage.Provider, stage.Stage, round(took), outcome)
}

func (p *pingCommand) summarise() {
	times := slices.Clone(p.report.RoundTrips) // Quantile sorts its argument
	if len(times) == 0 {
		return
	}
	p.printf("%d round trips: least %v, median %v, most %v", len(times),
		round(bench.Quantile(times, 0)), round(bench.Quantile(times, 0.5)), round(bench.Quantile(times, 1)))
}

// round rounds d to three significant digits.
func round(d time.Duration) time.Duration {
	unit := time.Duration(1)
	for unit*1000 <= d {
		unit *= 10
	}
	return d.Round(unit)
}
