package roce

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/provider"
)

// Config configures software RoCE. The zero Config works.
//
// All software providers of a process share one socket for each local address,
// which keeps the Config of the provider that opened it until nothing uses it.
type Config struct {
	// SocketBuffer is the size in bytes to ask for as each socket's buffer, or
	// zero for 4 MiB. Linux grants no more than net.core.rmem_max, and the
	// connections of an address share what it grants.
	SocketBuffer int
	// DisableOffload turns off UDP_SEGMENT and UDP_GRO, for a kernel or a driver
	// that gets them wrong. It costs most of the bulk throughput.
	DisableOffload bool
}

var ports softib.Ports

// Software returns a provider that speaks RoCEv2 over UDP sockets.
//
// It needs UDP port 4791 of each local address that it uses, so an address
// serves one process at a time. It works on Linux; elsewhere every use of it
// fails with an error that says so.
func Software(cfg Config) provider.Provider {
	network := udplink.Network{Buffer: cfg.SocketBuffer, NoOffload: cfg.DisableOffload}
	return softib.New(network, softib.Config{Exclusive: true, Ports: &ports})
}

// Stats count the packets of software RoCE.
type Stats struct {
	Sent, Received int64
	// These were dropped. Malformed ones made no sense, Truncated ones were
	// cut short, Corrupt ones had a wrong ICRC, and Unsolicited ones were for
	// no queue pair or connection of their sender's.
	Malformed, Truncated, Corrupt, Unsolicited int64
	// Overflowed were requests and datagrams that found their queue full.
	Overflowed int64
	// Retransmitted were sent again, and Timeouts counts the times that the
	// reason for sending data again was silence.
	Retransmitted, Timeouts int64
	// Duplicates had arrived before, and OutOfSequence ones came after a gap.
	Duplicates, OutOfSequence int64
	// NotReady were messages that found no receive posted.
	NotReady int64
	// Keepalives were sent to silent peers.
	Keepalives int64
	// Resolutions were SIDR requests.
	Resolutions int64
}

// SoftwareStats returns the totals of all software providers since the process
// started.
func SoftwareStats() Stats { return Stats(ports.Counters()) }
