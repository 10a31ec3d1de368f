//go:build lab

// Package rsockets times how long librdmacm's rsockets take to connect, with their
// default settings. None of rdma-core's programs does, so the package has its own.
package rsockets

import (
	_ "embed"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

//go:embed program/connect.c
var source []byte

// A Pair is a dialing and an accepting process. They last for the whole test, so only
// their first run on a device has to open it and to grow the heap.
type Pair struct {
	tb               testing.TB
	dialer, acceptor *lab.Process
}

// Start compiles the program, and starts it on two guests.
func Start(tb testing.TB, dialer, acceptor lab.Machine) *Pair {
	tb.Helper()
	program := filepath.Join(lab.Dir(tb), "connect")
	require.NoError(tb, os.WriteFile(program+".c", source, 0o600))
	lab.Host.Run(tb, "gcc -O2 -Wall -Werror -pthread -o %[1]s %[1]s.c -lrdmacm -libverbs", program)
	return &Pair{
		tb:       tb,
		dialer:   dialer.Start(tb, "%s", dialer.Install(tb, program)),
		acceptor: acceptor.Start(tb, "%s", acceptor.Install(tb, program)),
	}
}

// Open opens count connections to addr, an IPv4 address of the acceptor, from the given
// number of threads. It closes them again, and returns how long the opening took.
func (p *Pair) Open(addr netip.AddrPort, count, threads int) time.Duration {
	p.tb.Helper()
	p.acceptor.Send(fmt.Sprintf("listen %v %d %d", addr.Addr(), addr.Port(), count))
	p.acceptor.WaitFor("^listening")
	p.dialer.Send(fmt.Sprintf("dial %v %d %d %d", addr.Addr(), addr.Port(), count, threads))
	elapsed, err := time.ParseDuration(p.dialer.WaitFor(`^opened in (\d+)`)[1] + "ns")
	require.NoError(p.tb, err)
	p.acceptor.Send("")
	p.acceptor.WaitFor("^finished")
	return elapsed
}
