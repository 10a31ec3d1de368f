package udplink

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/provider"
)

// DefaultBuffer is the socket buffer that a Network asks for if it sets none.
const DefaultBuffer = 4 << 20

// StockBuffer is the largest socket buffer that Linux grants with its default settings.
const StockBuffer = 212992

// A Network is the host's IP network. The zero value works.
type Network struct {
	// Buffer is the size in bytes to ask for each socket's buffers.
	Buffer int
	// NoOffload turns UDP_SEGMENT and UDP_GRO off.
	NoOffload bool
	// AdapterOf, if not nil, returns the RoCE adapter that has an address of an interface.
	// It returns the zero Adapter if there is none, or if it cannot find out.
	AdapterOf func(iface string, addr netip.Addr) Adapter
}

// An Adapter is a network card with RoCE turned on. It is likely to take the packets for
// UDP port 4791 before the kernel sees them, although a socket can still bind that port.
type Adapter struct {
	Name string
	// TakesPort means that its maker says so.
	TakesPort bool
}

var _ softib.Network = Network{}

// Network implements softib.Network.
func (Network) Network() string { return "roce" }

// Backend implements softib.Network.
func (Network) Backend() provider.Backend { return provider.Software }

// pathMTU returns the path MTU that fits into IP packets of the given size. Like
// Linux, it leaves the same room for headers in both families.
func pathMTU(ipMTU int) int {
	const headers = 96
	return ib.FitMTU(ipMTU - headers)
}

// Devices implements softib.Network.
func (Network) Devices() ([]provider.Device, error) {
	if errUnsupported != nil {
		return nil, errUnsupported
	}
	devices, err := netinfo.Devices()
	for i := range devices {
		devices[i].MTU = pathMTU(devices[i].MTU)
	}
	return devices, err
}

// Route implements softib.Network.
func (Network) Route(_ context.Context, q verbs.Query) (provider.Path, error) {
	if errUnsupported != nil {
		return provider.Path{}, errUnsupported
	}
	q = withSource(q)
	path, err := netinfo.RouteOrSocket(nil, q, func() (netip.Addr, bool) {
		local, err := netinfo.SocketSource(q.Local, netip.AddrPortFrom(q.Remote.Addr(), ib.UDPPort))
		return local, err == nil
	})
	if err != nil {
		return provider.Path{}, verbs.ExplainShortage(err)
	}
	if path.Ethernet == nil {
		path.Ethernet = new(provider.EthernetPath)
	}
	path.Ethernet.FlowLabels = true
	return path, nil
}

// Paths implements softib.Network.
func (Network) Paths(_ context.Context, q verbs.Query) ([]provider.Path, error) {
	if errUnsupported != nil {
		return nil, errUnsupported
	}
	paths, err := netinfo.Paths(nil, withSource(q))
	for i := range paths {
		paths[i].MTU.Value = pathMTU(paths[i].MTU.Value)
		paths[i].Ethernet.FlowLabels = true
	}
	return paths, err
}

// Watch implements softib.Network.
func (Network) Watch(notify func(verbs.Change)) (stop func(), err error) {
	if errUnsupported != nil {
		return nil, errUnsupported
	}
	return netinfo.Watch(notify)
}

// Open implements softib.Network.
func (n Network) Open(addr netip.Addr) (softib.Port, error) {
	port, err := n.open(addr)
	if own := loopbackSource.Load(); errors.Is(err, softib.ErrTaken) && own != nil && *own == addr {
		// Another process has this one's source address, so pick a new one for the retry.
		// If that is taken too, something has bound the wildcard address, and no other
		// address would work either.
		next := RandomLoopback()
		trial, trialErr := n.open(next)
		if trialErr != nil {
			return nil, err
		}
		_ = trial.Close() // It has sent nothing.
		loopbackSource.CompareAndSwap(own, &next)
		return nil, verbs.Transient(err)
	}
	return port, err
}

// RandomLoopback returns a loopback address that no other process is likely to use,
// since software RoCE needs an address to itself. Only Linux has more than one.
func RandomLoopback() netip.Addr {
	if runtime.GOOS != "linux" {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	octet := func() byte { return byte(2 + rand.N(250)) }
	return netip.AddrFrom4([4]byte{127, octet(), octet(), octet()})
}

// loopbackSource is the address from which this process dials 127.0.0.0/8. The
// system's choice, 127.0.0.1, could serve only one process.
var loopbackSource atomic.Pointer[netip.Addr]

// withSource sets the local address of a query for IPv4 loopback, unless it has one.
func withSource(q verbs.Query) verbs.Query {
	remote := q.Remote.Addr()
	hasLocal := q.Local.IsValid() && !q.Local.IsUnspecified()
	if hasLocal || !remote.Is4() || !remote.IsLoopback() {
		return q
	}
	for {
		if own := loopbackSource.Load(); own != nil {
			q.Local = *own
			return q
		}
		loopbackSource.CompareAndSwap(nil, new(RandomLoopback()))
	}
}
