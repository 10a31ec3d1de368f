package listen

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/plain"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A TCPPort describes the TCP port of a stream listener that uses it for more than
// software iWARP: for plain clients, for upgrades, or because it has been adopted.
type TCPPort struct {
	// Adopted, if not nil, already listens on the port.
	Adopted net.Listener
	// PlainWait is how long a client may be silent before it counts as plain.
	PlainWait time.Duration

	// provider opens the port, and has Traits.OverTCP.
	provider verbs.Provider
	// excluded means that provider is there only for the port, and is to serve no RDMA.
	excluded bool
	// servesInstead is what an excluded provider's bindings are listed as: shared memory if
	// the port leads to that, and otherwise plain TCP.
	servesInstead provider.Provider
	// required means that there is no listening without the port.
	required bool
}

// errPortIsTCPs is why an iWARP adapter does not listen. siw would need the TCP port for
// itself. Hardware takes the port's connections unseen, unless a port mapper moves it.
var errPortIsTCPs = fmt.Errorf("%w can share a port with the host's TCP, which PlainTCP and Adopt need; "+
	"software iWARP serves this adapter's peers", verbs.ErrNoDevice)

// UseTCPPort makes a stream listener open its TCP port, if its settings need that. If
// cfg.Providers has no provider for it, the first of spare that will do is added.
func (cfg *Config) UseTCPPort(port TCPPort, spare []provider.Provider) error {
	port.required = cfg.PlainTCP || port.Adopted != nil
	if !port.required && !cfg.Upgrade {
		return nil
	}
	usable, _ := dial.Filter{Network: dial.AnyNetwork}.Apply(spare)
	candidates := slices.Concat(cfg.Providers, usable)
	i := slices.IndexFunc(candidates, func(p verbs.Provider) bool { return p.Traits().OverTCP })
	port.provider, port.excluded = candidates[i], i >= len(cfg.Providers)
	if port.excluded {
		isLeft := func(p verbs.Provider) bool { return !port.required || !displaces(port.provider, p) }
		if !slices.ContainsFunc(cfg.Providers, isLeft) {
			return fmt.Errorf("%w: iWARP adapters cannot share a port with the host's TCP, "+
				"which PlainTCP and Adopt need; allow software iWARP, or give them a port of their own", os.ErrInvalid)
		}
		if local, ok := cfg.Providers[0].(verbs.LocalProvider); ok {
			cfg.Local, cfg.Providers = local, nil // it would want the port for itself
		}
		cfg.Providers = append(slices.Clip(cfg.Providers), port.provider)
		port.servesInstead = plain.Provider{}
		if cfg.Local != nil {
			port.servesInstead = cfg.Local
		}
	}
	if port.Adopted != nil && cfg.Addr.Addr() == netip.IPv4Unspecified() {
		cfg.Family = verbs.IPv4 // a socket of both families has the address ::
	}
	cfg.TCP = port
	return nil
}

// holder returns the provider that must hold the TCP port, or nil if none must.
func (t *TCPPort) holder() verbs.Provider {
	if !t.required {
		return nil
	}
	return t.provider
}

// excludes reports whether p listens only so that the TCP port is open.
func (t *TCPPort) excludes(p verbs.Provider) bool { return t.excluded && p == t.provider }

// exclusion returns the reason for refusing a stream whose provider is excluded.
func (cfg *Config) exclusion() error {
	switch {
	case cfg.PlainTCP:
		return verbs.ErrOnlyPlain // even beside shared memory, since it lets the dialer fall back
	case cfg.Local != nil:
		return verbs.ErrOnlyLocal
	}
	return stream.ErrExcluded
}

// displaces reports whether p cannot listen while holder has the TCP port.
func displaces(holder, p verbs.Provider) bool {
	return ownsAddresses(p) && p.Network() == holder.Network()
}

// A tcpUser is told what happens on the TCP port besides requests.
type tcpUser interface {
	acceptPlain(context.Context, verbs.PlainConn)
	failAccept(cause error) error
}

// tcpConfig returns what p has to know of the TCP port.
func (cfg *Config) tcpConfig(p verbs.Provider) verbs.TCPConfig {
	if p != cfg.TCP.provider {
		return verbs.TCPConfig{}
	}
	c := verbs.TCPConfig{Adopted: cfg.TCP.Adopted, PlainWait: cfg.TCP.PlainWait}
	if cfg.PlainTCP {
		c.Plain = cfg.tcpUser.acceptPlain
	}
	return c
}

// checkAdopted makes Accept fail if err, which has ended a socket of p's, is that of an
// adopted listener. Such a socket cannot be opened again.
func (cfg *Config) checkAdopted(ctx context.Context, p verbs.Provider, err error) {
	if cfg.TCP.Adopted == nil || p != cfg.TCP.provider || ctx.Err() != nil {
		return
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	_ = cfg.tcpUser.failAccept(err) // Accept may be failing already
}

// withPlain adds the binding of plain TCP to bindings, if it is served and is not there.
func (cfg *Config) withPlain(bindings []dial.Attempt) []dial.Attempt {
	isTCPPort := func(b dial.Attempt) bool { return b.Provider == cfg.TCP.provider || b.Provider == cfg.Local }
	i := slices.IndexFunc(bindings, isTCPPort)
	if !cfg.PlainTCP || i < 0 {
		return bindings
	}
	return append(bindings, dial.Attempt{Provider: plain.Provider{}, Addr: bindings[i].Addr, Err: bindings[i].Err})
}

// servesRDMA reports whether RDMA peers can connect to b.
func servesRDMA(b dial.Attempt) bool { return b.Err == nil && b.Provider != plain.Provider{} }

// tcpListeners returns the sockets that are on the TCP port.
func (l *StreamListener[C]) tcpListeners() (all []verbs.TCPListener) {
	for _, socket := range l.binder.sockets() {
		if tcp, ok := socket.(verbs.TCPListener); ok {
			all = append(all, tcp)
		}
	}
	return all
}

// TCP returns what listens on the TCP port. It fails unless there is exactly one.
func (l *StreamListener[C]) TCP() (net.Listener, error) {
	all := l.tcpListeners()
	switch {
	case l.closed.Load():
		return nil, net.ErrClosed
	case len(all) != 1:
		return nil, fmt.Errorf("%w: the listener has %d TCP sockets; with PlainTCP it has one",
			errors.ErrUnsupported, len(all))
	}
	return all[0].TCP(), nil
}

// acceptPlain queues a plain connection. Nothing can tell its client that the listener is
// busy, so it waits for a place, as it would in TCP's backlog.
func (l *StreamListener[C]) acceptPlain(ctx context.Context, c verbs.PlainConn) {
	conn := plain.New(c.Conn, c.Unread, l.config.Options)
	conn.Screen(c.Screen)
	if !l.queue.expect() {
		conn.Abort()
		return
	}
	defer l.queue.endExpecting()
	select {
	case l.queue.plainPlaces <- struct{}{}:
	case <-l.ctx.Done():
		conn.Abort()
		return
	case <-ctx.Done():
		conn.Abort()
		return
	}
	why := dial.Attempt{Provider: l.config.TCP.provider, Addr: conn.Info().Remote, Err: c.Reason}
	wrapped := l.wrap(dial.Conn{Plain: conn}, dial.Outcome{Options: l.config.Options, Others: []dial.Attempt{why}})
	if !l.queue.pushEntry(entry[C]{wrapped, l.queue.plainPlaces}) {
		wrapped.Abort()
	}
}
