//go:build lab

package conn_test

import (
	"bufio"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rsockets"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
)

var deviceRounds = flag.Int("device-rounds", 15, "the runs of each contender in BenchmarkLabDevice")

// setUpCount is how many connections are opened in one run. cmtime runs out of
// completion queues on siw at 48.
const setUpCount = 40

// heldCount includes the connection that opens the device before the clock starts.
const heldCount = setUpCount + 1

// A benchRequest tells the peer to serve one run, or else to hold heldCount connections.
type benchRequest struct {
	Addr netip.AddrPort
	Run  *rstream.Test
	// Bare makes those connections endpoints, with queues as small as cmtime's.
	Bare bool
}

func (o benchRequest) setup() conntest.Setup {
	s := labRXE.setup(o.Addr)
	if o.Addr.Addr().As4()[2] == byte(lab.SIW) {
		s = labSIW.setup(o.Addr)
	}
	if o.Run != nil && o.Run.Spin {
		s.Dialer.BusyPoll, s.Listen.BusyPoll = 100*time.Millisecond, 100*time.Millisecond
	}
	return s
}

func serveBenchRequests(b *testing.B) {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var request benchRequest
		require.NoError(b, json.Unmarshal(lines.Bytes(), &request))
		if request.Bare {
			holdEndpoints(b, request.setup())
			continue
		}
		l := request.setup().Listener(b)
		fmt.Println("listening")
		if request.Run != nil {
			c := conntest.Accept(b, l)
			_, err := request.Run.Server(c)
			require.NoError(b, err)
			require.NoError(b, c.Close())
		} else {
			var conns []net.Conn
			for range heldCount {
				conns = append(conns, conntest.Accept(b, l))
			}
			for _, c := range conns {
				conntest.RequireStream(b, c, nil)
				require.NoError(b, c.Close())
			}
		}
		require.NoError(b, l.Close())
		fmt.Println("finished")
	}
}

var bareEndpoint = conn.EndpointConfig{SendDepth: 1, ReceiveDepth: 1, MaxSegments: 1, DirectReceives: true}

func holdEndpoints(b *testing.B, s conntest.Setup) {
	l, err := s.Listen.ListenEndpoint(b.Context(), s.Network, s.Address)
	require.NoError(b, err)
	fmt.Println("listening")
	var g errgroup.Group
	for range heldCount {
		req, err := l.Next(b.Context())
		require.NoError(b, err)
		g.Go(func() error {
			e, err := req.Accept(b.Context(), bareEndpoint)
			if err != nil {
				return err
			}
			_, _ = e.Wait(b.Context(), make([]conn.Completion, 1)) // until the peer closes
			return e.Close()
		})
	}
	require.NoError(b, errors.Join(g.Wait(), l.Close()))
	fmt.Println("finished")
}

// A deviceComparison compares, from guest 2 to guest 1, rdma-core's programs with rdmaconn.
// Each run has a connection of its own.
type deviceComparison struct {
	b           *testing.B
	rail        lab.Rail
	here, there lab.Machine
	peer        *lab.Process
	rsockets    *rsockets.Pair
}

func (r deviceComparison) newAddr() netip.AddrPort {
	return netip.AddrPortFrom(r.there.Addr(r.rail), lab.Port(r.b))
}

func (r deviceComparison) request(request benchRequest) conntest.Setup {
	request.Addr = r.newAddr()
	line, err := json.Marshal(request)
	require.NoError(r.b, err)
	r.peer.Send(string(line))
	r.peer.WaitFor("^listening")
	return request.setup()
}

// runRstreams returns the time that one rstream takes for run with another.
func (r deviceComparison) runRstreams(run rstream.Test) (time.Duration, error) {
	addr := r.newAddr()
	server := r.there.Start(r.b, "%s", run.ServerCommand(addr))
	defer server.Kill()
	server.WaitFor("^name")
	client := r.here.Start(r.b, "%s", run.ClientCommand(addr))
	defer client.Kill()
	if err := server.Exit(15 * time.Second); err != nil {
		return 0, err
	}
	// On siw the client alone may hang. The server's time is then used, which can only favour rstream.
	if client.Exit(2*time.Second) != nil {
		return run.Elapsed(server.Output())
	}
	return run.Elapsed(client.Output())
}

func (r deviceComparison) streams(name string, run rstream.Test) bench.Measurement {
	sample := func(elapsed time.Duration, err error) (bench.Sample, error) {
		n := int64(run.Count * run.Iterations)
		return bench.Sample{Operations: n, Bytes: 2 * n * int64(run.Size), Elapsed: elapsed}, err
	}
	// On siw a pair of rstreams now and then hangs. Such a run is left out, which can only favour them.
	theirs := func(time.Duration) (bench.Sample, error) {
		elapsed, err := r.runRstreams(run)
		for tries := 1; err != nil && r.rail == lab.SIW && tries < 3; tries++ {
			elapsed, err = r.runRstreams(run)
		}
		return sample(elapsed, err)
	}
	ours := func(time.Duration) (bench.Sample, error) {
		s := r.request(benchRequest{Run: &run})
		c, err := s.Dialer.Dial(s.Network, s.Address)
		require.NoError(r.b, err)
		elapsed, err := run.Client(c)
		require.NoError(r.b, c.Close())
		r.peer.WaitFor("^finished")
		return sample(elapsed, err)
	}
	return bench.Measurement{Name: name, Contenders: []bench.Contender{{Name: "rstream", Test: theirs}, {Name: "ours", Test: ours}}}
}

var cmtimeStep = regexp.MustCompile(`(?m)^(create id|resolve addr|resolve route|create qp|connect) *: *([\d.]+)`)

// openBareQueuePairs runs cmtime, whose queue pairs hold one request each and have no memory.
func (r deviceComparison) openBareQueuePairs(time.Duration) (bench.Sample, error) {
	addr := r.newAddr()
	server := r.there.Start(r.b, "cmtime -b %v -p %d", addr.Addr(), addr.Port())
	defer server.Kill()
	r.there.WaitListening(r.b, addr.Port())
	steps := cmtimeStep.FindAllStringSubmatch(r.here.Run(r.b, "cmtime -s %v -p %d -c %d", addr.Addr(), addr.Port(), setUpCount), -1)
	require.Len(r.b, steps, 5)
	s := bench.Sample{Operations: setUpCount}
	for _, step := range steps {
		ms, err := strconv.ParseFloat(step[2], 64)
		require.NoError(r.b, err)
		s.Elapsed += time.Duration(ms * float64(time.Millisecond))
	}
	return s, nil
}

// openRsockets opens setUpCount rsockets, from as many threads as there are dialers.
func (r deviceComparison) openRsockets(dialers int) bench.Test {
	return func(time.Duration) (bench.Sample, error) {
		elapsed := r.rsockets.Open(r.newAddr(), setUpCount, dialers)
		return bench.Sample{Operations: setUpCount, Elapsed: elapsed}, nil
	}
}

// openOurs is like openRsockets, for streams or, if bare is set, for endpoints.
func (r deviceComparison) openOurs(dialers int, bare bool) bench.Test {
	return func(time.Duration) (bench.Sample, error) {
		s := r.request(benchRequest{Bare: bare})
		dial := func() (io.Closer, error) {
			if bare {
				return s.Dialer.DialEndpoint(r.b.Context(), s.Network, s.Address, bareEndpoint)
			}
			return s.Dialer.Dial(s.Network, s.Address)
		}
		// The other programs have opened the device before they start their clocks.
		warmUp, err := dial()
		require.NoError(r.b, err)

		var g errgroup.Group
		conns, began := make([]io.Closer, setUpCount), time.Now()
		for first := range dialers {
			g.Go(func() (err error) {
				for i := first; i < len(conns) && err == nil; i += dialers {
					conns[i], err = dial()
				}
				return err
			})
		}
		require.NoError(r.b, g.Wait())
		elapsed := time.Since(began)
		require.NoError(r.b, warmUp.Close())
		for _, c := range conns {
			require.NoError(r.b, c.Close())
		}
		r.peer.WaitFor("^finished")
		return bench.Sample{Operations: setUpCount, Elapsed: elapsed}, nil
	}
}

// streamSetUp compares opening streams with opening rsockets, which is the same work.
func (r deviceComparison) streamSetUp(name string, dialers int) bench.Measurement {
	return bench.Measurement{Name: name, Contenders: []bench.Contender{
		{Name: "rsockets", Test: r.openRsockets(dialers)},
		{Name: "ours", Test: r.openOurs(dialers, false)},
	}}
}

// bareSetUp compares opening streams, and endpoints, with opening bare queue pairs.
func (r deviceComparison) bareSetUp() bench.Measurement {
	return bench.Measurement{Name: "BareSetUp", Contenders: []bench.Contender{
		{Name: "cmtime", Test: r.openBareQueuePairs},
		{Name: "ours", Test: r.openOurs(setUpCount, false)},
		{Name: "endpoints", Test: r.openOurs(setUpCount, true)},
	}}
}

// BenchmarkLabDevice reports the medians of interleaved runs under emulation. A
// ratio is our rate over theirs, so for a round trip it is the inverse of the
// ratio of times.
//
//	internal/test/lab/run ./conn -run '^$' -bench LabDevice -benchtime 1x -timeout 30m
func BenchmarkLabDevice(b *testing.B) {
	if lab.Role() == "peer" {
		serveBenchRequests(b)
		return
	}
	here, there := lab.Guest(b, 2), lab.Guest(b, 1)
	if !here.Enter(b, lab.Env("ROUNDS", *deviceRounds)) {
		return
	}
	rounds, err := strconv.Atoi(os.Getenv("ROUNDS"))
	require.NoError(b, err)
	peer := there.Spawn(b, "peer")
	theirs := rsockets.Start(b, here, there)
	for _, device := range labDevices {
		r := deviceComparison{b, device.rail, here, there, peer, theirs}
		for _, m := range []bench.Measurement{
			r.streams("RoundTrip", rstream.Test{Size: 64, Count: 1, Iterations: 1000}),
			r.streams("PolledRoundTrip", rstream.Test{Size: 64, Count: 1, Iterations: 1000, Spin: true}),
			r.streams("Bulk", rstream.Test{Size: 64 << 10, Count: 256, Iterations: 1}),
			r.streamSetUp("SetUpAtOnce", setUpCount),
			r.streamSetUp("SetUpInTurn", 1),
			r.bareSetUp(),
		} {
			b.Run(device.name+"-"+m.Name, func(b *testing.B) {
				compared, err := bench.Schedule{Rounds: rounds}.Compare(b.Context(), []bench.Measurement{m})
				require.NoError(b, err)
				for _, result := range compared[0].Results {
					b.ReportMetric(result.OperationsPerSecond, result.Name+"-op/s")
					b.ReportMetric(result.Spread, result.Name+"-spread")
					b.ReportMetric(result.Speed, result.Name+"-ratio")
				}
				b.ReportMetric(0, "ns/op")
			})
		}
	}
}
