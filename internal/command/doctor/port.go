package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func portName(p rdmacore.PortStatus) string { return fmt.Sprintf("%s:%d", p.Name, p.Port) }

// port checks one port of an adapter. If the port is unusable, that is the only finding.
func (h Host) port(p rdmacore.PortStatus) []Finding {
	subject := portName(p)
	if p.Interface != "" {
		subject += " " + p.Interface
	}
	state := portState(check{"port", subject}, p)
	if state.Status != OK {
		return []Finding{state}
	}
	findings := []Finding{state, addresses(check{"addresses", subject}, p), mtu(check{"MTU", subject}, p)}
	if err, checked := h.SubnetAccess[portName(p)]; checked {
		findings = append(findings, subnet(check{"subnet", subject}, err))
	}
	return findings
}

func portState(c check, p rdmacore.PortStatus) Finding {
	switch {
	case p.Interface == "" && p.Network == rdmacore.InfiniBand:
		return c.found(Warning, "load ib_ipoib, and give the port's interface an address in this network namespace",
			"has no IPoIB interface, and connections are made by IP address")
	case p.Interface == "":
		return c.found(Warning, "give the container the host's network, or a macvlan or SR-IOV interface of the port",
			"its interface is not in this network namespace")
	case !p.Up && p.Network == rdmacore.InfiniBand:
		return c.found(Warning, "check the cable and that a subnet manager runs, then ip link set "+p.Interface+" up",
			"down")
	case !p.Up:
		return c.found(Warning, "check the cable, then ip link set "+p.Interface+" up", "down")
	}
	return c.ok("%s, up", p.Network)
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
		return c.found(Warning, "remove other addresses if the GID table is full, or add these again",
			"%v have no GID, so RoCE cannot use them", missing)
	}
	return c.ok("%v, each with a GID", usable)
}

func mtu(c check, p rdmacore.PortStatus) Finding {
	if p.Network == rdmacore.RoCE && p.MTU < ib.MaxMTU {
		const remedy = "for bulk transfers, raise the MTU to 4200 or more on both hosts and the switches between them"
		return c.found(Note, remedy, "%d bytes in a packet, of the %d that RoCE allows", p.MTU, ib.MaxMTU)
	}
	return c.ok("%d bytes in a packet", p.MTU)
}

func subnet(c check, accessErr error) Finding {
	if accessErr != nil {
		return c.failed(Note, "allow access to /dev/infiniband/umad*",
			fmt.Errorf("only the kernel's one path to each peer can be listed: %w", accessErr))
	}
	return c.ok("its administrator can be queried")
}
