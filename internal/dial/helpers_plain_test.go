package dial_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/listen"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A serverKind is how a server treats a TCP connection.
type serverKind string

const (
	listener   serverKind = "an RDMA listener"
	slow       serverKind = "an RDMA listener that answers checks at once, and requests after 5 s"
	paused     serverKind = "an RDMA listener that answers nothing until it is resumed"
	likeHTTP   serverKind = "answers in another protocol"
	likeRedis  serverKind = "answers only the check"
	likeTLS    serverKind = "closes the connection"
	mute       serverKind = "never answers"
	closedPort serverKind = "refuses"
	blackHole  serverKind = "drops the SYN"
)

var errBadRequest = verbs.OtherProtocol(fmt.Errorf("%w: 400 Bad Request", verbs.ErrProtocol))

// A fakeTCP stands for software iWARP, with a model of the servers that it reaches. A
// request that reaches an RDMA listener goes on to a real one, on the simulated fabric.
type fakeTCP struct {
	verbs.Provider
	fabricAddr netip.AddrPort // the real listener's, whichever address is dialed
	backend    provider.Backend
	roundTrip  time.Duration
	resumed    chan struct{}

	mu     sync.Mutex
	choose func(netip.AddrPort) serverKind // called for each TCP connection
	// serverEnd is the server's end of the latest plain connection.
	serverEnd net.Conn

	requests, checks, plainDials atomic.Int64
}

func (*fakeTCP) Network() string             { return "iwarp" }
func (f *fakeTCP) Backend() provider.Backend { return f.backend }
func (*fakeTCP) Traits() verbs.Traits        { return verbs.Traits{OverTCP: true} }

// serve makes the connections go to the given kinds of server in turn.
func (f *fakeTCP) serve(kinds ...serverKind) {
	n := -1
	f.serveBy(func(netip.AddrPort) serverKind {
		n++
		return kinds[n%len(kinds)]
	})
}

func (f *fakeTCP) serveBy(choose func(netip.AddrPort) serverKind) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.choose = choose
}

// connect is TCP's handshake.
func (f *fakeTCP) connect(ctx context.Context, remote netip.AddrPort) (serverKind, error) {
	f.mu.Lock()
	kind := f.choose(remote)
	f.mu.Unlock()
	err := sleep(ctx, f.roundTrip)
	switch {
	case err == nil && kind == closedPort:
		err = errNoListener
	case err == nil && kind == blackHole:
		err = sleep(ctx, time.Hour)
	}
	return kind, err
}

// answer waits for what a server does about a request or a check.
func (f *fakeTCP) answer(ctx context.Context, kind serverKind, isCheck bool) error {
	if err := sleep(ctx, f.roundTrip); err != nil {
		return err
	}
	switch {
	case kind == likeHTTP, kind == likeRedis && isCheck:
		return errBadRequest
	case kind == likeTLS:
		return errors.Join(verbs.ErrHungUp, verbs.ErrDisconnected)
	case kind == likeRedis, kind == mute:
		return sleep(ctx, time.Hour)
	case kind == slow && !isCheck:
		return sleep(ctx, 5*time.Second)
	case kind == paused:
		select {
		case <-f.resumed:
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

func (f *fakeTCP) DialPlain(ctx context.Context, q verbs.Query, _ verbs.Options) (net.Conn, error) {
	f.plainDials.Add(1)
	if _, err := f.connect(ctx, q.Remote); err != nil {
		return nil, err
	}
	ours, theirs := net.Pipe()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.serverEnd = theirs
	return addressedConn{ours, q.Remote}, nil
}

type addressedConn struct {
	net.Conn
	remote netip.AddrPort
}

func (c addressedConn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.remote) }

func (f *fakeTCP) CheckPort(ctx context.Context, q verbs.Query, o verbs.Options) error {
	f.checks.Add(1)
	kind, err := f.connect(ctx, q.Remote)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, o.Timeout()/5+4*f.roundTrip, verbs.ErrSilent)
	defer cancel()
	return f.answer(ctx, kind, true)
}

func (f *fakeTCP) Route(_ context.Context, q verbs.Query) (provider.Path, error) {
	return provider.Path{Provider: f, Remote: q.Remote}, nil
}

func (f *fakeTCP) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	onFabric, err := f.Provider.Route(ctx, verbs.Query{Remote: f.fabricAddr})
	if err != nil {
		return nil, err
	}
	options := cfg.Options
	cfg.Trace = nil
	qp, err := f.Provider.NewQP(ctx, onFabric, cfg)
	return &fakeTCPQP{qp, f, path.Remote, options}, err
}

type fakeTCPQP struct {
	verbs.ActiveQP
	tcp     *fakeTCP
	remote  netip.AddrPort
	options verbs.Options
}

func (q *fakeTCPQP) Connect(ctx context.Context, p verbs.Params) (reply verbs.Params, err error) {
	err = q.options.Trace.Run(verbs.StageConnect, func() error {
		q.tcp.requests.Add(1)
		kind, err := q.tcp.connect(ctx, q.remote)
		if err != nil {
			return err
		}
		if q.tcp.backend == provider.Software {
			q.options.PortOpen(netip.AddrPort{})
		}
		if err := q.tcp.answer(ctx, kind, false); err != nil {
			return err
		}
		reply, err = q.ActiveQP.Connect(ctx, p)
		return err
	})
	return reply, err
}

// A streamWire is a wire whose queue pairs a stream can be prepared on. It must not connect.
type streamWire struct {
	*wire
	tcp *fakeTCP
}

func (w streamWire) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	qp, err := w.tcp.NewQP(ctx, path, cfg)
	if err != nil {
		return nil, err
	}
	return streamWireQP{qp, &wireQP{wire: w.wire, options: cfg.Options, isCheck: path.Remote.Port() == 0}}, nil
}

type streamWireQP struct {
	verbs.ActiveQP
	model *wireQP
}

func (q streamWireQP) Connect(ctx context.Context, p verbs.Params) (verbs.Params, error) {
	return q.model.Connect(ctx, p)
}

// A plainRig dials with PlainTCP through a fakeTCP.
type plainRig struct {
	*fabricDial
	*fakeTCP
	t        *testing.T
	listener *listen.StreamListener[openStream]
}

// withServer runs test in virtual time, a millisecond's round trip from a server of the given kind.
func withServer(t *testing.T, kind serverKind, test func(*testing.T, *plainRig)) {
	synctest.Test(t, func(t *testing.T) {
		d := newFabricDial(t, 1)
		r := &plainRig{fabricDial: d, t: t, listener: d.listen(t), fakeTCP: &fakeTCP{
			Provider:   simtest.Provider(d.A),
			fabricAddr: netip.MustParseAddrPort(d.Address),
			backend:    provider.Software,
			roundTrip:  ms,
			resumed:    make(chan struct{}),
		}}
		r.serve(kind)
		r.Providers = []provider.Provider{r.fakeTCP}
		r.PlainTCP = true
		defer time.Sleep(time.Minute) // checks and rechecks outlive their dials
		test(t, r)
	})
}

type plainResult struct {
	dial.Conn
	dial.Outcome
	err  error
	took time.Duration
}

func (r *plainRig) dial(ctx context.Context) plainResult {
	start := time.Now()
	c, outcome, err := dial.Stream(ctx, r.Config)
	if c.Single != nil {
		use(r.t, c)
	}
	return plainResult{c, outcome, err, time.Since(start)}
}

func (r *plainRig) dialMany(n int) []plainResult {
	results := make([]plainResult, n)
	var wg sync.WaitGroup
	for i := range results {
		wg.Go(func() { results[i] = r.dial(r.t.Context()) })
	}
	wg.Wait()
	return results
}

func (r *plainRig) requirePlain() plainResult {
	r.t.Helper()
	got := r.dial(r.t.Context())
	require.NoError(r.t, got.err)
	require.NotNil(r.t, got.Plain, "the connection is not plain")
	return got
}

func (r *plainRig) requireRDMA() plainResult {
	r.t.Helper()
	got := r.dial(r.t.Context())
	require.NoError(r.t, got.err)
	require.NotNil(r.t, got.Single, "the connection is plain")
	return got
}
