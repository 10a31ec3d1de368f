package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/listen"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A ListenConfig holds the settings for listening. The zero value works.
type ListenConfig struct {
	// FailureTimeout, Timers, KeepAlive, KeepAliveConfig, BusyPoll and MaxWindow are as
	// in [Dialer], for this end of each connection.
	FailureTimeout  time.Duration
	Timers          qos.Timers
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig
	BusyPoll        time.Duration
	MaxWindow       int
	// Class is the traffic class of what this end sends. The default is to
	// follow each dialer's.
	Class qos.Class

	// Backend, if not empty, is the only kind of back end to listen on.
	Backend provider.Backend
	// Providers, if not empty, replace [SystemProviders]. All of them listen.
	Providers []provider.Provider
	// SoftwareRoCE adds software RoCE to the network "rdma". It is left out by
	// default because only one process can use it on an address.
	SoftwareRoCE bool

	// Control, if not nil, is called before each binding is made, also for devices and
	// addresses that appear later. Its error fails Listen, or the later binding. As in
	// [net.ListenConfig], network is "tcp4" or "tcp6", or for datagrams "udp4" or "udp6".
	//
	// For software iWARP, shared memory and plain TCP, c is the listening socket. Adapters and
	// software RoCE have none, and do not listen if Control calls a method of c: see [HasSocket].
	// It is not called for the socket of a listener that [ListenConfig.Adopt] is given.
	Control func(network, address string, c syscall.RawConn) error

	// PlainTCP serves plain TCP clients too, on the same port and through the same Accept.
	// The networks "tcp", "tcp4" and "tcp6" then stand for "rdma", "rdma4" and "rdma6".
	//
	// The listener then fails if it cannot have the TCP port. iWARP adapters cannot share
	// that port, so software iWARP serves their peers.
	PlainTCP bool
	// PlainTCPWait is how long a client may be silent before it is taken for a plain one.
	// It delays the plain clients of a protocol in which the server speaks first, and no
	// others. Three round trips are added to it. It is from 1 ms to 1 min; zero means 300 ms.
	PlainTCPWait time.Duration
	// Upgrade offers the addresses of this host's adapters to a dialer that has come over
	// TCP, and has set [Dialer.Upgrade]. Advertise limits the offer.
	Upgrade bool

	// Backlog bounds the connections that wait to be accepted. Beyond it, dialers
	// are told that the listener is busy, and try again until they fail with [ErrBusy].
	// It is at most 65536; zero means 1024.
	Backlog int
	// Advertise says what the listener tells peers that look for paths to it.
	Advertise Advertise
	// Packet holds the settings that only [ListenConfig.ListenPacket] uses.
	Packet PacketConfig
	// Trace, if not nil, holds hooks for the events of listeners and their connections.
	Trace *Trace
}

const (
	maxBacklog = 1 << 16
	// The default wait lets Linux resend a lost MPA Request, which it does after 200 ms.
	defaultPlainTCPWait = 300 * time.Millisecond
	minPlainTCPWait     = time.Millisecond
	maxPlainTCPWait     = time.Minute
)

// Advertise says what a listener tells peers that probe it with package pathsel.
// It also limits the addresses that [ListenConfig.Upgrade] offers.
// With the zero value, anyone who can connect learns the listener's addresses,
// their link speeds, and the names of their ports and adapters.
type Advertise struct {
	// Only, if not empty, limits the list to the addresses in these prefixes.
	Only []netip.Prefix
	// Labels add failure domains, such as a rack, to the addresses that they
	// cover. There may be at most 32.
	Labels []qos.Label
	// Off makes the list of addresses empty. Probes still measure the path.
	Off bool
	// RefuseProbes rejects probes, as a listener written in C does.
	RefuseProbes bool
}

// Listen listens on address, on the named network: "ib", "roce", "iwarp", "shm", or
// "rdma" for all of them. A name that ends in 4 or 6, such as "rdma4", listens on IPv4
// or IPv6 alone. Addresses are as for TCP in package net. The result is a [*Listener].
func Listen(network, address string) (net.Listener, error) {
	var lc ListenConfig
	return lc.Listen(context.Background(), network, address)
}

// Listen is [Listen] with lc's settings. ctx bounds only the call.
//
// It binds the same port number on every provider that can serve the address,
// and follows devices and addresses as they come and go. It fails only if no
// provider can listen, or PlainTCP cannot have its port. [Listener.Bindings] says
// which ones are listening.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	l, err := lc.ListenStream(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return l, nil
}

// ListenStream is like [ListenConfig.Listen], and returns the concrete type.
func (lc *ListenConfig) ListenStream(ctx context.Context, network, address string) (*Listener, error) {
	return lc.listenStream(ctx, network, address, nil)
}

// Adopt is like [ListenConfig.ListenStream], but takes its TCP connections from ln: a
// socket that was inherited, one with options such as SO_REUSEPORT, or a wrapper that
// reads the PROXY protocol. The other providers listen on ln's address and port where they
// can, and their connections do not pass through ln. A stream on shared memory passes
// only its handshake through ln. So wrap TLS and access control around the result, and
// not around ln.
//
// ln's address must be a [*net.TCPAddr]. Closing the result closes ln, and so does a
// failure of Adopt. If ln's Accept fails with an error that is not temporary, so does
// the result's.
func (lc *ListenConfig) Adopt(ctx context.Context, network string, ln net.Listener) (*Listener, error) {
	if ln == nil {
		return nil, opError("listen", network, nil, nil, fmt.Errorf("%w: the listener to adopt is nil", os.ErrInvalid))
	}
	addr, ok := ln.Addr().(*net.TCPAddr)
	if !ok || addr == nil || addr.Port == 0 {
		ln.Close()
		err := fmt.Errorf("%w: only a listener on a TCP port can be adopted", os.ErrInvalid)
		return nil, opError("listen", network, nil, ln.Addr(), err)
	}
	l, err := lc.listenStream(ctx, network, addr.String(), ln)
	if err != nil {
		ln.Close()
	}
	return l, err
}

// listenStream listens on address. adopted, if not nil, already does so for TCP.
func (lc *ListenConfig) listenStream(
	ctx context.Context, network, address string, adopted net.Listener,
) (*Listener, error) {
	trace, keepAlive := lc.Trace, lc.keepAlive()
	wrap := func(opened dial.Conn, outcome dial.Outcome) *Conn {
		c := newConn(network, opened, outcome)
		keepAlive.apply(c)
		trace.connected(c.Info)
		process.add(c.record)
		return c
	}
	var streams *listen.StreamListener[*Conn]
	cfg, err := lc.resolve(ctx, dial.StreamNetwork(network, lc.PlainTCP), address)
	if err == nil {
		port := listen.TCPPort{Adopted: adopted, PlainWait: cmp.Or(lc.PlainTCPWait, defaultPlainTCPWait)}
		err = cfg.UseTCPPort(port, slices.Concat(lc.Providers, systemProviders()))
	}
	if err == nil && lc.Upgrade {
		err = dial.CheckUpgradeProviders(providersOrSystem(lc.Providers))
	}
	if err == nil {
		streams, err = listen.Streams(cfg, wrap)
	}
	if err != nil {
		return nil, opError("listen", network, nil, tcpAddr(cfg.Addr), publicError(err))
	}
	return newListener(network, streams, tcpAddr(streams.Addr())), nil
}

// resolve checks lc's settings, chooses the providers and looks up address.
func (lc *ListenConfig) resolve(ctx context.Context, network, address string) (listen.Config, error) {
	advertise := listen.Advertise(lc.Advertise)
	err := errors.Join(
		checkSettings(lc.options(), lc.MaxWindow),
		verbs.CheckRange("Backlog", lc.Backlog, 1, maxBacklog),
		verbs.CheckRange("PlainTCPWait", lc.PlainTCPWait, minPlainTCPWait, maxPlainTCPWait),
		advertise.Validate(),
		ctx.Err(),
	)
	if err != nil {
		return listen.Config{}, err
	}
	cfg := listen.Config{
		Options:   lc.options(),
		MaxWindow: lc.MaxWindow,
		Backlog:   cmp.Or(lc.Backlog, verbs.DefaultBacklog),
		Advertise: advertise,
		PlainTCP:  lc.PlainTCP,
		Upgrade:   lc.Upgrade,
		Tracer:    listenTracer{tracer{lc.Trace}},
	}
	filter := dial.Filter{Network: network, Backend: lc.Backend}
	err = cfg.Resolve(ctx, filter, providersOrSystem(lc.Providers), address, lc.asksForExclusive())
	return cfg, err
}

// asksForExclusive reports whether the providers that would deny the address to other processes
// may listen on the network "rdma".
func (lc *ListenConfig) asksForExclusive() bool { return len(lc.Providers) > 0 || lc.SoftwareRoCE }

func (lc *ListenConfig) options() verbs.Options {
	return verbs.Options{
		Class:          lc.Class,
		FailureTimeout: lc.FailureTimeout,
		Timers:         lc.keepAlive().hasten(lc.Timers, lc.FailureTimeout),
		BusyPoll:       lc.BusyPoll,
		Control:        controlFunc(nil, lc.Control),
	}
}

// A listenTracer is a tracer that also counts a listener's failed handshakes.
type listenTracer struct{ tracer }

func (t listenTracer) AttemptFailed(a dial.Attempt) {
	process.count(a.Provider, func(s *counts) { s.FailedAccepts++ })
	t.hooks.attemptFailed(a)
}
