//go:build linux

package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/command/bench"
)

// A peer is another library's benchmark. Each polls, on a core of its own.
type peer struct {
	debianPackage string
	// The command lines take the port, the size and the number of operations.
	server, client string
	// column, from 0, has the microseconds of one transfer in the last line.
	column int
	// transfers make one operation, which takes about this long.
	transfers int
	takes     time.Duration
	// ucxTransports is the value of UCX_TLS.
	ucxTransports string
}

const (
	ucxServer = "ucx_perftest -c 0 -p %[1]d"
	ucxClient = "ucx_perftest 127.0.0.1 -c 1 -p %d -s %d -n %d -w 500 -f -v -t "
	pingpong  = "fi_pingpong -p tcp -e msg -d lo -S %[2]d -I %[3]d "
)

var (
	ucxRoundTrip       = peer{"ucx-utils", ucxServer, ucxClient + "tag_lat", 3, 2, 10 * time.Microsecond, "tcp"}.start
	ucxBulk            = peer{"ucx-utils", ucxServer, ucxClient + "tag_bw", 3, 1, 25 * time.Microsecond, "tcp"}.start
	libfabricRoundTrip = peer{
		"libfabric-bin",
		"taskset -c 0 " + pingpong + "-B %[1]d",
		"taskset -c 1 " + pingpong + "-P %[1]d 127.0.0.1",
		6, 2, 10 * time.Microsecond, "",
	}.start
)

// ucxShared runs one of UCX's tests over shared memory.
func ucxShared(test string, transfers int, takes time.Duration) func(*rig, int) bench.Test {
	return peer{"ucx-utils", ucxServer, ucxClient + test, 3, transfers, takes, "sm"}.start
}

func (p peer) start(_ *rig, size int) bench.Test {
	return func(d time.Duration) (bench.Sample, error) {
		s, err := p.run(size, max(int(d/p.takes), 1))
		if err != nil {
			err = fmt.Errorf("%w (it comes with Debian's %s)", err, p.debianPackage)
		}
		return s, err
	}
}

func (p peer) run(size, operations int) (bench.Sample, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	port := freePort()
	command := func(line string) *exec.Cmd {
		words := strings.Fields(fmt.Sprintf(line, port, size, operations))
		cmd := exec.CommandContext(ctx, words[0], words[1:]...)
		cmd.Env = append(os.Environ(), "UCX_TLS="+p.ucxTransports, "UCX_NET_DEVICES=lo")
		return cmd
	}
	server, client := command(p.server), command(p.client)
	if err := server.Start(); err != nil {
		return bench.Sample{}, err
	}
	for !listening(port) && ctx.Err() == nil {
		time.Sleep(5 * time.Millisecond)
	}
	out, err := client.Output()
	if err == nil {
		err = server.Wait()
	}
	lines := strings.Split(strings.TrimSpace(string(out)), "\n")
	columns := strings.Fields(strings.ReplaceAll(lines[len(lines)-1], ",", " "))
	if err != nil || len(columns) <= p.column {
		return bench.Sample{}, fmt.Errorf("%v printed %q: %w", client, out, err)
	}
	micros, err := strconv.ParseFloat(columns[p.column], 64)
	elapsed := time.Duration(micros * float64(time.Microsecond) * float64(p.transfers*operations))
	// Their processor time includes starting up, so it is capped at what two cores can supply.
	cpu := server.ProcessState.UserTime() + server.ProcessState.SystemTime()
	cpu += client.ProcessState.UserTime() + client.ProcessState.SystemTime()
	return bench.Sample{
		Operations: int64(operations),
		Bytes:      int64(operations * size),
		Elapsed:    elapsed,
		CPU:        min(cpu, 2*elapsed),
	}, err
}

func freePort() int {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	defer l.Close()
	return l.Addr().(*net.TCPAddr).Port
}

// listening checks without connecting, since a peer's server takes only one connection.
func listening(port int) bool {
	return strings.Contains(string(must(os.ReadFile("/proc/net/tcp"))), fmt.Sprintf(":%04X 00000000:0000 0A", port))
}
