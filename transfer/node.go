package transfer

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/listen"
	"github.com/rdmaconn/rdmaconn/internal/protocol/transfer"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Config holds the settings of a [Node]. The zero value works.
type Config struct {
	// Providers, if not empty, replace [conn.SystemProviders]. Pools are registered on all of
	// their devices.
	Providers []provider.Provider
	// Need is what the rails to an owner have to meet, as for [pathsel.Select]. Every further path
	// that meets it and adds bandwidth is used too, up to 8 in all. It cannot have a ServiceRate.
	Need qos.Requirements
	// Labels and Figures are as in [pathsel.Config]. Peers learn the labels of this node's addresses.
	Labels  []qos.Label
	Figures []pathsel.Figures
	// Advertise, if not empty, limits the addresses in tickets, and those that peers learn, to
	// these prefixes.
	Advertise []netip.Prefix
	// FailureTimeout is how long transfers wait while no path to a connected owner works. It is
	// from 10 ms to 24 h; zero means 10 s. A first connection fails sooner if no path answers.
	FailureTimeout time.Duration
	// RailChanged, if not nil, is called when a rail that this node has dialed changes its State,
	// or meets a pool that it cannot carry. Calls come in order, from a goroutine of their own.
	RailChanged func(Rail)
}

func (c *Config) validate() error {
	var rateErr error
	if c.Need.ServiceRate != 0 {
		rateErr = fmt.Errorf("Need.ServiceRate is for connections: %w", errors.ErrUnsupported)
	}
	return errors.Join(rateErr, c.Need.Validate(), verbs.CheckFailureTimeout(c.FailureTimeout), c.advertise().Validate())
}

func (c *Config) advertise() listen.Advertise {
	return listen.Advertise{Only: c.Advertise, Labels: c.Labels}
}

// controlWindow bounds the buffers of a control stream, whose messages are few and small.
const controlWindow = 256 << 10

// A Node is a process's presence on the network: it holds pools, serves their leases, and
// connects to the owners of other leases. It is safe for concurrent use.
type Node struct {
	network   string
	addr      net.Addr
	engine    *transfer.Node
	listener  *listen.StreamListener[transfer.Stream]
	accepting sync.WaitGroup

	// mu guards the address that tickets have, and when it was found.
	mu      sync.Mutex
	self    transfer.Target
	foundAt time.Time
}

// Listen returns a node that serves its leases on address. Networks and addresses are as for
// [conn.Listen], and the network also limits the rails that the node dials. A node that only uses
// others' tickets can listen on "127.0.0.1:0". Once Listen has returned, ctx has no effect.
func Listen(ctx context.Context, network, address string, cfg Config) (*Node, error) {
	n := &Node{network: network}
	if err := n.listen(ctx, address, cfg); err != nil {
		return nil, n.opError("listen", publicError(err))
	}
	n.addr = net.TCPAddrFromAddrPort(n.listener.Addr())
	n.accepting.Go(n.accept)
	return n, nil
}

func (n *Node) listen(ctx context.Context, address string, cfg Config) error {
	if err := errors.Join(cfg.validate(), ctx.Err()); err != nil {
		return err
	}
	isDefault := len(cfg.Providers) == 0
	if isDefault {
		cfg.Providers = conn.SystemProviders()
	}
	options := verbs.Options{Class: cfg.Need.Class, FailureTimeout: cfg.FailureTimeout}
	lc := listen.Config{
		Options:   options,
		MaxWindow: controlWindow,
		Backlog:   verbs.DefaultBacklog,
		Advertise: cfg.advertise(),
		Tracer:    listen.NoTracer{},
	}
	filter := dial.Filter{Network: n.network}
	if err := lc.Resolve(ctx, filter, cfg.Providers, address, !isDefault); err != nil {
		return err
	}
	providers, _ := filter.Apply(cfg.Providers)
	engineConfig := transfer.Config{Providers: providers, Options: options, Dialer: newDialer(filter, cfg, options)}
	if cfg.RailChanged != nil {
		engineConfig.Notify = func(s transfer.RailStatus) { cfg.RailChanged(publicRail(s)) }
	}
	n.engine = transfer.New(engineConfig)
	lc.Divert = n.engine.Divert

	var err error
	n.listener, err = listen.Streams(lc, func(c dial.Conn, _ dial.Outcome) transfer.Stream { return controlStream(c) })
	if err != nil {
		_ = n.engine.Close() // it has no pool that could fail to close
	}
	return err
}

func (n *Node) accept() {
	id, _ := n.listener.Identity()
	for delay := time.Duration(0); ; {
		stream, err := n.listener.Accept()
		switch {
		case err == nil:
			delay = 0
			n.engine.Serve(stream, id)
		case errors.Is(err, net.ErrClosed):
			return
		default: // no descriptor is free
			delay = verbs.NextShortageDelay(delay)
			_ = backoff.Sleep(context.Background(), delay)
		}
	}
}

// target returns where tickets lead. Listing the addresses costs system calls, so it is done at most
// once a second.
func (n *Node) target() (transfer.Target, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if time.Since(n.foundAt) < time.Second {
		return n.self, nil
	}
	id, listed := n.listener.Identity()
	var addrs, loopback []netip.Addr
	for _, a := range listed {
		if a.Addr.IsGlobalUnicast() {
			addrs = append(addrs, a.Addr)
		} else if a.Addr.IsLoopback() {
			loopback = append(loopback, a.Addr)
		}
	}
	if len(addrs) == 0 {
		addrs = loopback // on another host these would lead to that host itself
	}
	if len(addrs) == 0 {
		return transfer.Target{}, fmt.Errorf("%w: the node has no address to put in a ticket; see Config.Advertise",
			os.ErrInvalid)
	}
	n.putDefaultRoutesFirst(addrs)
	n.self, n.foundAt = transfer.NewTarget(id, n.listener.Addr().Port(), addrs), time.Now()
	return n.self, nil
}

// putDefaultRoutesFirst moves the sources of the default routes to the front of addrs. A ticket has
// room for only a few, and those of a host's own bridges lead nowhere for others.
func (n *Node) putDefaultRoutesFirst(addrs []netip.Addr) {
	bindings := n.listener.Bindings()
	i := slices.IndexFunc(bindings, func(b dial.Attempt) bool { return b.Provider.(verbs.Provider).Traits().OverTCP })
	if i < 0 || len(addrs) == 1 {
		return
	}
	// These addresses are reserved for documentation, and finding a route sends nothing.
	for _, anywhere := range []string{"[2001:db8::1]:1", "192.0.2.1:1"} {
		query := verbs.Query{Remote: netip.MustParseAddrPort(anywhere)}
		route, _ := bindings[i].Provider.(verbs.Provider).Route(context.Background(), query)
		if at := slices.Index(addrs, route.Local); at > 0 {
			copy(addrs[1:], addrs[:at])
			addrs[0] = route.Local
		}
	}
}

// Addr returns the address and port listened on, a [*net.TCPAddr].
func (n *Node) Addr() net.Addr { return n.addr }

// Close closes every pool, as [Pool.Close] does, ends all connections and frees the port. A second
// Close fails, but it too returns only once nothing touches any pool.
func (n *Node) Close() error {
	// The listener outlasts the pools, so that a peer can still mend a path in order to answer.
	err := n.engine.Close()
	_ = n.listener.Close() // it fails only the second time, as the engine does
	n.accepting.Wait()
	return n.opError("close", err)
}
