package lab

import (
	"fmt"
	"net/netip"
	"testing"
)

// Translate returns an address that leads to a TCP port of the machine, as a Kubernetes
// Service's does. The host translates both addresses, on a network that has no RDMA device.
func (m Machine) Translate(tb testing.TB, port uint16) netip.AddrPort {
	tb.Helper()
	front := netip.AddrPortFrom(Host.Addr(control), Port(tb))
	back := netip.AddrPortFrom(m.Addr(control), port)
	table := fmt.Sprint("ip translate", front.Port())
	rules := fmt.Sprintf(`table %s {
		chain in { type nat hook prerouting priority dstnat; tcp dport %d dnat to %v; }
		chain out { type nat hook postrouting priority srcnat; ip daddr %v tcp dport %d masquerade; }
	}`, table, front.Port(), back, back.Addr(), port)
	// The setting belongs to the lab's own network namespace.
	Host.Run(tb, "echo 1 >/proc/sys/net/ipv4/conf/%s/forwarding", control.Interface())
	Host.change(tb, "nft "+Quote(rules), "nft delete table "+table)
	return front
}
