package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// software checks the software back ends.
func (h Host) software() []Finding {
	findings := []Finding{check{name: "software iWARP"}.outcome(Warning,
		"let this process open TCP sockets", h.NoTCP, "needs only TCP")}
	if h.NoSoftwareRoCE != nil {
		c := check{name: "software RoCE"}
		return append(findings, c.failed(Note, "use iWARP, or run it on Linux", h.NoSoftwareRoCE))
	}
	findings = append(findings, h.socketBuffer(), h.rocePort())
	if h.NoUDPTable != nil || slices.ContainsFunc(h.RoCEPortUsers, netip.Addr.IsUnspecified) {
		return findings
	}
	// rxe would have bound the port, so these are adapters. Where one works, nothing is lost.
	for _, p := range h.Ports {
		if p.Network == rdmacore.RoCE && p.Err == nil && len(dialable(p)) > 0 && !h.works(p) {
			findings = append(findings, check{"software RoCE", p.Interface}.found(Note,
				"make the adapter usable, use iWARP, or turn RoCE off there with devlink's enable_roce",
				"%s takes UDP port %d before the kernel sees it, so nothing is likely to arrive", p.Name, ib.UDPPort))
		}
	}
	return findings
}

func (h Host) socketBuffer() Finding {
	c := check{"software RoCE", "socket buffer"}
	if h.SocketBuffer < udplink.DefaultBuffer {
		remedy := fmt.Sprintf("for more throughput, sysctl -w net.core.rmem_max=%d", udplink.DefaultBuffer)
		return c.found(Note, remedy, "at most %d KiB, which the connections of an address share", h.SocketBuffer>>10)
	}
	return c.ok("%d KiB or more", h.SocketBuffer>>10)
}

// mountProc is the remedy for a table of sockets that cannot be read.
const mountProc = "let this process read /proc/net, or look with ss -ulpn"

func (h Host) rocePort() Finding {
	c := check{"software RoCE", fmt.Sprint("UDP port ", ib.UDPPort)}
	switch users := h.RoCEPortUsers; {
	case h.NoUDPTable != nil:
		return c.found(Note, mountProc, "cannot tell whether it is free: %v", h.NoUDPTable)
	case slices.ContainsFunc(users, netip.Addr.IsUnspecified):
		return c.found(Note, "use an adapter or iWARP, or another network namespace",
			"is taken on every address, as the kernel's rdma_rxe takes it")
	case len(users) > 0:
		return c.found(Note, "give each process an address of its own; ss -ulpn 'sport = 4791' names the owners",
			"is taken on %v, of %d addresses in all", users[:min(len(users), 4)], len(users))
	}
	return c.ok("free")
}
