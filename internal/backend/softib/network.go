package softib

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Network is one host's attachment to a fabric. It is safe for concurrent use.
type Network interface {
	// Network, Backend and Devices are as in provider.Provider.
	Network() string
	Backend() provider.Backend
	Devices() ([]provider.Device, error)

	// Route, Paths and Watch are as in verbs.Provider. The paths' Provider is
	// filled in by the caller.
	Route(ctx context.Context, q verbs.Query) (provider.Path, error)
	Paths(ctx context.Context, q verbs.Query) ([]provider.Path, error)
	Watch(notify func(verbs.Change)) (stop func(), err error)

	// Open opens the port that has the given local address, or fails with
	// verbs.ErrNoDevice. An address is opened again only after its previous Port
	// has been closed or has reported its removal.
	Open(addr netip.Addr) (Port, error)
}

// A Port sends and receives the packets of one local address. A packet runs
// from the base transport header (BTH) to the end of its checksum, the ICRC. The
// Port adds and removes the outer headers, and computes and checks the ICRC.
//
// Calls to Send do not overlap each other, nor do calls to Receive. Only Resolve
// and Receive may block, and no method may call back into the provider.
type Port interface {
	// Info returns what is fixed while the port is open.
	Info() PortInfo

	// Resolve returns the route for path, which starts at this port and may have
	// nothing set but its two addresses. It makes one attempt. Errors are as for
	// verbs.Provider.NewQP.
	Resolve(ctx context.Context, path provider.Path, class qos.Class) (Route, error)
	// Describe returns what is known, without waiting, of the path that a route
	// takes. The MTU must be a power of two from 256 to 4096, or unknown if the
	// peer is unreachable. The caller fills in Provider, Local, Remote and FlowLabel.
	Describe(route Route) provider.Path

	// Acquire counts a new queue pair against the port's limit, or fails with
	// verbs.ErrNoQueuePairs. Release undoes it.
	Acquire() error
	Release()

	// Send sends packets in order, or loses them. It may change them, and does
	// not keep them. A LocalLID of zero stands for the port's base LID. Packets
	// that are known to exceed the route's MTU give a *verbs.SizeError, with that MTU as
	// the limit. Any other error says why the host refuses to send, which may pass.
	// Congestion is not an error.
	Send(to Route, packets [][]byte) error
	// Receive returns the packets that have arrived, which are valid until the
	// next call. If there are none and wait is set, it waits for some or for
	// Interrupt. An error is final: net.ErrClosed, or verbs.ErrDeviceRemoved.
	Receive(wait bool) ([]Arrival, error)
	// Interrupt ends the Receive that is waiting, or else the next one that would wait.
	Interrupt()

	// Close frees the address and ends Receive. Packets that Send has accepted
	// are still sent.
	Close() error
}

// An InfiniBandPort is a Port that has a LID.
type InfiniBandPort interface {
	Port
	// LID returns the base LID, which a subnet manager may change.
	LID() uint16
	// Recheck makes the next Resolve of path ignore any cached answer.
	Recheck(path provider.Path, class qos.Class)
}

// An OverflowPort is a Port that knows when Receive has been called too late.
type OverflowPort interface {
	Port
	// Overflows returns a count that grows when a packet finds the receive buffer full.
	Overflows() uint32
	// Enlarge asks for a larger receive buffer, even if receiving then costs more.
	Enlarge()
	// ReportECN makes later arrivals have their ECN bits, even if receiving then costs more.
	ReportECN()
}

// A DiagnosingPort is a Port that may know why a peer is silent.
type DiagnosingPort interface {
	Port
	// Diagnose returns what has kept packets from crossing a route within the given
	// time before now, or nil if it knows of nothing.
	Diagnose(route Route, within time.Duration) error
	// PortClosed reports whether, within the given time before now, the host at the
	// end of a route has itself said that nothing there accepts RDMA packets.
	PortClosed(route Route, within time.Duration) bool
}

// A TimerPort is a Port with a more precise timer than package time's.
type TimerPort interface {
	Port
	// NewTimer returns a timer that is not yet set, or nil if none is available.
	// The timer calls f each time that it fires.
	NewTimer(f func()) Timer
}

// A Timer is like the result of time.AfterFunc, except that Stop is final.
type Timer interface {
	Reset(time.Duration) bool
	Stop() bool
}

// MinPacketCharge is the payload that fits the smallest buffer of a usual network card.
const MinPacketCharge = 1024

// PortInfo describes a Port.
type PortInfo struct {
	// MTU is the largest payload of a packet: a power of two from 256 to 4096.
	MTU int
	// Capacity is how many bytes of payload may wait for Receive without loss.
	// Connections share it.
	Capacity int
	// UncoalescedCapacity is Capacity for packets that take a buffer each, as those of an
	// adapter do. A packet with less payload than MinPacketCharge counts as that much.
	// Zero means the same as Capacity.
	UncoalescedCapacity int
	// Batch is as BatchBytes in rc.Params.
	Batch int
	// GID is the port's GID on InfiniBand. On Ethernet it is the zero Addr.
	GID netip.Addr
	// Direct lets goroutines that wait for completions call Receive themselves,
	// which saves waking a thread. Otherwise only the background reader calls it.
	Direct bool
	// HiddenMTU means that the MTU of a route may be smaller than Describe says.
	// A large MTU is then probed before a connection relies on it.
	HiddenMTU bool
}

// A Route is what a packet's outer headers say, as seen from the local port:
// the Route of a packet that arrived leads back to its sender.
type Route struct {
	// Addr is the peer's IP address on Ethernet, and its GID on InfiniBand. It is
	// zero for an InfiniBand packet that arrived without a global route header.
	Addr netip.Addr
	// LocalLID and RemoteLID are zero on Ethernet. There ServiceLevel is only passed to
	// the peer, as the priority for its VLAN tags.
	LocalLID, RemoteLID uint16
	ServiceLevel        uint8
	// TrafficClass and FlowLabel may be left zero in a packet that arrived.
	TrafficClass uint8
	FlowLabel    uint32
	// Interface is the index of the interface to leave by, or zero for the host's choice.
	Interface int32
}

// An Arrival is a packet that arrived, or an error about a packet.
type Arrival struct {
	From   Route
	Packet []byte
	// Err, if not nil, is ErrChecksum, ErrPortClosed or ib.ErrTruncated.
	Err error
	// SourcePort is the sender's UDP port, or zero.
	SourcePort uint16
	// ECN is from the IP header, once OverflowPort.ReportECN has been called.
	ECN ECN
}

// ECN is the two bits of explicit congestion notification in an IP header (RFC 3168).
type ECN uint8

// The values of ECN, apart from the two by which a sender only says that it is capable.
const (
	NotECNCapable         ECN = 0
	CongestionExperienced ECN = 3
)

// ErrTaken is wrapped, with verbs.ErrNoDevice, by an Open of an address that
// exists but that something else is using.
var ErrTaken = errors.New("address taken")

// The errors that an Arrival may report.
var (
	// ErrChecksum means that the packet has a wrong ICRC.
	ErrChecksum = errors.New("wrong ICRC")
	// ErrPortClosed means that nothing at From accepts RDMA packets. Packet is
	// the part of the refused packet that the network returned.
	ErrPortClosed = errors.New("port unreachable")
)
