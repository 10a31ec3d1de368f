//go:build lab && linux

package ibfabric

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// A Shared is a subnet that runs on the lab's host, and that every machine of the lab
// can use. Its value is a directory that they all see.
type Shared string

// Share starts a subnet that lasts until the test ends.
func Share(tb testing.TB) Shared {
	tb.Helper()
	dir := lab.Dir(tb)
	require.NoError(tb, os.CopyFS(dir, files))
	require.NoError(tb, os.Chmod(filepath.Join(dir, "ibfabric"), 0o755))
	subnet := lab.Host.Start(tb, "cd %s && TMPDIR=$PWD bash ibfabric share environment", lab.Quote(dir))
	lab.Host.Run(tb, "cd %s && gcc -Wall -Werror -o relay/relay relay/relay.c -libumad", lab.Quote(dir))
	subnet.WaitFor("subnet up")
	return Shared(dir)
}

// line returns the line of bash that runs the script with the given words.
func (s Shared) line(format string, args ...any) string {
	return fmt.Sprintf("cd %s && . ./environment && bash ibfabric %s", lab.Quote(string(s)), fmt.Sprintf(format, args...))
}

// Tool runs a program of infiniband-diags, with its arguments, on a host that tests
// leave alone, and returns its output.
func (s Shared) Tool(tb testing.TB, format string, args ...any) string {
	tb.Helper()
	return lab.Host.Run(tb, "%s", s.line("on h3 "+format, args...))
}

// Sysfs returns a directory that has what /sys/class/infiniband/DEVICE/ports/1 would
// on a host.
func (s Shared) Sysfs(tb testing.TB, host string) string {
	tb.Helper()
	lab.Host.Run(tb, "%s", s.line("sysfs %s %[1]s", host))
	return filepath.Join(string(s), host, "infiniband", Device, "ports/1")
}

// Relay starts relay/relay.c on a host, at one of the addresses of the lab's host, and
// returns where it listens.
func (s Shared) Relay(tb testing.TB, host string, addr netip.Addr) netip.AddrPort {
	tb.Helper()
	relay := lab.Host.Start(tb, "export SIM_SET_ISSM=1; %s", s.line("on %s relay/relay %v", host, addr))
	return netip.MustParseAddrPort(addr.String() + ":" + relay.WaitFor(`relaying on port (\d+)\n`)[1])
}
