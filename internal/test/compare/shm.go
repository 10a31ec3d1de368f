//go:build linux

package main

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/compare/samehost"
)

// This file compares shared memory with TCP, a Unix socket and UCX. Each contender has a
// client process of its own. So none is charged for another's timers or garbage, and one that
// is kept to one core knows that from its start.

// clientEnv holds the row and the network of a process that is such a client.
const clientEnv = "COMPARE_CLIENT"

var sameHostNetworks = []samehost.Network{samehost.TCP, samehost.Unix, samehost.SharedMemory}

// A row is one workload, for each of sameHostNetworks.
type row struct {
	name string
	size int
	// start runs in the client. If it is nil, the program grpccalls is the client.
	start   func(t transport, r *rig, size int) bench.Test
	oneCore bool
	// ucx, if not nil, is UCX's counterpart.
	ucx func(*rig, int) bench.Test
}

var rows = []row{
	{name: "round trip", size: 64, start: transport.roundTrip, ucx: ucxShared("tag_lat", 2, time.Microsecond)},
	{name: "writes", size: 64 << 10, start: transport.bulk, ucx: ucxShared("tag_bw", 1, 10*time.Microsecond)},
	{name: "writes", size: 1 << 20, start: transport.bulk, ucx: ucxShared("tag_bw", 1, 200*time.Microsecond)},
	{name: "one core, round trip", size: 64, start: transport.roundTrip, oneCore: true},
	{name: "one core, writes", size: 64 << 10, start: transport.bulk, oneCore: true},
	{name: "one request a millisecond", size: 64, start: transport.pacedRoundTrip},
	{name: "1000 busy, round trips", size: 64, start: concurrentRoundTrips(busyConnections)},
	{name: "1000 busy, writes", size: 64 << 10, start: transport.busyWrites},
	{name: "dial, accept and close", start: transport.dials},
	{name: "HTTP", size: 64, start: transport.httpCalls},
	{name: "HTTP", size: 1 << 20, start: transport.httpCalls},
	{name: "gRPC", size: 64},
	{name: "gRPC", size: 1 << 20},
}

func (w row) title() string { return bench.Comparison{Name: w.name, Size: w.size}.Title() }

// A sameHostRun is what the flags have asked for.
type sameHostRun struct {
	schedule         bench.Schedule
	only, contenders *regexp.Regexp
	profiles         string
	idle             int
}

func (s sameHostRun) run() {
	if s.profiles != "" {
		check(os.MkdirAll(s.profiles, 0o755))
	}
	for i, w := range rows {
		m := measurement{name: w.name, size: w.size}
		for _, network := range s.networks() {
			m.contenders = append(m.contenders, contender{string(network), s.client(i, network)})
		}
		if w.ucx != nil && s.contenders.MatchString("ucx") {
			m.contenders = append(m.contenders, contender{"ucx", w.ucx})
		}
		if s.only.MatchString(w.title()) && len(m.contenders) > 0 {
			comparisons := m.run(s.schedule)
			check(bench.WriteTables(os.Stdout, comparisons))
			printOtherRatios(comparisons[0])
		}
	}
	if title := fmt.Sprintf("%d idle", s.idle); s.only.MatchString(title) {
		s.compareIdle(title)
	}
}

func (s sameHostRun) networks() []samehost.Network {
	return slices.DeleteFunc(slices.Clone(sameHostNetworks), func(n samehost.Network) bool {
		return !s.contenders.MatchString(string(n))
	})
}

// printOtherRatios compares shared memory with the contenders that are not the baseline.
func printOtherRatios(c bench.Comparison) {
	ours := slices.IndexFunc(c.Results, func(r bench.Result) bool { return r.Name == string(samehost.SharedMemory) })
	for i, other := range c.Results {
		if ours < 0 || i == 0 || i == ours {
			continue
		}
		r := c.Against(i).Results[ours]
		what, ratio := "rate", r.Speed
		if r.Latency != nil {
			what, ratio = "time", 1/r.Speed
		}
		fmt.Printf("  shm ÷ %s: %s %.3g, cpu %.3g\n", other.Name, what, ratio, r.CPURatio)
	}
}

// client returns the function that starts the client of rows[i].
func (s sameHostRun) client(i int, network samehost.Network) func(*rig, int) bench.Test {
	return func(r *rig, size int) bench.Test {
		w, self := rows[i], must(os.Executable())
		cmd := exec.Command(self)
		switch {
		case w.start == nil:
			cmd = exec.Command(filepath.Join(filepath.Dir(self), "grpccalls"), string(network), strconv.Itoa(size))
		case w.oneCore:
			cmd = exec.Command("taskset", "-c", "0", self)
		}
		cmd.Env = append(s.environ(w.title(), network), fmt.Sprintf("%s=%d %s", clientEnv, i, network))
		c := must(samehost.Start(cmd))
		r.cleanup(func() { check(c.Close()) })
		return c.Test
	}
}

// environ returns the environment for both ends of one contender.
func (s sameHostRun) environ(title string, network samehost.Network) []string {
	if s.profiles == "" {
		return os.Environ()
	}
	name := strings.NewReplacer(", ", "-", " ", "-").Replace(title) + "." + string(network)
	return append(os.Environ(), samehost.ProfileEnv+"="+filepath.Join(s.profiles, name))
}

// runClient is the process that sameHostRun.client starts.
func runClient(settings string) {
	var i int
	var t transport
	must(fmt.Sscan(settings, &i, &t.SameHost))
	var r rig
	defer r.close()
	test := rows[i].start(t, &r, rows[i].size)
	check(samehost.StartProfile("client"))
	defer pprof.StopCPUProfile()
	check(samehost.RunTurns(test))
}

const busyConnections = 1000

func (t transport) busyWrites(r *rig, size int) bench.Test { return t.crowd(busyConnections)(r, size) }

// httpCalls posts size bytes over HTTP/1.1 on one connection, and gets them back.
func (t transport) httpCalls(r *rig, size int) bench.Test {
	s, body := r.serve(t, httpEcho), make([]byte, size)
	dial := t.dialing(s.address)
	client := http.Client{Transport: &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) { return dial() },
	}}
	r.cleanup(client.CloseIdleConnections)
	serverCPU := func() (time.Duration, error) { return s.report().CPU, nil }
	var reply bytes.Buffer
	return samehost.Calls(size, serverCPU, func() (int, error) {
		response, err := client.Post("http://localhost/", "application/octet-stream", bytes.NewReader(body))
		if err != nil {
			return 0, err
		}
		defer response.Body.Close()
		reply.Reset()
		_, err = reply.ReadFrom(response.Body)
		return reply.Len(), err
	})
}
