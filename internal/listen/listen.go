package listen

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/datagram"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A Config describes one listener. Its fields are as in conn.ListenConfig, and the
// caller has checked their ranges.
type Config struct {
	// Providers all listen. An adapter must come before software of its network.
	Providers []verbs.Provider
	// Local, if not nil, is offered to the dialers that ask for it on another provider.
	Local verbs.LocalProvider
	// Addr may have an unspecified address, and a port of 0.
	Addr netip.AddrPort
	// Family limits the addresses that an unspecified Addr stands for.
	Family    verbs.Family
	Options   verbs.Options
	MaxWindow int
	// Backlog must be positive.
	Backlog   int
	Advertise Advertise
	// PlainTCP and Upgrade apply only to streams.
	PlainTCP, Upgrade bool
	// TCP is set by [Config.UseTCPPort].
	TCP TCPPort
	// Tracer must not be nil.
	Tracer Tracer
	// Divert, if not nil, sees each request before a listener of streams does, and reports
	// whether it has taken it. It must not block.
	Divert func(p verbs.Provider, req verbs.Request) bool

	// onShortage, if not nil, is called while peers wait because no descriptor is free.
	onShortage func(error)
	// tcpUser is set if the listener has to hold its TCP port.
	tcpUser tcpUser
}

// Resolve sets the providers that listen, and looks up address. A provider that would deny the address
// to other processes listens only if the filter names its network, or exclusive is set.
func (cfg *Config) Resolve(
	ctx context.Context, filter dial.Filter, given []provider.Provider, address string, exclusive bool,
) error {
	providers, err := filter.Select(given)
	if err != nil {
		return err
	}
	if filter.Interconnect() == dial.AnyNetwork && !exclusive {
		providers = slices.DeleteFunc(providers, func(p verbs.Provider) bool { return p.Traits().Exclusive })
	}
	cfg.Providers, cfg.Local, cfg.Family = providers, filter.Local(given), filter.Family()
	cfg.Addr, err = dial.LookupLocal(ctx, filter.Family(), address)
	return err
}

func (cfg *Config) streamConfig() stream.Config {
	return stream.Config{Options: cfg.Options, MaxWindow: cfg.MaxWindow}
}

// askControl lets the user's Control refuse a binding of p's that has no socket. It sees the
// address that was asked for, so that refusing a wildcard refuses all that it stands for.
func (cfg *Config) askControl(p verbs.Provider, protocol string) error {
	if _, local := p.(verbs.LocalProvider); (local || p.Traits().OverTCP) && protocol == "tcp" {
		return nil
	}
	addr := cfg.Addr
	if addr.Addr().IsUnspecified() {
		addr = netip.AddrPortFrom(cfg.Family.Wildcard(), addr.Port())
	}
	return verbs.AtStage(verbs.StageBind, cfg.Options.Control.Ask(context.Background(), protocol, addr))
}

// reportFailure tells the tracer that remote got no connection.
func (cfg *Config) reportFailure(p verbs.Provider, remote netip.AddrPort, err error) {
	cfg.Tracer.AttemptFailed(dial.Attempt{Provider: p, Addr: remote, Err: verbs.AtStage(verbs.StageAccept, err)})
}

// shortageHook returns the function to call when addr is kept waiting for a descriptor.
func (cfg *Config) shortageHook(p verbs.Provider, addr netip.AddrPort) func(error, time.Duration) {
	return func(err error, delay time.Duration) {
		cfg.Tracer.Retry(dial.Attempt{Provider: p, Addr: addr, Err: err}, delay)
		if cfg.onShortage != nil {
			cfg.onShortage(err)
		}
	}
}

// waiting returns req with a NewQP that waits for a descriptor, until half of the
// failure timeout has passed since began.
func (cfg *Config) waiting(ctx context.Context, p verbs.Provider, req verbs.Request, began time.Time) *waitingRequest {
	_, remote := req.Addrs()
	return &waitingRequest{
		Request:    req,
		ctx:        ctx,
		began:      began,
		giveUp:     began.Add(cfg.Options.Timeout() / 2),
		onShortage: cfg.shortageHook(p, remote),
	}
}

// A Tracer is told what happens to a listener. It is called from many goroutines.
type Tracer interface {
	// Bound reports that a binding is being served or, with an error, that it is
	// not. It must not close the listener.
	Bound(dial.Attempt)
	// Stages returns the hook for the stages of one handshake, or nil.
	Stages(p provider.Provider, remote netip.AddrPort) verbs.Trace
	// AttemptFailed reports a request that did not become a connection.
	AttemptFailed(dial.Attempt)
	// Retry reports that no descriptor is free, and the wait before the next try.
	Retry(failed dial.Attempt, delay time.Duration)
	// PathEvents returns the hook for a multipath connection's events, or nil.
	PathEvents() func(multipath.Event)
}

// NoTracer is a Tracer that ignores everything.
type NoTracer struct{ dial.NoTracer }

// Bound implements Tracer.
func (NoTracer) Bound(dial.Attempt) {}

// A Handler must accept or reject req, which arrived through p. It must not block,
// because probes would then go unanswered. ctx ends when the socket is unbound.
type Handler func(ctx context.Context, p verbs.Provider, req verbs.Request)

// Requests binds cfg.Addr, and passes each connection request to handle. Probes
// are answered here, so they take no place in a backlog and reach no application.
func Requests(cfg Config, handle Handler) (*Binder[verbs.Listener], error) {
	cfg.Providers = cfg.withLocalPort()
	b := newBinder[verbs.Listener](cfg)
	b.tcp = cfg.TCP
	server := &requestServer{handle: handle, config: &cfg}
	if !cfg.Advertise.RefuseProbes {
		a := &advertiser{Advertise: cfg.Advertise, family: cfg.Family, bindings: b.Bindings}
		server.probes = probe.NewServer(a.addresses)
		b.identity = func() (uint64, []probe.Address) { return server.probes.ID(), a.addresses() }
	}
	b.open = func(p verbs.Provider, addr netip.AddrPort) (verbs.Listener, error) {
		if err := cfg.askControl(p, "tcp"); err != nil {
			return nil, err
		}
		l, err := p.Listen(addr, verbs.ListenConfig{
			Options: cfg.Options,
			Family:  cfg.Family,
			// The socket's own backlog only absorbs bursts, which include probes and joins.
			Backlog:  max(cfg.Backlog, verbs.DefaultBacklog),
			Dropped:  func(remote netip.AddrPort, err error) { cfg.reportFailure(p, remote, err) },
			Shortage: cfg.shortageHook(p, addr),
			TCP:      cfg.tcpConfig(p),
		})
		return l, verbs.AtStage(verbs.StageBind, err)
	}
	b.serve = server.serve
	if err := b.start(cfg.Addr); err != nil {
		return nil, err
	}
	return b, nil
}

// A requestServer separates probes from other requests, on all of a listener's sockets.
type requestServer struct {
	handle Handler
	probes *probe.Server // nil if probes are refused
	config *Config
}

// serve takes requests from l until l fails or ctx ends. It then ends l's probes
// and offers.
func (s *requestServer) serve(ctx context.Context, p verbs.Provider, l verbs.Listener) error {
	var workers sync.WaitGroup
	defer workers.Wait()
	workCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	for {
		req, err := l.Next(ctx)
		if err != nil {
			s.config.checkAdopted(ctx, p, err)
			return err
		}
		await, why := s.config.offerLocal(req)
		switch {
		case await != nil:
			_, remote := req.Addrs()
			workers.Go(func() {
				if claim := s.config.awaitClaim(workCtx, await, remote); claim != nil {
					s.dispatch(workCtx, s.config.Local, claim, &workers)
				}
			})
		case verbs.OnlyAsksForOffer(req):
			s.config.refuseOffer(p, req, why)
		default:
			s.dispatch(workCtx, p, req, &workers)
		}
	}
}

// dispatch passes req to the handler, unless it is a probe. One of workers serves a probe.
func (s *requestServer) dispatch(ctx context.Context, p verbs.Provider, req verbs.Request, workers *sync.WaitGroup) {
	hello, isProbe := probe.Recognize(req.Params().PrivateData)
	switch {
	case !isProbe:
		s.handle(ctx, p, req)
	case s.config.TCP.excludes(p):
		refuse(req, stream.ErrExcluded)
	case s.probes == nil:
		refuse(req, nil)
	default:
		waiting := s.config.waiting(ctx, p, req, verbs.HandshakeBegan(req))
		serveProbe := s.probes.Admit(waiting, hello, s.config.streamConfig(), s.config.Advertise.describer(p, req))
		if serveProbe != nil {
			workers.Go(func() { serveProbe(ctx) })
		}
	}
}

// refuse rejects req, and tells another rdmaconn peer the reason if there is one.
func refuse(req verbs.Request, reason error) {
	_ = req.Reject(stream.Refusal(reason)) // the peer may have gone
}

// Datagrams binds cfg.Addr for table. To end it, pass the Binder's Close to the
// table's Close.
func Datagrams(cfg Config, table *datagram.Table) (*Binder[*datagram.Socket], error) {
	b := newBinder[*datagram.Socket](cfg)
	b.open = func(p verbs.Provider, addr netip.AddrPort) (*datagram.Socket, error) {
		if err := cfg.askControl(p, "udp"); err != nil {
			return nil, err
		}
		return table.Bind(p, addr)
	}
	b.serve = func(ctx context.Context, _ verbs.Provider, s *datagram.Socket) error {
		err := s.Serve()
		if table.Err() != nil {
			// The table is closing. Returning now would have the socket bound again.
			<-ctx.Done()
		}
		return err
	}
	if err := b.start(cfg.Addr); err != nil {
		return nil, err
	}
	return b, nil
}
