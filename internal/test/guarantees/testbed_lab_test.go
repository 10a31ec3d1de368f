//go:build lab

package guarantees

import (
	"context"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// A namespace is a network namespace, named by a process that is in it.
type namespace struct {
	t   *testing.T
	pid string
}

func newNamespace(t *testing.T) namespace {
	p := lab.Host.Start(t, `unshare --net --mount bash -ec 'mount -t sysfs sys /sys; ip link set lo up; echo pid $$; exec sleep infinity'`)
	return namespace{t, p.WaitFor(`pid (\d+)`)[1]}
}

// enter returns a command that runs its arguments in the namespace.
func (n namespace) enter() string { return "nsenter --net --mount --root --wd --target " + n.pid }

func (n namespace) run(format string, args ...any) string {
	n.t.Helper()
	lines := fmt.Sprintf(format, args...)
	// A test runs some hundreds of these, and this costs less than the lab's shell.
	ctx, cancel := context.WithTimeout(n.t.Context(), lab.Patience)
	defer cancel()
	words := append(strings.Fields(n.enter()), "bash", "-ec", lines)
	out, err := exec.CommandContext(ctx, words[0], words[1:]...).CombinedOutput()
	require.NoError(n.t, err, "%s\n%s", lines, out)
	return string(out)
}

// A testbed is a plan that has been built. Host a is the test's own namespace, and the
// switches are bridges in another.
type testbed struct {
	plan
	ends   [2]namespace
	fabric namespace
}

func build(t *testing.T, p plan) testbed {
	bed := testbed{plan: p, ends: [2]namespace{{t, "1"}, newNamespace(t)}, fabric: newNamespace(t)}
	var s script
	s.set("ipv6/conf/default/disable_ipv6", 1)
	for i := range p.switches {
		s.add("ip link add switch%d up type bridge mcast_snooping 0", i)
	}
	bed.fabric.run("%v", s)
	if p.routed {
		bed.attach(p.gatewayHost(), newNamespace(t))
	}
	for side, h := range p.hosts {
		bed.attach(h, bed.ends[side])
	}
	return bed
}

// attach gives a namespace the host's ports and settings.
func (bed testbed) attach(h host, n namespace) {
	var defaults, cables, setup script
	defaults.set("ipv6/conf/default/accept_dad", 0)
	// A new namespace inherits these from the machine.
	for _, setting := range []string{"arp_ignore", "arp_announce", "arp_filter", "rp_filter"} {
		defaults.set("ipv4/conf/all/"+setting, 0)
		defaults.set("ipv4/conf/default/"+setting, 0)
	}
	n.run("%v", defaults)
	for _, p := range h.ports {
		cables.add("ip link add %s up master switch%d type veth peer name %s netns %s", p.plug, p.onSwitch, p.name, n.pid)
		setup.add("ip link set %s up", p.name)
	}
	bed.fabric.run("%v", cables)
	n.run("%v\n%v\n%s", setup, h.script, neighbourTimers)
}

// With these timers a neighbour's entry never expires. A stream that depends on a cut
// port cannot be saved by a new one, so the outcome does not depend on how long a test
// waits. An address that was cut off is found again soon after it is mended.
const neighbourTimers = `for dir in /proc/sys/net/ipv[46]/neigh/*; do
	[[ $dir == */default ]] && continue
	echo 3600000 >$dir/base_reachable_time_ms
	echo 3600 >$dir/delay_first_probe_time
	echo 100 >$dir/retrans_time_ms
	echo 30 >$dir/mcast_solicit
done`

func (bed testbed) flushNeighbours() {
	for _, n := range bed.ends {
		n.run("ip neigh flush all")
	}
}

// warmNeighbours has each host send to each address of the other, as other programs might have.
func (bed testbed) warmNeighbours() {
	for side, n := range bed.ends {
		var s script
		for _, addr := range bed.addrs(1 - side) {
			s.add("echo >/dev/udp/%v/9 || true # there may be no route", addr)
		}
		n.run("%v", s)
	}
}

// faults returns the ways in which a port can fail and be mended.
func (bed testbed) faults(p port) []fault {
	set := func(setting string) func() { return func() { bed.fabric.run("ip link set %s %s", p.plug, setting) } }
	return []fault{
		{"cut silently", set("nomaster"), set(fmt.Sprint("master switch", p.onSwitch))},
		{"unplugged", set("down"), set("up")},
	}
}

// portCounters returns the bytes that each plug has taken from its host, and given to it.
func (bed testbed) portCounters() map[string][2]int {
	counters := map[string][2]int{}
	for line := range strings.Lines(bed.fabric.run("tail -n +3 /proc/net/dev")) {
		name, numbers, _ := strings.Cut(strings.TrimSpace(line), ":")
		fields := strings.Fields(numbers)
		taken, err := strconv.Atoi(fields[0])
		require.NoError(bed.fabric.t, err)
		given, err := strconv.Atoi(fields[8])
		require.NoError(bed.fabric.t, err)
		counters[name] = [2]int{taken, given}
	}
	return counters
}
