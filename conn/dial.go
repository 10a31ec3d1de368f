package conn

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Dialer holds the settings for connecting. The zero value works, and its
// methods are safe for concurrent use.
type Dialer struct {
	// Timeout, if not zero, bounds a whole dial, with the look-up of its host. Deadline, if
	// not zero, is when dials fail. Each acts as a context's deadline does, for every kind of
	// connection. Neither extends FailureTimeout, after which a silent peer fails a dial.
	Timeout  time.Duration
	Deadline time.Time
	// FailureTimeout bounds the time to notice a dead peer, both while connecting
	// and afterwards, whether the connection is idle or busy. A connection survives
	// an outage of a quarter of this time. It is from 10 ms to 24 h; zero means 10 s.
	FailureTimeout time.Duration
	// Timers overrides individual timers, which otherwise derive from FailureTimeout.
	// Info.Unapplied lists those that the back end cannot set.
	Timers qos.Timers
	// On a plain connection, KeepAlive and KeepAliveConfig are as in [net.Dialer], except that
	// the default probes are those that FailureTimeout needs. If a Control function is set, a
	// negative KeepAlive keeps those probes, since that function may have asked for probes itself.
	//
	// Over RDMA the two can only make the first probe come sooner, in whole seconds, and only
	// if Timers.Keepalive is zero. If they ask for no probes, or to give up on a peer before
	// FailureTimeout, a stream's Info.Unapplied says that this is not done.
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig
	// Class is the traffic class, in both directions.
	Class qos.Class

	// Backend, if not empty, is the only kind of back end to use. With
	// provider.Adapter, a dial fails rather than fall back to software.
	Backend provider.Backend
	// Providers, if not empty, replace [SystemProviders], and are tried in order. But
	// shared memory, wherever it stands, comes first for a stream to this host.
	Providers []provider.Provider
	// Paths, if not nil, chooses the paths. Otherwise routing does.
	Paths PathSource
	// Source, if valid, is the local address to dial from.
	Source netip.Addr
	// Resolver, if not nil, looks up host names.
	Resolver *net.Resolver
	// FallbackDelay is how long to wait for one provider or address before also
	// trying the next. Zero means 250 ms, or less if FailureTimeout is short. With zero,
	// software follows an adapter only on evidence that the adapter does not work.
	FallbackDelay time.Duration

	// Control, if not nil, is called before each attempt to connect, and its error fails that
	// attempt. As in [net.Dialer], network is "tcp4" or "tcp6", or for datagrams "udp4" or
	// "udp6", and address has been looked up. That includes the addresses of an upgrade, of
	// further paths, of pathsel's probes and of checks on a plain server, so Control may be
	// called from many goroutines at once, and after the dial has returned.
	//
	// For software iWARP and plain TCP, c is the socket. Adapters and software RoCE have
	// none, and are not used if Control calls a method of c: see [HasSocket]. For shared
	// memory it is the socket on which the two ends meet, and which carries no data.
	Control func(network, address string, c syscall.RawConn) error
	// ControlContext, if not nil, replaces Control. ctx has the values of the dial's context.
	ControlContext func(ctx context.Context, network, address string, c syscall.RawConn) error

	// PlainTCP lets a stream fall back to plain TCP if the server speaks no RDMA, and makes
	// "tcp" a name for the network "rdma". The first dial sends such a server a handshake
	// that it does not understand, and then opens a new connection, which carries only the
	// caller's bytes. Later dials remember the server, and notice within a minute if it
	// has begun to speak RDMA.
	//
	// Plain TCP ranks below software iWARP, so it is not used if the network, Backend or
	// Providers rules that out. Nor is it used with Paths, or for endpoints and datagrams.
	PlainTCP bool
	// Upgrade lets a stream that has reached a listener over TCP, as through NAT or a
	// proxy, move to the adapters at the addresses that the listener offers. The
	// listener has to set [ListenConfig.Upgrade]. The stream moves before the dial
	// returns, and keeps the addresses of the first connection. If it cannot move, the
	// first connection carries on, and Info.Unapplied says why.
	Upgrade bool
	// UpgradeTo, if not empty, limits the offered addresses that an upgrade follows.
	UpgradeTo []netip.Prefix

	// BusyPoll is how long a blocked call spins before it sleeps. Spinning lowers
	// latency, but occupies a processor. If it is zero, a call spins briefly, and only
	// while that has been taking less processor time than sleeping would. If it is
	// negative, no call spins.
	//
	// A positive value is at most 100 ms. The goroutine that serves the connection
	// while no call is blocked then spins for that long too, after any traffic.
	BusyPoll time.Duration
	// MaxWindow is the largest that a busy stream's receive buffer grows, and so
	// the most data that it receives in one round trip. It is from 16 KiB to
	// 256 MiB; zero means 4 MiB.
	MaxWindow int
	// Packet holds the settings that only [Dialer.DialPacket] uses.
	Packet PacketConfig
	// Trace, if not nil, holds hooks for the events of dials and their connections.
	Trace *Trace
}

// Dial connects to address on the named network: "ib", "roce", "iwarp", "shm", or
// "rdma" for the best available, which on one Linux host is shared memory. A name that ends
// in 4 or 6, such as "rdma4", uses IPv4 or IPv6 alone. Addresses are as for TCP in package
// net. The result is a [*Conn].
func Dial(network, address string) (net.Conn, error) {
	var d Dialer
	return d.Dial(network, address)
}

// Dial is [Dialer.DialContext] without a context.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is [Dial] with d's settings. It returns at once when ctx ends. Once
// the connection is open, ctx has no effect on it.
//
// Providers and addresses are tried in order, and the attempts may overlap: see
// FallbackDelay. One that gets no answer while a later one connects goes last for
// the next minute. An rdmaconn listener accepts only the attempt that won.
//
// Many dials to one listener take turns. For as long as it answers the others, that wait
// does not count against FailureTimeout.
//
// The DNS and connect hooks of an [net/http/httptrace.ClientTrace] in ctx are called. There is
// one ConnectStart for each address tried, and its ConnectDone comes as the dial ends.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	c, err := d.DialStream(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// DialStream is [Dialer.DialContext] with a result that needs no type assertion.
func (d *Dialer) DialStream(ctx context.Context, network, address string) (*Conn, error) {
	if err := d.validate(); err != nil {
		return nil, d.failed(network, dial.Outcome{}, err)
	}
	ctx, cancel := d.withDeadline(ctx)
	defer cancel()
	cfg := d.config(dial.StreamNetwork(network, d.PlainTCP), address)
	ctx, connects := traceConnects(ctx, network)
	if connects != nil {
		cfg.Connecting = connects.start
	}
	opened, outcome, err := dial.Stream(ctx, cfg)
	connects.finish(outcome, err)
	if err != nil {
		return nil, d.failed(network, outcome, err)
	}
	c := newConn(network, opened, outcome)
	d.keepAlive().apply(c)
	process.dialed(c.record)
	d.Trace.connected(c.Info)
	return c, nil
}

// HTTPDialer returns a function for http.Transport's DialContext. That function
// dials network, whichever network the transport asks for.
func (d *Dialer) HTTPDialer(network string) func(ctx context.Context, _, address string) (net.Conn, error) {
	return func(ctx context.Context, _, address string) (net.Conn, error) {
		return d.DialContext(ctx, network, address)
	}
}

// GRPCDialer returns a function for grpc.WithContextDialer, which dials network.
func (d *Dialer) GRPCDialer(network string) func(ctx context.Context, address string) (net.Conn, error) {
	return func(ctx context.Context, address string) (net.Conn, error) {
		return d.DialContext(ctx, network, address)
	}
}

func (d *Dialer) options() verbs.Options {
	return verbs.Options{
		Class:          d.Class,
		FailureTimeout: d.FailureTimeout,
		Timers:         d.keepAlive().hasten(d.Timers, d.FailureTimeout),
		BusyPoll:       d.BusyPoll,
		Control:        controlFunc(d.ControlContext, d.Control),
	}
}

// withDeadline returns a context that also ends as Timeout and Deadline say. As in package
// net, a negative Timeout has already passed.
func (d *Dialer) withDeadline(ctx context.Context) (context.Context, context.CancelFunc) {
	deadline := d.Deadline
	if end := time.Now().Add(d.Timeout); d.Timeout != 0 && (deadline.IsZero() || end.Before(deadline)) {
		deadline = end
	}
	if deadline.IsZero() {
		return ctx, func() {}
	}
	return context.WithDeadline(ctx, deadline)
}

func (d *Dialer) validate() error {
	return errors.Join(
		checkSettings(d.options(), d.MaxWindow),
		verbs.CheckRange("FallbackDelay", d.FallbackDelay, 0, verbs.MaxFailureTimeout),
		dial.ValidateUpgradeTo(d.UpgradeTo),
	)
}

// config copies d's settings for one dial.
func (d *Dialer) config(network, address string) dial.Config {
	return dial.Config{
		Filter:        dial.Filter{Network: network, Backend: d.Backend},
		Address:       address,
		Providers:     providersOrSystem(d.Providers),
		Source:        dial.NormalizeSource(d.Source),
		Resolver:      d.Resolver,
		Options:       d.options(),
		MaxWindow:     d.MaxWindow,
		FallbackDelay: d.FallbackDelay,
		PlainTCP:      d.PlainTCP,
		Upgrade:       d.Upgrade,
		UpgradeTo:     d.UpgradeTo,
		Paths:         planFunc(d.Paths),
		Tracer:        tracer{d.Trace},
	}
}

// failed counts a failed dial of a stream or an endpoint, and wraps its error.
func (d *Dialer) failed(network string, outcome dial.Outcome, err error) error {
	process.count(nil, func(s *counts) { s.FailedDials++ })
	source := netip.AddrPortFrom(dial.NormalizeSource(d.Source), 0)
	return opError("dial", network, tcpAddr(source), tcpAddr(outcome.Remote), publicError(err))
}
