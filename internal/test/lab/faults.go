package lab

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// change runs do, and returns a function that runs undo. That happens once, at
// the latest when the test ends.
func (m Machine) change(tb testing.TB, do, undo string) (restore func()) {
	tb.Helper()
	m.Run(tb, "%s", do)
	var once sync.Once
	restore = func() { once.Do(func() { m.Run(tb, "%s", undo) }) }
	tb.Cleanup(restore)
	return restore
}

// plug returns the host's end of the machine's cable.
func (m Machine) plug(tb testing.TB, r Rail) string {
	tb.Helper()
	require.NotEqual(tb, Host, m, "the host is the switch: use the machine at the other end")
	return fmt.Sprintf("%sg%d", r.Interface(), m.n)
}

// drop has the switch discard the frames that match in, as they come to it from
// machines; out, as they leave it; and own, as the host sends them. No sender
// notices.
func drop(tb testing.TB, in, out, own string) (restore func()) {
	tb.Helper()
	table := fmt.Sprint("bridge lab", rand.Uint32())
	var rules strings.Builder
	for hook, match := range map[string]string{"prerouting": in, "postrouting": out, "output": own} {
		if match != "" {
			fmt.Fprintf(&rules, "chain %s { type filter hook %[1]s priority 0; %s drop; }; ", hook, match)
		}
	}
	return Host.change(tb, "nft "+Quote("table "+table+" { "+rules.String()+"}"), "nft delete table "+table)
}

// Cut silently drops all that the machine sends and receives on a rail. Its
// link stays up.
func (m Machine) Cut(tb testing.TB, r Rail) (restore func()) {
	tb.Helper()
	return drop(tb, "iifname "+m.plug(tb, r), "oifname "+m.plug(tb, r), "")
}

// CutInbound silently drops only what the machine would receive on a rail.
func (m Machine) CutInbound(tb testing.TB, r Rail) (restore func()) {
	tb.Helper()
	return drop(tb, "", "oifname "+m.plug(tb, r), "")
}

// CutOutbound silently drops only what the machine sends on a rail.
func (m Machine) CutOutbound(tb testing.TB, r Rail) (restore func()) {
	tb.Helper()
	return drop(tb, "iifname "+m.plug(tb, r), "", "")
}

// Lose drops a percentage of the rail's TCP and UDP packets, in each direction,
// at random and one at a time.
func (r Rail) Lose(tb testing.TB, percent float64) (restore func()) {
	tb.Helper()
	r.segment(tb)
	match := fmt.Sprintf(`ifname "%sg*" meta l4proto { tcp, udp } numgen random mod 1000000 < %.0f`,
		r.Interface(), percent*1e4)
	return drop(tb, "i"+match, "", "o"+match)
}

// segment keeps batches of packets off the rail until the test ends. Guests
// never send any.
func (r Rail) segment(tb testing.TB) {
	tb.Helper()
	for _, m := range machines(tb) {
		if !m.isGuest() {
			set := "ip link set " + r.Interface() + " gso_max_segs "
			m.change(tb, set+"1", set+"65535")
		}
	}
}

// Delay holds back all that a guest sends on a rail. A machine has one Delay or
// Limit on a rail at a time.
func (m Machine) Delay(tb testing.TB, r Rail, d time.Duration) (restore func()) {
	tb.Helper()
	return m.qdisc(tb, r, fmt.Sprintf("netem limit 100000 delay %dus", d.Microseconds()))
}

// HoldIWARPData drops the TCP data that the machine sends on the siw rail, except
// the MPA handshake, until release is called. TCP then retransmits it.
//
// It avoids two races in siw's handshake. A siw listener overlooks
// data that arrives while it is still accepting, until more follows. A siw dialer
// fails if data is queued behind the MPA Reply. C programs send that early, so a
// test holds their data until its own end of the connection is open.
func (m Machine) HoldIWARPData(tb testing.TB) (release func()) {
	tb.Helper()
	// A segment with no payload does not match either way, so it passes.
	const notMPA = "meta l4proto tcp @ih,0,32 != 0x4d504120" // "MPA "
	return drop(tb, "iifname "+m.plug(tb, SIW)+" "+notMPA, "", "")
}

// Limit caps the rate at which the machine sends on a rail, with a token bucket
// that queues for 10 ms.
func (m Machine) Limit(tb testing.TB, r Rail, bitsPerSecond int64) (restore func()) {
	tb.Helper()
	burst := max(bitsPerSecond/8/250, 16<<10)
	return m.qdisc(tb, r, fmt.Sprintf("tbf rate %dbit burst %d latency 10ms", bitsPerSecond, burst))
}

func (m Machine) qdisc(tb testing.TB, r Rail, spec string) (restore func()) {
	tb.Helper()
	at := " dev " + r.Interface() + " root "
	return m.change(tb, "tc qdisc add"+at+spec, "tc qdisc delete"+at)
}

// SetMTU lowers the rail's MTU on every machine.
func (r Rail) SetMTU(tb testing.TB, mtu int) {
	tb.Helper()
	for _, m := range machines(tb) {
		m.SetMTU(tb, r, mtu)
	}
}

// SetMTU lowers one machine's MTU on a rail. The switch silently drops longer
// packets for it, unless it is the host.
func (m Machine) SetMTU(tb testing.TB, r Rail, mtu int) {
	tb.Helper()
	set := func(m Machine, link string) {
		const line = "ip link set %s mtu %d"
		m.change(tb, fmt.Sprintf(line, link, mtu), fmt.Sprintf(line, link, setting(tb, "LAB_MTU")))
	}
	set(m, r.Interface())
	if m != Host {
		set(Host, m.plug(tb, r))
	}
}

// LinkDown takes the machine's interface on a rail down, which it notices.
// rxe never connects again after that, so restoring replaces a guest's device.
func (m Machine) LinkDown(tb testing.TB, r Rail) (restore func()) {
	tb.Helper()
	link := r.Interface()
	up := fmt.Sprintf("ip link set %s up && ip addr replace %v/64 dev %[1]s nodad", link, m.Addr6(r))
	if m.isGuest() && r != SIW {
		up += fmt.Sprintf(" && rdma link delete %s && rdma link add %[1]s type rxe netdev %s", r.Device(), link)
	}
	return m.change(tb, "ip link set "+link+" down", up)
}

// RemoveDevice deletes a guest's RDMA device on a rail. It returns once every
// program has let go of the device.
func (m Machine) RemoveDevice(tb testing.TB, r Rail) (restore func()) {
	tb.Helper()
	return m.change(tb, "rdma link delete "+r.Device(),
		fmt.Sprintf("rdma link add %s type %s netdev %s", r.Device(), r.driver(), r.Interface()))
}
