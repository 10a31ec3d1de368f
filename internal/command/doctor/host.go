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

// A Host is what can be seen of this host from this process.
type Host struct {
	rdmacore.Diagnosis
	// SubnetAccess has, for each InfiniBand port, why it cannot query its subnet.
	SubnetAccess map[string]error

	// NoSoftwareRoCE says why the system lacks it. The rest is then unknown.
	NoSoftwareRoCE error
	// SocketBuffer is the most bytes that a UDP socket may ask for.
	SocketBuffer int
	// RoCEPortUsers are the addresses on which UDP port 4791 is bound.
	RoCEPortUsers []netip.Addr
}

// Look gathers the facts.
func Look() Host {
	h := Host{Diagnosis: rdmacore.Diagnose(), SubnetAccess: make(map[string]error)}
	for _, p := range h.Ports {
		if p.Network == rdmacore.InfiniBand {
			port, err := umad.Open(p.Name, p.Port)
			if h.SubnetAccess[portName(p)] = err; err == nil {
				port.Close()
			}
		}
	}
	if _, h.NoSoftwareRoCE = (udplink.Network{}).Devices(); h.NoSoftwareRoCE == nil {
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

// access checks what lies between the process and the kernel's devices.
func (h Host) access() []Finding {
	var findings []Finding
	lack := Failure
	if len(h.Ports) == 0 {
		lack = Note
		findings = append(findings, check{name: "adapters"}.found(Note,
			"if the host has one, load its driver, and let a container see /sys/class/infiniband and /dev/infiniband",
			"none found, so connections use software iWARP and software RoCE"))
	}
	if h.Build != nil {
		return append(findings, check{name: "build"}.failed(lack, "run it on Linux to use adapters", h.Build))
	}
	findings = append(findings, check{name: "build"}.ok("can load rdma-core"))
	each := func(name, good, remedy string, all []rdmacore.Finding) {
		for _, f := range all {
			if c := (check{name, f.Name}); f.Err == nil {
				findings = append(findings, c.ok("%s", good))
			} else {
				findings = append(findings, c.failed(lack, remedy, f.Err))
			}
		}
	}
	each("library", "loaded", "install rdma-core", h.Libraries)
	if len(h.Ports) > 0 {
		each("device node", "can be read and written", "let this user read and write it, as rdma-core's udev rules do", h.Nodes)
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
	status, streams := Note, max(h.MemoryLimit-h.MemoryUsed, 0)/streamMemory
	switch {
	case h.MemoryLimit >= ampleMemory:
		return c.ok("%d MiB", h.MemoryLimit>>20)
	case streams == 0:
		status = Failure
	case h.MemoryLimit < 8<<20:
		status = Warning
	}
	return c.found(status, "raise it with ulimit -l, LimitMEMLOCK in a systemd unit or --ulimit memlock=-1 for a container, or grant CAP_IPC_LOCK",
		"%d KiB, enough for about %d idle streams", h.MemoryLimit>>10, streams)
}

func portName(p rdmacore.PortStatus) string { return fmt.Sprintf("%s:%d", p.Name, p.Port) }

func (h Host) port(p rdmacore.PortStatus) []Finding {
	subject := portName(p)
	if p.Interface != "" {
		subject += " " + p.Interface
	}
	state := check{"port", subject}
	switch {
	case p.Interface == "" && p.Network == rdmacore.InfiniBand:
		return []Finding{state.found(Warning, "load ib_ipoib, and give the port's interface an address in this network namespace",
			"has no IPoIB interface, and connections are made by IP address")}
	case p.Interface == "":
		return []Finding{state.found(Warning, "give the container the host's network, or a macvlan or SR-IOV interface of the port",
			"its interface is not in this network namespace")}
	case !p.Up && p.Network == rdmacore.InfiniBand:
		return []Finding{state.found(Warning, "check the cable and that a subnet manager runs, then ip link set "+p.Interface+" up", "down")}
	case !p.Up:
		return []Finding{state.found(Warning, "check the cable, then ip link set "+p.Interface+" up", "down")}
	}

	findings := []Finding{state.ok("%s, up", p.Network), addresses(check{"addresses", subject}, p)}
	if mtu := (check{"MTU", subject}); p.Network == rdmacore.RoCE && p.MTU < ib.MaxMTU {
		findings = append(findings, mtu.found(Note, "for bulk transfers, raise the MTU to 4200 or more on both hosts and the switches between them",
			"%d bytes in a packet, of the %d that RoCE allows", p.MTU, ib.MaxMTU))
	} else {
		findings = append(findings, mtu.ok("%d bytes in a packet", p.MTU))
	}
	if err, asked := h.SubnetAccess[portName(p)]; err != nil {
		findings = append(findings, check{"subnet", subject}.failed(Note, "allow access to /dev/infiniband/umad*",
			fmt.Errorf("only the kernel's one path to each peer can be listed: %w", err)))
	} else if asked {
		findings = append(findings, check{"subnet", subject}.ok("its administrator can be queried"))
	}
	return findings
}

func addresses(c check, p rdmacore.PortStatus) Finding {
	usable := slices.DeleteFunc(slices.Clone(p.Addrs), netip.Addr.IsLinkLocalUnicast)
	if len(usable) == 0 {
		return c.found(Warning, "ip address add ADDRESS/PREFIX dev "+p.Interface, "has no address that peers can dial")
	}
	if p.Network != rdmacore.RoCE {
		return c.ok("%v", usable)
	}
	missing := slices.DeleteFunc(slices.Clone(usable), func(addr netip.Addr) bool {
		return slices.ContainsFunc(p.GIDs, func(gid netip.Addr) bool { return gid.Unmap() == addr })
	})
	if len(missing) > 0 {
		return c.found(Warning, "remove other addresses if the GID table is full, or add these again", "%v have no GID, so RoCE cannot use them", missing)
	}
	return c.ok("%v, each with a GID", usable)
}

func (h Host) software() []Finding {
	findings := []Finding{check{name: "software iWARP"}.ok("needs only TCP")}
	if h.NoSoftwareRoCE != nil {
		return append(findings, check{name: "software RoCE"}.failed(Note, "use iWARP, or run it on Linux", h.NoSoftwareRoCE))
	}

	buffer := check{"software RoCE", "socket buffer"}
	if h.SocketBuffer < udplink.DefaultBuffer {
		findings = append(findings, buffer.found(Note, fmt.Sprintf("for more throughput, sysctl -w net.core.rmem_max=%d", udplink.DefaultBuffer),
			"at most %d KiB, which the connections of an address share", h.SocketBuffer>>10))
	} else {
		findings = append(findings, buffer.ok("%d KiB or more", h.SocketBuffer>>10))
	}

	port := check{"software RoCE", fmt.Sprint("UDP port ", ib.UDPPort)}
	switch users := h.RoCEPortUsers; {
	case slices.ContainsFunc(users, netip.Addr.IsUnspecified):
		return append(findings, port.found(Note, "use an adapter or iWARP, or another network namespace",
			"is taken on every address, as the kernel's rdma_rxe takes it"))
	case len(users) > 0:
		return append(findings, port.found(Note, "give each process an address of its own; ss -ulpn 'sport = 4791' names the owners",
			"is taken on %v, of %d addresses in all", users[:min(len(users), 4)], len(users)))
	}
	return append(findings, port.ok("free"))
}
