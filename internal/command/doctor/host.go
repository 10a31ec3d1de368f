package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/umad"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// A Host holds the facts about this host, as this process sees them.
type Host struct {
	rdmacore.Diagnosis
	// SubnetAccess has an entry for each InfiniBand port: nil if its subnet administrator
	// can be queried, and otherwise the reason why not.
	SubnetAccess map[string]error

	// NoSoftwareRoCE says why software RoCE cannot run. The fields below are then unknown.
	NoSoftwareRoCE error
	// SocketBuffer is the most bytes that a UDP socket may ask for.
	SocketBuffer int
	// RoCEPortUsers are the addresses on which UDP port 4791 is bound.
	RoCEPortUsers []netip.Addr
}

// Look gathers the facts about this host.
func Look() Host {
	h := Host{Diagnosis: rdmacore.Diagnose(), SubnetAccess: make(map[string]error)}
	for _, p := range h.Ports {
		if p.Network == rdmacore.InfiniBand {
			port, err := umad.Open(p.Name, p.Port)
			h.SubnetAccess[portName(p)] = err
			if err == nil {
				port.Close()
			}
		}
	}
	_, h.NoSoftwareRoCE = (udplink.Network{}).Devices()
	if h.NoSoftwareRoCE == nil {
		h.SocketBuffer, h.RoCEPortUsers, h.NoSoftwareRoCE = lookAtUDP()
	}
	return h
}

// Examine returns the findings about h.
func (h Host) Examine() []Finding {
	findings := h.access()
	for _, p := range h.Ports {
		findings = append(findings, h.port(p)...)
	}
	return append(findings, h.software()...)
}

// access checks what the process needs to use an adapter: the build, the libraries, the
// device nodes and lockable memory.
func (h Host) access() []Finding {
	var findings []Finding
	severity := Failure // of a missing piece, which matters only if there is an adapter
	if len(h.Ports) == 0 {
		severity = Note
		findings = append(findings, check{name: "adapters"}.found(Note,
			"if the host has one, load its driver, and let a container see /sys/class/infiniband and /dev/infiniband",
			"none found, so connections use software iWARP and software RoCE"))
	}
	if h.Build != nil {
		return append(findings, check{name: "build"}.failed(severity, "run it on Linux to use adapters", h.Build))
	}
	findings = append(findings, check{name: "build"}.ok("can load rdma-core"))
	each := func(name, good, remedy string, all []rdmacore.Finding) {
		for _, f := range all {
			c := check{name, f.Name}
			if f.Err == nil {
				findings = append(findings, c.ok("%s", good))
			} else {
				findings = append(findings, c.failed(severity, remedy, f.Err))
			}
		}
	}
	each("library", "loaded", "install rdma-core", h.Libraries)
	if len(h.Ports) > 0 {
		each("device node", "can be read and written",
			"let this user read and write it, as rdma-core's udev rules do", h.Nodes)
		findings = append(findings, h.memory())
	}
	return findings
}

const (
	// streamMemory is about what an idle stream locks.
	streamMemory = 40 << 10
	// Under ampleMemory, busy streams get smaller windows than they could use.
	ampleMemory = 64 << 20
)

func (h Host) memory() Finding {
	c := check{name: "lockable memory"}
	if h.MemoryLimit == 0 {
		return c.ok("unlimited")
	}
	status := Note
	streams := max(h.MemoryLimit-h.MemoryUsed, 0) / streamMemory
	switch {
	case h.MemoryLimit >= ampleMemory:
		return c.ok("%d MiB", h.MemoryLimit>>20)
	case streams == 0:
		status = Failure
	case h.MemoryLimit < 8<<20:
		status = Warning
	}
	const remedy = "raise it with ulimit -l, LimitMEMLOCK in a systemd unit " +
		"or --ulimit memlock=-1 for a container, or grant CAP_IPC_LOCK"
	return c.found(status, remedy, "%d KiB, enough for about %d idle streams", h.MemoryLimit>>10, streams)
}

func (h Host) software() []Finding {
	findings := []Finding{check{name: "software iWARP"}.ok("needs only TCP")}
	if h.NoSoftwareRoCE != nil {
		c := check{name: "software RoCE"}
		return append(findings, c.failed(Note, "use iWARP, or run it on Linux", h.NoSoftwareRoCE))
	}

	return append(findings, h.socketBuffer(), h.rocePort())
}

func (h Host) socketBuffer() Finding {
	c := check{"software RoCE", "socket buffer"}
	if h.SocketBuffer < udplink.DefaultBuffer {
		remedy := fmt.Sprintf("for more throughput, sysctl -w net.core.rmem_max=%d", udplink.DefaultBuffer)
		return c.found(Note, remedy, "at most %d KiB, which the connections of an address share", h.SocketBuffer>>10)
	}
	return c.ok("%d KiB or more", h.SocketBuffer>>10)
}

func (h Host) rocePort() Finding {
	c := check{"software RoCE", fmt.Sprint("UDP port ", ib.UDPPort)}
	switch users := h.RoCEPortUsers; {
	case slices.ContainsFunc(users, netip.Addr.IsUnspecified):
		return c.found(Note, "use an adapter or iWARP, or another network namespace",
			"is taken on every address, as the kernel's rdma_rxe takes it")
	case len(users) > 0:
		return c.found(Note, "give each process an address of its own; ss -ulpn 'sport = 4791' names the owners",
			"is taken on %v, of %d addresses in all", users[:min(len(users), 4)], len(users))
	}
	return c.ok("free")
}
