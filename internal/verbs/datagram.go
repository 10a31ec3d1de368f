package verbs

import (
	"context"
	"net/netip"
	"time"
)

// A DatagramProvider is a Provider that also has unreliable datagrams.
type DatagramProvider interface {
	Provider
	// ListenDatagram binds a datagram queue pair to one address of a device,
	// in a port space apart from Listen's. Port 0 picks a free port.
	ListenDatagram(addr netip.AddrPort, cfg DatagramConfig) (DatagramQP, error)
}

// The most private data in a service ID resolution (SIDR) request and reply.
const (
	MaxResolveData = 180
	MaxAnswerData  = 136
)

// DatagramConfig configures a DatagramQP.
type DatagramConfig struct {
	Options
	// Answer decides each SIDR request for the port, and gives the private
	// data of the reply. It must not block. If it is nil, all are accepted.
	Answer func(from netip.AddrPort, privateData []byte) (reply []byte, accept bool)
}

// A Destination is all that it takes to send to a remote datagram queue pair.
// It is comparable and owns nothing: back ends cache their address handles.
type Destination struct {
	// Addr is the peer's IP address. In a received Datagram on InfiniBand it is
	// the zero Addr, since the packet does not say.
	Addr netip.Addr
	// GID, LID and ServiceLevel locate the port on InfiniBand.
	GID          netip.Addr
	LID          uint16
	ServiceLevel uint8
	// Rate is the code of the path's speed on InfiniBand, or zero for the port's own.
	Rate uint8
	// GRH is the global route header that datagrams on InfiniBand need.
	GRH       GRH
	QPN, QKey uint32
	// MTU is the largest payload that reaches it.
	MTU int
}

// A GRH holds the fields of a global route header other than the GIDs. A HopLimit of
// zero means that the path needs no such header.
type GRH struct {
	HopLimit, TrafficClass uint8
	FlowLabel              uint32
}

// A Datagram describes a received datagram.
type Datagram struct {
	// Len is the payload's length, which may exceed the buffer given.
	Len int
	// From can be replied to.
	From   Destination
	Imm    uint32
	HasImm bool
}

// A DatagramQP is an unreliable datagram queue pair that answers SIDR. It owns
// its buffers, drops what arrives while they are full, and is safe for
// concurrent use.
type DatagramQP interface {
	// Addr returns the address and port that are bound.
	Addr() netip.AddrPort
	// QPN returns the queue pair's number.
	QPN() uint32
	// LID returns the LID that its datagrams now come from, or 0 on Ethernet.
	// DatagramConfig.Answer may call it.
	LID() uint16
	// MTU returns the largest payload that the port sends or receives.
	MTU() int

	// Resolve asks remote for its queue pair with SIDR, from the bound address,
	// and returns the reply's private data too. It uses nothing cached about
	// the peer, and gives up after the failure timeout or when ctx ends. No
	// listener, or a refusal, is a *RejectError.
	Resolve(ctx context.Context, remote netip.AddrPort, privateData []byte) (Destination, []byte, error)

	// Send sends a copy of payload, with imm as immediate data if hasImm. It
	// waits only for a local buffer. A payload over to.MTU is a *SizeError.
	Send(to Destination, payload []byte, imm uint32, hasImm bool) error
	// Receive waits for a datagram and copies as much as fits into buf.
	Receive(buf []byte) (Datagram, error)
	// SetReadDeadline makes pending and later calls to Receive return
	// os.ErrDeadlineExceeded from t on, or never if t is zero.
	SetReadDeadline(t time.Time) error

	// Close ends pending calls with net.ErrClosed.
	Close() error
}
