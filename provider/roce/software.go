package roce

import (
	"net/netip"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/provider"
)

// Config configures software RoCE. The zero Config works.
//
// All software providers of a process share one socket for each local address.
// The socket keeps the Config of the provider that opened it, until nothing uses it.
type Config struct {
	// SocketBuffer is the size in bytes to request for each socket's buffer, or
	// zero for 4 MiB. Linux grants no more than net.core.rmem_max, and the
	// connections of an address share what it grants. If a distant peer overruns a
	// small buffer, the address opens up to seven more sockets with the same.
	SocketBuffer int
	// DisableOffload turns off UDP_SEGMENT and UDP_GRO, for a kernel or a driver
	// that gets them wrong. It costs most of the bulk throughput.
	DisableOffload bool
}

// ports is shared by all software providers, because only one socket can have UDP port
// 4791 of an address.
var ports softib.Ports

// Software returns a provider that speaks RoCEv2 over UDP sockets.
//
// It needs UDP port 4791 of each local address that it uses, so an address
// serves one process at a time. It works on Linux; elsewhere every use of it
// fails with an error that says so.
func Software(cfg Config) provider.Provider {
	network := udplink.Network{Buffer: cfg.SocketBuffer, NoOffload: cfg.DisableOffload, AdapterOf: adapterIn(sysfs.Host)}
	return softib.New(network, softib.Config{Exclusive: true, Ports: &ports})
}

// adapterIn returns a function that finds the RoCE adapter of an address in an inventory.
func adapterIn(inventory *sysfs.Inventory) func(string, netip.Addr) udplink.Adapter {
	return func(iface string, addr netip.Addr) udplink.Adapter {
		if addr.IsLoopback() {
			return udplink.Adapter{}
		}
		name, driver, err := inventory.RoCEDeviceOf(iface, addr)
		// A software device has no driver. If it has the UDP port, binding that fails.
		if err != nil || driver == "" {
			return udplink.Adapter{}
		}
		return udplink.Adapter{Name: name, TakesPort: strings.HasPrefix(driver, "mlx5_core")}
	}
}

// Stats count the packets of software RoCE.
type Stats struct {
	Sent, Received int64
	// These count dropped packets. Malformed packets could not be decoded,
	// Truncated ones were cut short, and Corrupt ones had a wrong checksum (ICRC).
	// Unsolicited ones matched no queue pair or connection with their sender.
	Malformed, Truncated, Corrupt, Unsolicited int64
	// Overflowed counts connection requests and datagrams that found their queue full.
	Overflowed int64
	// Retransmitted counts packets that were sent again. Timeouts counts the
	// times that data was sent again because no acknowledgement came in time.
	Retransmitted, Timeouts int64
	// Duplicates counts packets that had arrived before, and OutOfSequence those
	// that came after a gap.
	Duplicates, OutOfSequence int64
	// NotReady counts messages that found no receive posted.
	NotReady int64
	// Keepalives counts the probes that were sent on idle connections.
	Keepalives int64
	// Resolutions counts the requests that peers sent to look up a datagram
	// socket (SIDR requests).
	Resolutions int64
	// CongestionNotifications counts the packets (CNPs) that told an adapter to slow down.
	CongestionNotifications int64
}

// SoftwareStats returns the totals of all software providers since the process
// started.
func SoftwareStats() Stats { return Stats(ports.Counters()) }
