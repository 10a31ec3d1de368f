//go:build lab && linux

package netinfo

import (
	"fmt"
	"net/netip"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// to returns the query for a peer at addr.
func to(addr string) verbs.Query {
	return verbs.Query{Remote: netip.AddrPortFrom(netip.MustParseAddr(addr), 7471)}
}

// listPaths returns the paths for q without using the caches, and a line for each.
func listPaths(t *testing.T, q verbs.Query) ([]provider.Path, []string) {
	t.Helper()
	clearCaches()
	paths, err := Paths(nil, q)
	require.NoError(t, err)
	var lines []string
	for _, p := range paths {
		lines = append(lines, fmt.Sprint(p.Local, " ", p.Interface, " via ", p.Ethernet.Gateway, " mtu ", p.MTU.Value))
	}
	return paths, lines
}

// inNamespace moves the test into a namespace of its own, and returns a shell there.
func inNamespace(t *testing.T) (sh func(string), inside bool) {
	if lab.Role() == "" {
		lab.Namespace(t).Spawn(t, "inside").Wait()
		return nil, false
	}
	sh = func(line string) {
		t.Helper()
		out, err := exec.CommandContext(t.Context(), "bash", "-ec", line).CombinedOutput()
		require.NoError(t, err, "%s: %s", line, out)
	}
	sh(`for n in va vb vc; do ip link add $n mtu 1500 type veth peer name ${n}far; ip link set $n up; ip link set ${n}far up; done
		ip addr add 10.1.0.1/24 dev va; ip addr add 10.2.0.1/24 dev vb; ip addr add 10.3.0.1/24 dev vc
		for n in 1:va 2:vb 3:vc; do ip addr add fd77:${n%:*}::1/64 dev ${n#*:} nodad; done`)
	return sh, true
}
