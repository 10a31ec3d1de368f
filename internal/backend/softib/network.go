// Package softib is an InfiniBand channel adapter in software. It joins the
// reliable transport of package rc and the connection manager of package cm to
// any [Network] that carries packets, and offers them as a verbs.Provider.
//
// It keeps nothing for the whole process and blocks only on channels and
// timers, so it runs under testing/synctest if its Network does.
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

	// Open takes the port that has a local address, or fails with
	// verbs.ErrNoDevice. An address is opened again only once its last Port
	// has been closed or has reported its removal.
	Open(addr netip.Addr) (Port, error)
}

// A Port sends and receives the packets of one local address. A packet runs
// from the BTH to the end of the ICRC: the Port adds and removes what comes
// before, and computes and checks the ICRC.
//
// Calls to Send do not overlap each other, nor do calls to Receive. Only Resolve
// and Receive may block, and no method may call back into the provider.
type Port interface {
	// Info returns what is fixed while the port is open.
	Info() PortInfo

	// Resolve returns the way to send along path, which starts at this port and
	// may lack everything but its two addresses. It makes one attempt. Errors
	// are as for verbs.Provider.NewQP.
	Resolve(ctx context.Context, path provider.Path, class qos.Class) (Route, error)
	// Describe returns what is known at once of the path that a route takes.
	// The MTU must be there: a power of two from 256 to 4096, or else unknown,
	// which means that the route leads nowhere. The caller fills in Provider,
	// Local, Remote and FlowLabel.
	Describe(route Route) provider.Path

	// Acquire accounts for a queue pair, or fails with verbs.ErrNoQueuePairs.
	// Release undoes it.
	Acquire() error
	Release()

	// Send sends packets in order, or loses them. It may change them, and does
	// not keep them. A LocalLID of zero stands for the port's base LID. Its only
	// error is a *verbs.SizeError, with the route's MTU as the limit, for packets
	// that the route is known to be too narrow for.
	Send(to Route, packets [][]byte) error
	// Receive returns the packets that have arrived, which are valid until the
	// next call. If there are none and wait is set, it waits for some or for
	// Interrupt. An error is final: net.ErrClosed, or verbs.ErrDeviceRemoved.
	Receive(wait bool) ([]Arrival, error)
	// Interrupt ends the Receive that is waiting, or else the next that would.
	Interrupt()

	// Close frees the address and ends Receive. What Send took is still sent.
	Close() error
}

// An InfiniBandPort is a Port that has a LID.
type InfiniBandPort interface {
	Port
	// LID returns the base LID, which a subnet manager may change.
	LID() uint16
	// Recheck has the next Resolve of path not rely on an old answer.
	Recheck(path provider.Path, class qos.Class)
}

// A TimerPort is a Port with a better timer than package time's.
type TimerPort interface {
	Port
	// NewTimer returns a timer that is not yet set, or nil if there is none.
	NewTimer(ring func()) Timer
}

// A Timer is like the result of time.AfterFunc, except that Stop is final.
type Timer interface {
	Reset(time.Duration) bool
	Stop() bool
}

// PortInfo describes a Port.
type PortInfo struct {
	// MTU is the largest payload of a packet: a power of two from 256 to 4096.
	MTU int
	// Capacity is how many bytes of payload may wait for Receive without loss.
	// Connections share it.
	Capacity int
	// Batch is as in rc.Params.
	Batch int
	// GID is the port's GID on InfiniBand. On Ethernet it is the zero Addr.
	GID netip.Addr
	// Direct has goroutines that wait for completions call Receive themselves,
	// which saves waking a thread. Otherwise one goroutine always does.
	Direct bool
	// HiddenMTU means that a route may be narrower than Describe says, so that
	// large packets are tried before a connection relies on them.
	HiddenMTU bool
}

// A Route is what a packet's outer headers say, as seen from the local port:
// the Route of a packet that arrived leads back to its sender.
type Route struct {
	// Addr is the peer's IP address on Ethernet, and its GID on InfiniBand,
	// where a packet that arrived without a GRH leaves it zero.
	Addr netip.Addr
	// LocalLID, RemoteLID and ServiceLevel are zero on Ethernet.
	LocalLID, RemoteLID uint16
	ServiceLevel        uint8
	// TrafficClass and FlowLabel may be left zero in a packet that arrived.
	TrafficClass uint8
	FlowLabel    uint32
}

// An Arrival is a packet that arrived, or news of one.
type Arrival struct {
	From   Route
	Packet []byte
	// Err, if not nil, is ErrChecksum, ErrPortClosed or ib.ErrTruncated.
	Err error
}

// ErrTaken is wrapped, with verbs.ErrNoDevice, by an Open that finds the address
// there but in another's hands.
var ErrTaken = errors.New("address taken")

// What an Arrival may report.
var (
	// ErrChecksum stands for a packet with a wrong ICRC.
	ErrChecksum = errors.New("wrong ICRC")
	// ErrPortClosed means that nothing at From takes RDMA packets. Packet is
	// as much of the refused packet as came back.
	ErrPortClosed = errors.New("port unreachable")
)
