// Package lab lets tests use real Linux RDMA peers: guests with RoCE (rxe) and
// iWARP (siw) devices, network namespaces, and the network between them.
//
// Such tests have the build tag lab and names that begin TestLab, and the script
// "run" in this directory runs them. Every call works on every machine of the
// lab, every wait is bounded, and every change is undone when the test ends.
package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Patience bounds each wait. It allows for emulation on a loaded machine.
const Patience = 2 * time.Minute

// GuestTimeout is the shortest failure timeout for a connection that has an end in
// a guest. It bounds the handshake too, in which an emulated program opens its
// device and creates its queues.
const GuestTimeout = 3 * time.Second

// A Rail is an Ethernet segment that joins all machines.
type Rail int

// The rails, named after the devices that guests have on them.
const (
	RXE1 Rail = 1
	RXE2 Rail = 2
	SIW  Rail = 3

	control Rail = 9 // carries commands
)

// Interface returns the name of the rail's interface on every machine.
func (r Rail) Interface() string { return fmt.Sprint("rail", int(r)) }

// Device returns the name of a guest's RDMA device on the rail.
func (r Rail) Device() string { return fmt.Sprint(r.driver(), int(r)) }

// Network returns "roce" or "iwarp": what a guest's device on the rail speaks.
func (r Rail) Network() string {
	if r == SIW {
		return "iwarp"
	}
	return "roce"
}

func (r Rail) driver() string {
	if r == SIW {
		return "siw"
	}
	return "rxe"
}

// A Machine is the host, a guest or a network namespace.
type Machine struct{ n int }

const firstNamespace, lastNamespace = 5, 9

// Host is where go test runs. It has no RDMA device, and is every rail's switch.
var Host = Machine{}

// Guest returns guest n, from 1.
func Guest(tb testing.TB, n int) Machine {
	tb.Helper()
	if booted := setting(tb, "LAB_GUESTS"); n < 1 || n > booted {
		tb.Fatalf("the test needs guest %d, and the lab has %d", n, booted)
	}
	console := filepath.Join(root(tb), fmt.Sprintf("console%d.log", n))
	if before, err := os.Stat(console); err == nil {
		tb.Cleanup(func() {
			if !tb.Failed() {
				return
			}
			if text, _ := os.ReadFile(console); int64(len(text)) > before.Size() {
				tb.Logf("guest %d's kernel said:\n%s", n, text[before.Size():])
			}
		})
	}
	return Machine{n}
}

// Namespace adds a machine with no RDMA device that runs at the host's speed: a
// network namespace with a veth on each rail. It needs no guest.
func Namespace(tb testing.TB) Machine {
	tb.Helper()
	for n := firstNamespace; n <= lastNamespace; n++ {
		m := Machine{n}
		if claim(tb, m.String()) {
			tb.Cleanup(func() { _ = os.Remove(claimPath(tb, m.String())) })
			m.create(tb)
			return m
		}
	}
	tb.Fatalf("the lab has room for %d namespaces", lastNamespace-firstNamespace+1)
	return Machine{}
}

// The fixed link address keeps others' neighbour entries true for the next
// namespace of the same number.
const namespaceScript = `set -e
mount -t sysfs sys /sys
ip link set lo up
for r in 1 2 3 9; do
	ip link add rail$r address 52:54:00:00:0$r:1$N mtu $LAB_MTU type veth peer name rail${r}g$N netns 1
	nsenter -t 1 -n ip link set rail${r}g$N master rail$r mtu $LAB_MTU up
	ip link set rail$r up
	ip addr add 198.18.$r.1$N/24 dev rail$r
	ip addr add fd00:$r::1$N/64 dev rail$r nodad
done
for r in 1 2 3 9; do
	until ip link show rail$r | grep -q 'state UP' &&
		nsenter -t 1 -n bridge link show dev rail${r}g$N | grep -q forwarding; do sleep 0.01; done
done
serve 1$N &
until ss -Hltn 'sport = 22' | grep -q .; do sleep 0.01; done
echo ready
wait`

func (m Machine) create(tb testing.TB) {
	tb.Helper()
	p := Host.Start(tb, "N=%d unshare --net --mount bash -c %s", m.n, Quote(namespaceScript))
	// The kernel would remove the veths too late for the next namespace.
	tb.Cleanup(func() { _, _ = Host.Try(tb, "for r in 1 2 3 9; do ip link delete rail${r}g%d; done", m.n) })
	p.WaitFor("ready")
}

// machines returns all the machines that exist now.
func machines(tb testing.TB) []Machine {
	var all []Machine
	for n := range lastNamespace + 1 {
		m := Machine{n}
		if _, err := os.Stat(claimPath(tb, m.String())); n <= setting(tb, "LAB_GUESTS") || err == nil {
			all = append(all, m)
		}
	}
	return all
}

// Number returns what names the machine to [Numbered] in a role's process.
func (m Machine) Number() int { return m.n }

// Numbered returns the machine with the given [Machine.Number].
func Numbered(n int) Machine { return Machine{n} }

func (m Machine) isGuest() bool { return m != Host && m.n < firstNamespace }

func (m Machine) String() string {
	switch {
	case m == Host:
		return "host"
	case m.isGuest():
		return fmt.Sprint("guest", m.n)
	}
	return fmt.Sprint("namespace", m.n)
}

// suffix is how the machine's addresses end: 1 for the host, 11 for guest 1.
func (m Machine) suffix() int {
	if m == Host {
		return 1
	}
	return 10 + m.n
}

// Addr returns the machine's IPv4 address on a rail.
func (m Machine) Addr(r Rail) netip.Addr {
	return netip.AddrFrom4([4]byte{198, 18, byte(r), byte(m.suffix())})
}

// Addr6 returns the machine's IPv6 address on a rail.
func (m Machine) Addr6(r Rail) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf("fd00:%d::%d", r, m.suffix()))
}

// Port returns a port that no other test of this lab gets, on any machine.
func Port(tb testing.TB) uint16 {
	tb.Helper()
	for {
		// This is below the ports that Linux picks from.
		if port := 20000 + rand.N[uint16](12000); claim(tb, fmt.Sprint("port", port)) {
			return port
		}
	}
}

// Dir returns a new directory that every user of every machine can write, under
// one name. The rest of the host's files are read-only to guests, and cached.
func Dir(tb testing.TB) string {
	tb.Helper()
	dir, err := os.MkdirTemp(filepath.Join(root(tb), "tmp"), "")
	require.NoError(tb, err)
	require.NoError(tb, os.Chmod(dir, 0o777))
	tb.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func root(tb testing.TB) string {
	tb.Helper()
	dir := os.Getenv("LAB_DIR")
	if dir == "" {
		tb.Fatal("this test needs the lab: run it with internal/test/lab/run")
	}
	return dir
}

func setting(tb testing.TB, name string) int {
	tb.Helper()
	root(tb)
	n, err := strconv.Atoi(os.Getenv(name))
	require.NoError(tb, err, name)
	return n
}

func claimPath(tb testing.TB, name string) string { return filepath.Join(root(tb), "tmp", name) }

// claim reports whether the caller is the first in the lab to ask for name.
func claim(tb testing.TB, name string) bool {
	tb.Helper()
	err := os.Mkdir(claimPath(tb, name), 0o755)
	if !errors.Is(err, fs.ErrExist) {
		require.NoError(tb, err)
	}
	return err == nil
}
