package simfabric

import (
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A Host is a machine on the fabric.
type Host struct {
	f       *Fabric
	name    string
	devices []*Device
	ports   []*Port
	// stack is the host's network stack. A restart replaces it.
	stack *stack
	// lookupsToLose is how many more address resolutions are to go unanswered.
	lookupsToLose int
}

// Host returns the host with the given name. It adds the host if there is none.
func (f *Fabric) Host(name string) *Host {
	f.mu.Lock()
	defer f.mu.Unlock()
	if i := slices.IndexFunc(f.hosts, func(h *Host) bool { return h.name == name }); i >= 0 {
		return f.hosts[i]
	}
	h := &Host{f: f, name: name}
	h.boot()
	f.hosts = append(f.hosts, h)
	return h
}

// String returns the host's name.
func (h *Host) String() string { return h.name }

// Providers returns what a conn.Dialer or a conn.ListenConfig needs to run on the
// host. They work until the host restarts.
func (h *Host) Providers() []provider.Provider {
	return []provider.Provider{readLocked(h.f, &h.stack).provider}
}

// Ports returns the ports of all the host's devices, in the order that they
// were added.
func (h *Host) Ports() []*Port { return slices.Clone(readLocked(h.f, &h.ports)) }

// Port returns the port with index i, from 0, in [Host.Ports].
func (h *Host) Port(i int) *Port {
	ports := readLocked(h.f, &h.ports)
	check(i >= 0 && i < len(ports), "host %s has no port with the index %d", h.name, i)
	return ports[i]
}

// HostStats count a host's packets since it last started.
type HostStats struct {
	Sent, Received, Retransmitted int64
	// The remaining fields count dropped packets. Malformed ones were truncated
	// or invalid. Corrupt ones failed their CRC. Unsolicited ones matched no queue
	// pair or connection of their sender's. Overflowed ones were requests or
	// datagrams that found their queue full.
	Malformed, Corrupt, Unsolicited, Overflowed int64
}

// Stats returns the host's counters.
func (h *Host) Stats() HostStats {
	c := readLocked(h.f, &h.stack).provider.Counters()
	return HostStats{
		Sent: c.Sent, Received: c.Received, Retransmitted: c.Retransmitted,
		Malformed: c.Malformed + c.Truncated, Corrupt: c.Corrupt,
		Unsolicited: c.Unsolicited, Overflowed: c.Overflowed,
	}
}

// Kill simulates a process that dies on a host that stays up. It is like Restart,
// but each peer is first told that its connection has ended. That message is sent
// only once.
func (h *Host) Kill() {
	readLocked(h.f, &h.stack).provider.Kill(verbs.ErrDeviceRemoved)
	h.Restart()
}

// Restart simulates a crash. The host forgets every connection and listener, and
// its peers are not told. Its old providers fail permanently, as if their devices
// had been removed, and [Host.Providers] returns new ones.
func (h *Host) Restart() {
	h.f.change(func() {
		h.halt()
		h.boot()
		for _, p := range h.ports {
			clear(p.neighbours)
			p.resetSAClient()
		}
	})
}

// LoseResolutions empties the host's cache of neighbours, and makes its next n
// attempts to resolve an address go unanswered. Each fails after 100 ms.
func (h *Host) LoseResolutions(n int) {
	h.f.locked(func() {
		h.lookupsToLose = n
		for _, p := range h.ports {
			clear(p.neighbours)
		}
	})
}

// queueChange reports c to the host's watchers once the lock is released.
func (h *Host) queueChange(c verbs.Change) {
	s := h.stack
	h.f.afterUnlock(func() { s.notify(c) })
}
