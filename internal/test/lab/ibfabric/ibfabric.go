//go:build lab && linux

// Package ibfabric runs tests on a host of a simulated InfiniBand subnet (ibsim)
// that a real OpenSM manages. Only management datagrams are simulated: there are
// no verbs, IP addresses or data. A [Shared] subnet serves the guests, where package
// adapters supplies those.
//
// The script beside this file starts the subnet, fattree.net describes it, and
// qos-policy.conf holds its classes. It needs Debian's opensm, ibsim-utils,
// libumad2sim0 and infiniband-diags, and root or unprivileged user namespaces.
package ibfabric

import (
	"bytes"
	"context"
	"embed"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

//go:embed ibfabric fattree.net opensm.conf qos-policy.conf relay
var files embed.FS

// Device is the name of a simulated host's adapter. Only its port 1 can be
// opened, though the SA answers for both.
const Device = "ibsim0"

const timeout = 2 * time.Minute

// Run runs the calling top-level test again in a new process, on a host of a new
// subnet, and there calls test. It fails if that process does.
func Run(t *testing.T, host string, test func(t *testing.T)) {
	t.Helper()
	if os.Getenv("IBFABRIC_DIR") != "" {
		test(t)
		return
	}
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, files))
	script := filepath.Join(dir, "ibfabric")
	require.NoError(t, os.Chmod(script, 0o755))
	self, err := os.Executable()
	require.NoError(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), timeout+30*time.Second)
	defer cancel()
	// Through bash, since a file just written may still be open in a forked child.
	cmd := exec.CommandContext(ctx, "bash", script, "run", host,
		self, "-test.run=^"+regexp.QuoteMeta(t.Name())+"$", "-test.v", "-test.timeout="+timeout.String())
	cmd.Dir = dir                                    // ibsim keeps its sysfs there
	cmd.Env = append(os.Environ(), "SIM_SET_ISSM=1") // or no Reports arrive
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 10 * time.Second
	out, err := cmd.CombinedOutput()
	// Indented, so that the inner test's verdict is not taken for the outer's.
	t.Logf("on %s:\n%s", host, bytes.ReplaceAll(out, []byte("--- "), []byte("| ")))
	require.NoError(t, err)
	require.Contains(t, string(out), "--- PASS: "+t.Name()+" ")
}

// run runs the script from inside a subnet.
func run(t testing.TB, args ...string) string {
	t.Helper()
	cmd := exec.Command("ibfabric", args...)
	for _, v := range os.Environ() {
		if !strings.HasPrefix(v, "LD_PRELOAD=") && !strings.HasPrefix(v, "SIM_SET_ISSM=") {
			cmd.Env = append(cmd.Env, v)
		}
	}
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "ibfabric %s: %s", args, out)
	return string(out)
}

// Cut unplugs the cable at a node's port. It does not wait for OpenSM.
func Cut(t testing.TB, node string, port int) {
	t.Helper()
	run(t, "cut", node, strconv.Itoa(port))
}

// Restore plugs a cable back in. It does not wait for OpenSM.
func Restore(t testing.TB, node string, port int) {
	t.Helper()
	run(t, "restore", node, strconv.Itoa(port))
}

// Tool runs a program of infiniband-diags on a host that tests leave alone, and
// returns its output.
func Tool(t testing.TB, command ...string) string {
	t.Helper()
	return run(t, append([]string{"on", "h3"}, command...)...)
}

// GID returns the GID of a host's port, which must be plugged in.
func GID(t testing.TB, host string, port int) netip.Addr {
	t.Helper()
	line := regexp.MustCompile(
		`(?m)^CA +\d+ +` + strconv.Itoa(port) + ` 0x(\w{4})(\w{4})(\w{4})(\w{4}) .*\( '` + host + `' -`,
	)
	m := line.FindStringSubmatch(Tool(t, "ibnetdiscover", "-p"))
	require.NotNil(t, m, "%s has no port %d", host, port)
	return netip.MustParseAddr("fe80::" + strings.Join(m[1:], ":"))
}
