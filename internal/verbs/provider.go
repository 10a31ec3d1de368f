package verbs

import (
	"context"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Provider is a back end for one interconnect. IPv4 addresses cross this
// interface unmapped.
type Provider interface {
	provider.Provider

	// Traits returns what is true of the provider whatever the device.
	Traits() Traits

	// Route returns the path that the system would choose. It is cheap, sends
	// nothing if it can help it, and leaves the path's figures unknown. If no
	// device of the provider leads there, the error is ErrNoDevice.
	Route(ctx context.Context, q Query) (provider.Path, error)

	// Paths lists every path to the peer, with all that can be known about it
	// without a probe. The one that Route returns comes first.
	Paths(ctx context.Context, q Query) ([]provider.Path, error)

	// NewQP resolves path and returns a queue pair that is ready to connect
	// along exactly that path, with new connection identifiers. It makes one
	// attempt, which the caller repeats after an error that is [Retryable].
	// A path that has stopped existing gives ErrStalePath.
	NewQP(ctx context.Context, path provider.Path, cfg QPConfig) (ActiveQP, error)

	// OpenDomain returns a new protection domain on the named device, for the queue pairs
	// of the paths and requests that name it too.
	OpenDomain(ctx context.Context, device string) (OpenedDomain, error)

	// Listen listens on one address of a device, or on an unspecified address
	// if the provider has the Wildcard trait. Port 0 picks a free port.
	Listen(addr netip.AddrPort, cfg ListenConfig) (Listener, error)

	// Watch calls notify after each change that may affect devices or paths,
	// until stop returns. notify must not block.
	Watch(notify func(Change)) (stop func(), err error)
}

// A hostWatcher is a Provider that can watch the host alone.
type hostWatcher interface {
	WatchHost(notify func(Change)) (stop func(), err error)
}

// WatchHost is like p.Watch, for a caller that follows only this host's links,
// addresses and devices. On InfiniBand it does not subscribe to the subnet's
// notices, which would be a load on the subnet manager.
func WatchHost(p Provider, notify func(Change)) (stop func(), err error) {
	if h, ok := p.(hostWatcher); ok {
		return h.WatchHost(notify)
	}
	return p.Watch(notify)
}

// Traits describe a provider, so that the layers above never ask which one it is.
type Traits struct {
	// Wildcard means that Listen takes 0.0.0.0, for all of IPv4, and ::, for
	// both families.
	Wildcard bool
	// Exclusive means that using an address denies it to other processes, so
	// the provider is dialed last and listens only on request.
	Exclusive bool
	// OverTCP means that each connection is one of the system's TCP connections. It
	// passes NAT and proxies, and its port is one that plain TCP programs can reach.
	OverTCP bool
	// HostRefuses means that a host's connection manager refuses a request for
	// port 0 by itself, whatever its listeners are doing. That rejection has
	// private data, and one that stands for an ICMP error has none.
	HostRefuses bool
	// Steering says which ports a connection depends on.
	Steering Steering
	// These are the most bytes of private data that a request, an acceptance
	// and a rejection can carry.
	MaxConnectData, MaxAcceptData, MaxRejectData int
}

// A Query asks for paths to a peer.
type Query struct {
	// Local restricts the source address, unless it is the zero Addr.
	Local  netip.Addr
	Remote netip.AddrPort
	Class  qos.Class
}

// A Change is something that happened to the network beneath a provider.
type Change struct {
	Kind ChangeKind
	// Interface is the network interface concerned, or empty for any.
	Interface string
	// Addr is the local address or the peer concerned, or the zero Addr for any.
	Addr netip.Addr
	// Down means that the link, address, neighbour or device has gone. Otherwise
	// it has appeared or changed.
	Down bool
	// Final means that the whole provider has ended, and will never work again.
	Final bool
}

// A ChangeKind says what changed.
type ChangeKind uint8

// The things that change.
const (
	LinkChanged      ChangeKind = iota + 1 // a port went up or down
	AddressChanged                         // a local address came or went
	NeighbourChanged                       // a peer's link address changed or stopped answering
	DeviceChanged                          // a device came or went
	PathChanged                            // routes changed
)

// ListenConfig configures a Listener. Each connection takes its class and
// timers from the QPConfig given to Request.NewQP; they are here too for back
// ends that need them before a request arrives.
type ListenConfig struct {
	Options
	// Family, if it is IPv6, keeps the wildcard :: from covering IPv4 too.
	Family Family
	// Backlog bounds the requests that have arrived and have not been returned
	// by Next. Zero means DefaultBacklog. One more is either left for its sender to
	// repeat, or rejected with [BusyData].
	Backlog int
	// Dropped, if not nil, is told of each peer that the back end turns away itself,
	// such as one that speaks another protocol. It must not block or call Close.
	Dropped func(remote netip.AddrPort, err error)
	// Shortage, if not nil, is told each time that peers are kept waiting for delay,
	// because no descriptor is free. It must not block or call Close.
	Shortage func(err error, delay time.Duration)
	// TCP is only for a provider with Traits.OverTCP.
	TCP TCPConfig
}

// DefaultBacklog is the backlog of a listener that sets none.
const DefaultBacklog = 1024

// A Listener receives connection requests.
type Listener interface {
	// Next waits for a request. A handshake that fails is never Next's error:
	// it fails only with ctx's error, net.ErrClosed or ErrDeviceRemoved. The last
	// also stands for a device that no longer serves the address.
	Next(ctx context.Context) (Request, error)
	// Addr returns the address and port that are bound.
	Addr() netip.AddrPort
	// Close rejects the requests that Next has not returned. Those that it has
	// returned, and their connections, carry on.
	Close() error
}

// A Request is a peer's attempt to connect. Its owner must end it with Accept or
// Reject. Meanwhile the back end asks the peer to wait, if it can.
type Request interface {
	// Addrs returns the two ends' addresses.
	Addrs() (local, remote netip.AddrPort)
	// Params returns what the peer sent.
	Params() Params
	// NewQP returns the queue pair that Accept will connect, so that receives
	// can be posted first. The caller closes it, whatever happens next.
	NewQP(cfg QPConfig) (QP, error)
	// Accept answers the request, and returns once sends may be posted. It
	// gives up after the failure timeout.
	Accept(ctx context.Context, p Params) error
	// Reject refuses the request. After Accept or Reject it does nothing.
	Reject(privateData []byte) error
}

// Params are what one end tells the other in the handshake, each from the point
// of view of the end that sent them.
type Params struct {
	// PrivateData arrives padded with zeros on InfiniBand and RoCE.
	PrivateData []byte
	// InitiatorDepth is how many RDMA Reads the sender wants to have in flight,
	// and ResponderDepth how many it serves at once. Back ends lower both to
	// what the device and, in an acceptance, the requester allow.
	InitiatorDepth, ResponderDepth int
}

// Name returns a provider's name for messages, such as "iwarp/software".
func Name(p provider.Provider) string { return p.Network() + "/" + string(p.Backend()) }
