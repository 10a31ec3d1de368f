package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

func portName(p rdmacore.PortStatus) string { return fmt.Sprintf("%s:%d", p.Name, p.Port) }

// interfaceName names a port and the interface on it, if it has one.
func interfaceName(p rdmacore.PortStatus) string {
	return strings.TrimSpace(portName(p) + " " + p.Interface)
}

// port checks one port of an adapter. If the port is unusable, that is the only finding.
func (h Host) port(p rdmacore.PortStatus) []Finding {
	subject := interfaceName(p)
	state := h.portState(check{"port", subject}, p)
	if state.Status != OK {
		return []Finding{state}
	}
	findings := []Finding{state, h.addresses(check{"addresses", subject}, p), mtu(check{"MTU", subject}, p)}
	if err, tried := h.Trials[subject]; tried && !h.isReported(err) {
		findings = append(findings, h.trial(check{"trial", subject}, p, err))
	}
	if err, checked := h.SubnetAccess[portName(p)]; checked {
		findings = append(findings, subnet(check{"subnet", subject}, err))
	}
	return findings
}

func (h Host) portState(c check, p rdmacore.PortStatus) Finding {
	unused := h.unlessOneWorks(Warning, Note)
	switch {
	case p.Err != nil:
		return c.failed(Note, "turn RoCE on", p.Err)
	case p.Interface == "" && p.Network == rdmacore.InfiniBand:
		return c.found(unused, "load ib_ipoib, and give its interface an address in this network namespace",
			"has no IPoIB interface here, so it cannot be dialed by IP address")
	case p.Interface == "" && p.Network == rdmacore.IWARP:
		return c.found(unused, "use the host's network, since an iWARP device serves no macvlan",
			"its interface is not in this network namespace")
	case p.Interface == "":
		return c.found(unused, "use the host's network, or a macvlan, ipvlan, VLAN or SR-IOV interface of the port",
			"its interface is not in this network namespace")
	case !p.Up && p.Network == rdmacore.InfiniBand:
		return c.found(Warning, "check the cable and that a subnet manager runs, then ip link set "+p.Interface+" up",
			"down")
	case !p.Up:
		return c.found(Warning, "check the cable, then ip link set "+p.Interface+" up", "down")
	}
	return c.ok("%s, up", p.Network)
}

// trial reports on the use of one interface, which ended with err.
func (h Host) trial(c check, p rdmacore.PortStatus, err error) Finding {
	status := h.unlessOneWorks(Failure, Warning)
	switch {
	case err != nil && p.NodeGUID == 0 && shortageRemedy(err) == "":
		return c.found(status, "give the virtual function a node GUID or a MAC address, and bind its driver again",
			"the node GUID is 0, so librdmacm cannot find the device")
	case errors.Is(err, verbs.ErrUnreachable) && p.Network == rdmacore.InfiniBand:
		return c.failed(status, "check that a subnet manager runs, and that the port is in the partition", err)
	}
	return c.outcome(status, seeKernelLog, err, "listens, makes a queue pair and registers memory")
}

// portMapper reports on iwpmd, if there is an iWARP device.
func (h Host) portMapper() []Finding {
	c := check{"port mapper", fmt.Sprint("UDP port ", iwpm.Port)}
	switch {
	case !h.hasPort(rdmacore.IWARP):
		return nil
	case h.NoUDPTable != nil:
		return []Finding{c.found(Note, mountProc, "cannot tell whether iwpmd runs: %v", h.NoUDPTable)}
	case len(h.MapperPortUsers) == 0:
		return []Finding{c.found(Note, "if any peer runs it, systemctl start iwpmd",
			"iwpmd does not run here, so a peer that runs it waits 10s before each connection to this host")}
	}
	return []Finding{c.found(Note, "let firewalls pass that port both ways, or set FailureTimeout above 10s",
		"iwpmd runs, so a dial waits 10s for a peer that does not answer on that port")}
}

func (h Host) addresses(c check, p rdmacore.PortStatus) Finding {
	usable := dialable(p)
	if len(usable) == 0 {
		return h.noAddress(c, p)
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

// noAddress reports on a port that carries no address that peers can dial.
func (h Host) noAddress(c check, p rdmacore.PortStatus) Finding {
	for _, other := range h.Ports {
		if other.Interface == p.Interface && len(dialable(other)) > 0 {
			return c.found(Note, "nothing, if this is a bond's standby member; otherwise put only one device on "+p.Interface,
				"Linux gives the addresses of %s to %s", p.Interface, other.Name)
		}
	}
	status := h.unlessOneWorks(Warning, Note)
	if h.Addressed[p.Interface] {
		return c.found(status, "check that the port's own interface is up, and that its GID table is not full",
			"Linux gives it none of the addresses of %s", p.Interface)
	}
	return c.found(status, "ip address add ADDRESS/PREFIX dev "+p.Interface, "has no address that peers can dial")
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
