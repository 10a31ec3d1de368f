package conn

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Dialer holds the settings for connecting. The zero value works, and its
// methods are safe for concurrent use.
type Dialer struct {
	// FailureTimeout bounds the time to notice a dead peer: while connecting,
	// and afterwards whether idle or busy. An outage of a quarter of it is
	// survived. It is from 10 ms to 24 h; zero means 10 s.
	FailureTimeout time.Duration
	// Timers overrides single timers that would be derived from FailureTimeout.
	// Info.Unapplied lists those that the back end cannot set.
	Timers qos.Timers
	// Class is the traffic class, in both directions.
	Class qos.Class

	// Backend, if not empty, is the only kind of back end to use. With
	// provider.Adapter, a dial fails rather than fall back to software.
	Backend provider.Backend
	// Providers, if not empty, replace [SystemProviders], and are tried in order.
	Providers []provider.Provider
	// Paths, if not nil, chooses the paths. Otherwise routing does.
	Paths PathSource
	// Source, if valid, is the local address to dial from.
	Source netip.Addr
	// Resolver, if not nil, looks up host names.
	Resolver *net.Resolver
	// FallbackDelay is how long one provider or address gets before the next is
	// tried beside it. Zero means 250 ms, or less if FailureTimeout is short.
	FallbackDelay time.Duration

	// BusyPoll is how long a blocked call spins before it sleeps, trading a
	// processor for latency. It is at most 100 ms.
	BusyPoll time.Duration
	// MaxWindow is the most receive memory that a busy stream grows to, and so
	// the most that it receives in one round trip. It is from 16 KiB to
	// 256 MiB; zero means 4 MiB.
	MaxWindow int
	// Packet holds the settings that only [Dialer.DialPacket] uses.
	Packet PacketConfig
	// Trace, if not nil, is told what happens.
	Trace *Trace
}

// Dial connects to address on the named network: "ib", "roce", "iwarp", or
// "rdma" for the best available. Addresses are as for TCP in package net.
// The result is a [*Conn].
func Dial(network, address string) (net.Conn, error) {
	var d Dialer
	return d.Dial(network, address)
}

// Dial is [Dialer.DialContext] without a context.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is [Dial] with d's settings. It returns at once when ctx ends,
// which has no effect on a connection that is open by then.
//
// Providers and addresses are tried in order, each with a head start over the
// next, and a choice that had to wait for others is remembered for a minute. A
// listener of this package accepts only the attempt that won.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	dl, err := d.prepare(ctx, network, address)
	if err != nil {
		return nil, dl.fail(err)
	}
	c, err := withFreshPaths(ctx, dl, address, dl.dialStream)
	if err != nil {
		return nil, dl.fail(err)
	}
	process.opened(c, dl)
	d.Trace.connected(c.Info)
	return c, nil
}

func (dl *dialing) dialStream(ctx context.Context) (*Conn, error) {
	if dl.plan.Together && len(dl.candidates) > 1 || dl.plan.Survive != "" {
		return dl.dialTogether(ctx)
	}
	racing := len(dl.candidates) > 1
	s, err := race(ctx, dl, opener[*stream.Conn]{
		open: func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*stream.Conn, error) {
			return stream.Dial(ctx, p, path, stream.Config{Options: o, MaxWindow: dl.MaxWindow, Racing: racing})
		},
		discard: (*stream.Conn).Abort,
	})
	if err != nil {
		return nil, err
	}
	if racing {
		if err := s.Commit(); err != nil {
			return nil, verbs.AtStage(StageConnect, err)
		}
	}
	return newConn(dl.network, pace(s, dl.plan.ServiceRate), dl.origin()), nil
}

// HTTPDialer returns a function for http.Transport's DialContext, which dials
// network where the transport asks for TCP.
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
	return verbs.Options{Class: d.Class, FailureTimeout: d.FailureTimeout, Timers: d.Timers, BusyPoll: d.BusyPoll}
}
