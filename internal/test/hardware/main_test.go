//go:build linux && (hardware || lab)

package hardware

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// revision is set by the script that builds the suite.
var revision = "unknown"

const (
	exitFailed = 1
	exitUsage  = 2
)

func TestMain(m *testing.M) {
	switch args := os.Args[1:]; {
	case len(args) > 0 && strings.HasPrefix(args[0], "-test."):
		m.Run()
	case slices.Equal(args, []string{agentFlag}):
		serveRequests(os.Stdin, os.Stdout)
		os.Exit(0)
	default:
		os.Exit(command(args))
	}
}

// options are what the command line says.
type options struct {
	local, peer            netip.Addr
	network                string
	shell, login, program  string
	quick                  bool
	failureTimeout, length time.Duration
}

const usage = `usage: internal/test/hardware/run [FLAG...] LOCAL PEER

LOCAL is the IP address of an RDMA adapter of this host. PEER is that of another
host's, or of a second one here. It exits with 0 if no check failed.

`

func parse(args []string) (o options, err error) {
	flags := flag.NewFlagSet("run", flag.ExitOnError)
	flags.Usage = func() {
		fmt.Fprint(flags.Output(), usage)
		flags.PrintDefaults()
	}
	flags.StringVar(&o.shell, "shell", "ssh", "remote shell `command`, which is given a host and a line to run there")
	flags.StringVar(&o.login, "host", "", "the peer's `name` for the remote shell, such as me@node2 (default PEER)")
	flags.StringVar(&o.program, "program", self, "the build of this suite to send to the peer, a `file`")
	flags.StringVar(&o.network, "network", "", "ib, roce or iwarp, if several devices have the address")
	flags.BoolVar(&o.quick, "quick", false, "move little data, and leave out the suites that use one host")
	flags.DurationVar(&o.failureTimeout, "failure-timeout", 4*time.Second, "the library's setting when the peer is killed or paused")
	flags.DurationVar(&o.length, "limit", 30*time.Minute, "the longest that the whole run may take")
	_ = flags.Parse(args) // it exits

	switch {
	case flags.NArg() != 2:
		flags.Usage()
		return o, errors.New("give two addresses, after any flags")
	case !slices.Contains([]string{"", "ib", "roce", "iwarp"}, o.network):
		return o, fmt.Errorf("-network is ib, roce or iwarp, not %q", o.network)
	case o.failureTimeout < 100*time.Millisecond || o.failureTimeout > 30*time.Second:
		return o, errors.New("-failure-timeout is from 100ms to 30s")
	case o.length <= 0:
		return o, errors.New("-limit must be above zero")
	case strings.TrimSpace(o.shell) == "":
		return o, errors.New("-shell names no command")
	}
	for i, addr := range []*netip.Addr{&o.local, &o.peer} {
		*addr, err = netip.ParseAddr(flags.Arg(i))
		*addr = addr.Unmap()
		if err != nil || addr.IsUnspecified() || addr.IsMulticast() || addr.Zone() != "" {
			return o, fmt.Errorf("%q is not the IP address of one interface, without a port or a zone", flags.Arg(i))
		}
	}
	switch {
	case o.local.Is4() != o.peer.Is4():
		return o, errors.New("one address is IPv4, and the other IPv6")
	case !isLocal(o.local):
		return o, fmt.Errorf("%v is not an address of this host, which comes first", o.local)
	}
	o.login = cmp.Or(o.login, o.peer.String())
	return o, nil
}

func isLocal(addr netip.Addr) bool {
	all, _ := net.InterfaceAddrs() // on failure, only loopback counts as local
	return addr.IsLoopback() || slices.ContainsFunc(all, func(a net.Addr) bool {
		prefix, err := netip.ParsePrefix(a.String())
		return err == nil && prefix.Addr() == addr
	})
}

func command(args []string) (status int) {
	o, err := parse(args)
	if err != nil {
		fmt.Fprintln(os.Stderr, "run:", err)
		return exitUsage
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeoutCause(ctx, o.length, fmt.Errorf("the run reached its -limit of %v", o.length))
	defer cancel()

	s := suite{options: o, report: report{out: os.Stdout, began: time.Now()}}
	s.run(ctx)
	if !s.finish() {
		return exitFailed
	}
	return 0
}
