package doctor

import (
	"net/netip"
	"os"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/umad"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
)

// A Host holds the facts about this host, as this process sees them.
type Host struct {
	rdmacore.Diagnosis
	// NoRoCEDatagrams means that rdma-core is too old for them.
	NoRoCEDatagrams bool
	// Openings has an entry for each device, if the libraries could be loaded.
	Openings map[string]Opening
	// Trials has an entry for each interface that was tried: nil if it works, and otherwise
	// the reason why not.
	Trials map[string]error
	// Addressed holds the interfaces that have an address which peers can dial.
	Addressed map[string]bool
	// SubnetAccess has an entry for each InfiniBand port: nil if its subnet administrator
	// can be queried, and otherwise the reason why not.
	SubnetAccess map[string]error

	// Root means that the process runs as the superuser.
	Root bool
	// SingleThreaded means that MLX5_SINGLE_THREADED is set.
	SingleThreaded bool
	// Descriptors is how many files the process may have open, or zero if that is unknown.
	Descriptors uint64
	// NoNetlink and NoTCP say why the process cannot use those.
	NoNetlink, NoTCP error

	// Hazards are the settings that make paths share a port. NoRouting says why they are unknown.
	Hazards   []netinfo.Hazard
	NoRouting error

	// NoSoftwareRoCE says why software RoCE cannot run. SocketBuffer is then unknown.
	NoSoftwareRoCE error
	// SocketBuffer is the most bytes that a UDP socket may ask for.
	SocketBuffer int
	// NoUDPTable says why the two fields below are unknown.
	NoUDPTable error
	// RoCEPortUsers are the addresses on which UDP port 4791 is bound, and MapperPortUsers
	// those on which the iWARP port mapper's is.
	RoCEPortUsers, MapperPortUsers []netip.Addr
}

// Look gathers the facts about this host.
func Look() Host {
	h := Host{
		Diagnosis:      rdmacore.Diagnose(),
		Addressed:      addressedInterfaces(),
		SubnetAccess:   make(map[string]error),
		Root:           os.Geteuid() == 0,
		SingleThreaded: os.Getenv("MLX5_SINGLE_THREADED") == "1",
		Descriptors:    descriptorLimit(),
		NoNetlink:      netinfo.NetlinkError(),
		NoTCP:          tryTCP(),
	}
	h.NoRoCEDatagrams = h.canLoad() && !rdmacore.HasRoCEDatagrams()
	h.RoCEPortUsers, h.MapperPortUsers, h.NoUDPTable = udpPortUsers()
	h.Hazards, h.NoRouting = lookForHazards()
	h.tryAdapters()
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
		h.SocketBuffer, h.NoSoftwareRoCE = largestSocketBuffer()
	}
	return h
}

func addressedInterfaces() map[string]bool {
	links, _ := netinfo.Devices() // Diagnose reports the failure
	addressed := make(map[string]bool)
	for _, link := range links {
		addressed[link.Interface] = len(dialable(rdmacore.PortStatus{Device: link})) > 0
	}
	return addressed
}

// Examine returns the findings about h.
func (h Host) Examine() []Finding {
	findings := h.access()
	for _, p := range h.Ports {
		findings = append(findings, h.port(p)...)
	}
	return slices.Concat(findings, h.portMapper(), h.routing(), h.process(), h.software())
}

// canLoad reports whether every library was loaded.
func (h Host) canLoad() bool {
	return len(h.Libraries) > 0 && !slices.ContainsFunc(h.Libraries, func(f rdmacore.Finding) bool { return f.Err != nil })
}

func (h Host) deviceNames() []string {
	var names []string
	for _, p := range h.Ports {
		names = append(names, p.Name)
	}
	return slices.Compact(names)
}

func (h Host) hasPort(network string) bool {
	return slices.ContainsFunc(h.Ports, func(p rdmacore.PortStatus) bool { return p.Network == network })
}

// works reports whether p passed its trial.
func (h Host) works(p rdmacore.PortStatus) bool {
	err, tried := h.Trials[interfaceName(p)]
	return tried && err == nil
}

// unlessOneWorks returns status, or otherwise if any port works. A container sees all of
// the host's devices, and is often given only one.
func (h Host) unlessOneWorks(status, otherwise Status) Status {
	if slices.ContainsFunc(h.Ports, h.works) {
		return otherwise
	}
	return status
}
