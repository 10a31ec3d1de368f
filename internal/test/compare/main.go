//go:build linux

// Compare measures the software back ends beside TCP, UCX and libfabric, between
// processes on loopback. With -shm it measures shared memory beside TCP, a Unix socket
// and UCX. docs/performance.md has the method.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"runtime/pprof"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/command/bench"
)

func main() {
	log.SetFlags(0)
	// A server inherits the variable of its client, so its own comes first.
	if runAs(serverEnv, serve) || runAs(clientEnv, runClient) || runAs(idleEnv, runIdleClient) {
		return
	}
	var schedule bench.Schedule
	only, contenders := regexp.MustCompile(""), regexp.MustCompile("")
	flag.TextVar(only, "run", only, "measure only what matches this `regexp`")
	flag.IntVar(&schedule.Rounds, "rounds", 15, "turns that each contender gets")
	flag.DurationVar(&schedule.Each, "time", 100*time.Millisecond, "length of a turn")
	profile := flag.String("cpuprofile", "", "write this end's profile to `file`")
	shm := flag.Bool("shm", false, "measure shared memory")
	flag.TextVar(contenders, "contenders", contenders, "run only the contenders that match `regexp`")
	profiles := flag.String("profiles", "", "with -shm, write a profile of each end of each contender to `directory`")
	idleCount := flag.Int("idle", 10_000, "with -shm, the `number` of idle connections")
	flag.Parse()
	if schedule.Rounds < 1 || schedule.Each <= 0 || *idleCount < 1 {
		log.Fatal("-rounds, -time and -idle must be above zero")
	}
	if *shm {
		sameHostRun{schedule, only, contenders, *profiles, *idleCount}.run()
		return
	}
	if *profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(*profile))))
		defer pprof.StopCPUProfile()
	}

	for _, m := range measurements {
		m.contenders = slices.DeleteFunc(m.contenders, func(c contender) bool { return !contenders.MatchString(c.name) })
		if only.MatchString(m.name) && len(m.contenders) > 0 {
			check(bench.WriteTables(os.Stdout, m.run(schedule)))
		}
	}
	// A TCP connection takes a descriptor, so only RoCE is sure to reach the largest number.
	for _, c := range []struct {
		t transport
		n int
	}{{iWARP, 1000}, {iWARP, 10_000}, {roCE, 1000}, {roCE, 10_000}, {roCE, 100_000}} {
		if name := fmt.Sprintf("idle, %d on %s", c.n, c.t.Network); only.MatchString(name) {
			fmt.Printf("\n%s: %s\n", name, idle(c.t, c.n))
		}
	}
}

// runAs calls role if the environment has its settings, and reports whether it did.
func runAs(variable string, role func(settings string)) bool {
	settings, ok := os.LookupEnv(variable)
	if ok {
		role(settings)
	}
	return ok
}

// A measurement compares each contender with the first.
type measurement struct {
	name       string
	size       int
	contenders []contender
}

// A contender starts its processes on r, and returns its test.
type contender struct {
	name  string
	start func(r *rig, size int) bench.Test
}

func (m measurement) run(s bench.Schedule) []bench.Comparison {
	var r rig
	defer r.close()
	started := bench.Measurement{Name: m.name, Size: m.size}
	for _, c := range m.contenders {
		started.Contenders = append(started.Contenders, bench.Contender{Name: c.name, Test: c.start(&r, m.size)})
	}
	return must(s.Compare(context.Background(), []bench.Measurement{started}))
}

var (
	tcp     = transport{Network: "tcp", Congestion: "cubic"}
	iWARP   = transport{Network: "iwarp", Congestion: "cubic"}
	noCRC   = transport{Network: "iwarp", Congestion: "cubic", NoCRC: true}
	polling = transport{Network: "iwarp", Congestion: "cubic", BusyPoll: 100 * time.Microsecond}
	roCE    = transport{Network: "roce"}
	lossy   = transport{Network: "roce", Lossy: true}
	// This is for endpoints and transfers. Streams have sameHostNetworks.
	sharedMemory = transport{Network: "shm"}
	// These use the system's congestion control.
	netTCP        = transport{Network: "tcp"}
	plainDialer   = transport{Network: "tcp", PlainDialer: true}
	plainListener = transport{Network: "tcp", PlainListener: true}
	// UCX and libfabric use the system's congestion control, so beside them we do
	// too, pinned as they are.
	pollingAsPeers      = transport{Network: "iwarp", BusyPoll: 100 * time.Microsecond}
	pollingAsPeersNoCRC = transport{Network: "iwarp", BusyPoll: 100 * time.Microsecond, NoCRC: true}
)

var measurements = []measurement{
	{"round trip", 64, append(spinningAndParked(transport.roundTrip), polling.as("iwarp, polling", transport.roundTrip))},
	{"one request a millisecond", 64, spinningAndParked(transport.pacedRoundTrip)},
	{"round trip beside busy cores", 64, spinningAndParked(transport.loadedRoundTrip)},
	{"round trips of 8 connections", 64, spinningAndParked(concurrentRoundTrips(8))},
	{"round trips of 1000 connections", 64, spinningAndParked(concurrentRoundTrips(1000))},
	{"polled round trip", 64, []contender{
		{"ucx", ucxRoundTrip}, {"libfabric", libfabricRoundTrip}, {"iwarp", pinned(1, pollingAsPeers.roundTrip)},
	}},
	{"round trip on one core", 64, []contender{
		{"tcp", pinned(0, tcp.roundTrip)},
		{"iwarp", pinned(0, iWARP.roundTrip)},
		{"iwarp, polling", pinned(0, polling.roundTrip)},
	}},
	{"bulk", 64 << 10, []contender{
		{"tcp", tcp.bulk}, {"iwarp", iWARP.bulk}, {"iwarp, no CRC", noCRC.bulk}, {"iwarp, parked", iWARP.parked().bulk},
		{"roce", roCE.bulk}, {"roce, parked", roCE.parked().bulk},
	}},
	{"bulk", 1 << 20, []contender{
		{"tcp", tcp.bulk}, {"iwarp", iWARP.bulk}, {"iwarp, no CRC", noCRC.bulk}, {"iwarp, parked", iWARP.parked().bulk},
		{"iwarp, Reads", iWARP.reads},
	}},
	{"polled bulk", 64 << 10, []contender{{"ucx", ucxBulk}, {"iwarp, no CRC", pinned(1, pollingAsPeersNoCRC.bulk)}}},
	{"pipelined messages", 64, []contender{
		{"tcp, one write each", tcp.bulk}, {"iwarp, writes", iWARP.bulk}, {"iwarp, Sends", iWARP.sends},
	}},
	{"dial, accept and close", 0, []contender{{"tcp", tcp.dials}, {"iwarp", iWARP.dials}}},
	{"plain round trip", 64, besideNet(transport.roundTrip)},
	{"plain bulk", 64 << 10, besideNet(transport.bulk)},
	{"plain dial, request and close", 0, besideNet(transport.requests)},
	{"loss", 64 << 10, []contender{{"roce", roCE.bulk}, {"roce, 1% lost", lossy.bulk}}},
	{"senders into one socket", 64 << 10, []contender{{"roce, 1", roCE.crowd(1)}, {"roce, 64", roCE.crowd(64)}}},
	{"busy connections", 64 << 10, []contender{{"iwarp, 10", iWARP.crowd(10)}, {"iwarp, 1000", iWARP.crowd(1000)}}},
	{"busy TCP connections", 64 << 10, []contender{{"tcp, 10", tcp.crowd(10)}, {"tcp, 1000", tcp.crowd(1000)}}},
	{"transfers on iWARP", 1 << 20, []contender{
		{"endpoint", iWARP.writes},
		{"16 KiB pages", iWARP.pages(16<<10, 1)},
		{"16 KiB pages, 2 callers", iWARP.pages(16<<10, 2)},
	}},
	{"transfers on iWARP, same memory", 1 << 20, []contender{
		{"endpoint, 8 blocks", iWARP.distinctWrites},
		{"16 KiB pages", iWARP.pages(16<<10, 1)},
		{"16 KiB pages, 2 callers", iWARP.pages(16<<10, 2)},
	}},
	{"transfers on shared memory", 1 << 20, []contender{
		{"ucx", ucxShared("ucp_put_bw", 1, 50*time.Microsecond)},
		{"endpoint, 8 blocks", sharedMemory.distinctWrites},
		{"1 MiB blocks", sharedMemory.pages(1<<20, 1)},
		{"1 MiB blocks, 2 callers", sharedMemory.pages(1<<20, 2)},
	}},
}

// spinningAndParked compares TCP with the software back ends, by default and with spinning turned off.
func spinningAndParked(start func(transport, *rig, int) bench.Test) []contender {
	return []contender{
		tcp.as("tcp", start),
		iWARP.as("iwarp", start), iWARP.parked().as("iwarp, parked", start),
		roCE.as("roce", start), roCE.parked().as("roce, parked", start),
	}
}

// besideNet compares package net with package conn's plain connections at either end. Two
// ends of package conn would use RDMA.
func besideNet(start func(transport, *rig, int) bench.Test) []contender {
	return []contender{
		netTCP.as("net", start), plainDialer.as("conn dials", start), plainListener.as("conn listens", start),
	}
}

// as returns the contender that runs a workload on t.
func (t transport) as(name string, start func(transport, *rig, int) bench.Test) contender {
	return contender{name, func(r *rig, size int) bench.Test { return start(t, r, size) }}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}
