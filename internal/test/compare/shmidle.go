//go:build linux

package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"runtime/pprof"
	"strconv"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/compare/samehost"
)

// idleEnv holds the network, the number of connections and the time to watch them, for a
// process that is their client.
const idleEnv = "COMPARE_IDLE"

// idleLine is the format of a line of the table of idle connections.
const idleLine = "%-16s%8s%8s%8s%13s%8s%8s%20s%14s\n"

func (s sameHostRun) compareIdle(title string) {
	fmt.Printf("\n"+idleLine,
		title, "client", "server", "shared", "page tables", "sum", "slab", "of a core", "more threads")
	for _, network := range s.networks() {
		cmd := exec.Command(must(os.Executable()))
		settings := fmt.Sprintf("%s=%s %d %d", idleEnv, network, s.idle, 50*s.schedule.Each)
		cmd.Env, cmd.Stdout, cmd.Stderr = append(s.environ(title, network), settings), os.Stdout, os.Stderr
		check(cmd.Run())
	}
	fmt.Println("  Memory is in KiB for each connection. The sum has both ends. Slab is the whole host's growth.")
}

// A usage is what the two ends hold. Memory is in KiB.
type usage struct {
	client, server, shared, pageTables, slab float64
	clientThreads, serverThreads             float64
}

func usageWith(s *server) usage {
	const self = "/proc/self/status"
	return usage{
		client:        procField(self, "RssAnon"),
		server:        s.status("RssAnon"),
		shared:        float64(sharedBytes()) / 1024,
		pageTables:    procField(self, "VmPTE") + s.status("VmPTE"),
		slab:          procField("/proc/meminfo", "Slab"),
		clientThreads: procField(self, "Threads"),
		serverThreads: s.status("Threads"),
	}
}

var sharedMapping = regexp.MustCompile(`(?m)^(\w+)-(\w+) .*/memfd:`)

// sharedBytes returns the memory behind this process's mappings of memfds. Unlike the resident
// size, it includes the pages that only the peer has touched.
func sharedBytes() (total int) {
	pageSize := os.Getpagesize()
	for _, m := range sharedMapping.FindAllStringSubmatch(string(must(os.ReadFile("/proc/self/maps"))), -1) {
		start, end := must(strconv.ParseUint(m[1], 16, 64)), must(strconv.ParseUint(m[2], 16, 64))
		for _, page := range residency(uintptr(start), int(end-start)) {
			total += int(page&1) * pageSize
		}
	}
	return total
}

// residency returns a byte for each page of a mapping, whose lowest bit says that it is in memory.
func residency(start uintptr, size int) []byte {
	pages := make([]byte, size/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, start, uintptr(size), uintptr(unsafe.Pointer(&pages[0])))
	if errno != 0 {
		check(os.NewSyscallError("mincore", errno))
	}
	return pages
}

// runIdleClient prints one line of the table. Both ends have a blocked read on each
// connection. Nothing tells their garbage collectors to run.
func runIdleClient(settings string) {
	var t transport
	var n int
	var watch time.Duration
	must(fmt.Sscan(settings, &t.SameHost, &n, &watch))
	var r rig
	defer r.close()
	s := r.serve(t, smallEcho)
	before := usageWith(s)
	for _, c := range r.usedConnections(t.dialing(s.address), n) {
		go func() { _, _ = io.ReadFull(c, make([]byte, 1)) }() // it ends when c is closed
	}
	time.Sleep(idleSettleTime)

	check(samehost.StartProfile("client"))
	serverCPU, clientCPU := s.report().CPU, bench.CPUTime()
	time.Sleep(watch)
	clientCPU, serverCPU = bench.CPUTime()-clientCPU, s.report().CPU-serverCPU
	pprof.StopCPUProfile()

	after := usageWith(s)
	client, server := after.client-before.client, after.server-before.server
	shared, pageTables := after.shared-before.shared, after.pageTables-before.pageTables
	each := func(kib float64) string { return fmt.Sprintf("%.1f", kib/float64(n)) }
	fmt.Printf(idleLine, "  "+t.SameHost,
		each(client), each(server), each(shared), each(pageTables), each(client+server+shared+pageTables),
		each(after.slab-before.slab),
		fmt.Sprintf("%.2f%% + %.2f%%", 100*clientCPU.Seconds()/watch.Seconds(), 100*serverCPU.Seconds()/watch.Seconds()),
		fmt.Sprintf("%.0f + %.0f", after.clientThreads-before.clientThreads, after.serverThreads-before.serverThreads),
	)
}
