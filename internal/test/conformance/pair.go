package conformance

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Config returns a configuration that suits every device, siw included.
func Config() verbs.QPConfig {
	return verbs.QPConfig{SendDepth: 128, RecvDepth: 128, MaxSegments: 4, MaxInline: 64}
}

// params returns handshake parameters that allow RDMA Reads both ways.
func params(privateData []byte) verbs.Params {
	return verbs.Params{PrivateData: privateData, InitiatorDepth: 4, ResponderDepth: 4}
}

// Pair returns the ends of a new connection, which close when tb ends. Nobody
// polls them yet: see [Drive].
func Pair(tb testing.TB, s Setup, cfg verbs.QPConfig) (client, server verbs.QP) {
	tb.Helper()
	h := s.begin(tb, s.listen(tb), cfg, params(nil))
	h.accept(tb, cfg, params(nil))
	return h.client, h.server
}

// Connect returns the driven ends of a new connection made with [Config].
func Connect(tb testing.TB, s Setup) (client, server *End) {
	tb.Helper()
	c, sv := Pair(tb, s, Config())
	return Drive(tb, c), Drive(tb, sv)
}

// Pattern returns n bytes that depend on seed and have no short period.
func Pattern(seed, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(b)
	return b
}

func bounded(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), waitLimit)
	tb.Cleanup(cancel)
	return ctx
}

// start runs f in a goroutine, for await to collect.
func start[T any](f func() T) <-chan T {
	c := make(chan T, 1)
	go func() { c <- f() }()
	return c
}

func await[T any](tb testing.TB, c <-chan T, what string) T {
	tb.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(waitLimit):
		tb.Fatalf("waited %v for %s", waitLimit, what)
		panic("unreachable")
	}
}

func requirePending[T any](tb testing.TB, c <-chan T, what string) {
	tb.Helper()
	select {
	case v := <-c:
		tb.Fatalf("%s: got %+v", what, v)
	case <-time.After(quietPeriod):
	}
}

// requireBytes compares without printing megabytes.
func requireBytes(tb testing.TB, want, got []byte, what string) {
	tb.Helper()
	require.Equal(tb, len(want), len(got), "%s: length", what)
	if bytes.Equal(want, got) {
		return
	}
	i := 0
	for want[i] == got[i] {
		i++
	}
	end := min(i+16, len(want))
	tb.Fatalf("%s: at byte %d of %d got % x, want % x", what, i, len(want), got[i:end], want[i:end])
}

// requireFailure checks that err is one that callers will take for fatal.
func requireFailure(tb testing.TB, err error) {
	tb.Helper()
	require.Error(tb, err)
	require.NotErrorIs(tb, err, io.EOF)
	require.NotErrorIs(tb, err, syscall.ETIMEDOUT)
}

func (s Setup) listen(tb testing.TB) verbs.Listener {
	tb.Helper()
	l, err := s.Server.Listen(netip.AddrPortFrom(s.ListenAddr, 0), verbs.ListenConfig{})
	require.NoError(tb, err, "Listen")
	tb.Cleanup(func() { _ = l.Close() })
	return l
}

func (s Setup) query(remote netip.AddrPort) verbs.Query {
	return verbs.Query{Local: s.Local, Remote: remote}
}

func (s Setup) newQP(tb testing.TB, remote netip.AddrPort, cfg verbs.QPConfig) verbs.ActiveQP {
	tb.Helper()
	path, err := s.Client.Route(bounded(tb), s.query(remote))
	require.NoError(tb, err, "Route")
	qp, err := s.Client.NewQP(bounded(tb), path, cfg)
	require.NoError(tb, err, "NewQP")
	tb.Cleanup(func() { _ = qp.Close() })
	return qp
}

// A handshake is a connection on its way to being open.
type handshake struct {
	client  verbs.ActiveQP
	request verbs.Request
	server  verbs.QP

	cancel    context.CancelFunc // ends Connect's context
	connected <-chan error       // Connect's outcome
	answer    verbs.Params       // valid once connected has delivered
}

// dial calls Connect in the background.
func dial(tb testing.TB, qp verbs.ActiveQP, p verbs.Params) *handshake {
	ctx, cancel := context.WithCancel(bounded(tb))
	h := &handshake{client: qp, cancel: cancel}
	h.connected = start(func() (err error) {
		// A connection must outlive the context that opened it.
		defer cancel()
		h.answer, err = qp.Connect(ctx, p)
		return err
	})
	return h
}

// begin dials l and waits for the request to arrive.
func (s Setup) begin(tb testing.TB, l verbs.Listener, cfg verbs.QPConfig, p verbs.Params) *handshake {
	tb.Helper()
	return dial(tb, s.newQP(tb, l.Addr(), cfg), p).arrive(tb, l)
}

func (h *handshake) arrive(tb testing.TB, l verbs.Listener) *handshake {
	tb.Helper()
	request, err := l.Next(bounded(tb))
	if err != nil {
		tb.Fatalf("Next: %v; Connect: %v", err, h.outcome(tb))
	}
	tb.Cleanup(func() { _ = request.Reject(nil) })
	h.request = request
	return h
}

func (h *handshake) outcome(tb testing.TB) error {
	tb.Helper()
	return await(tb, h.connected, "Connect to return")
}

func (h *handshake) newServer(tb testing.TB, cfg verbs.QPConfig) {
	tb.Helper()
	qp, err := h.request.NewQP(cfg)
	require.NoError(tb, err, "Request.NewQP")
	tb.Cleanup(func() { _ = qp.Close() })
	h.server = qp
}

func (h *handshake) accept(tb testing.TB, cfg verbs.QPConfig, p verbs.Params) {
	tb.Helper()
	if h.server == nil {
		h.newServer(tb, cfg)
	}
	ctx, cancel := context.WithCancel(bounded(tb))
	defer cancel()
	accepted := start(func() error { return h.request.Accept(ctx, p) })

	// The end that opens first must be polled while the other finishes.
	var open verbs.QP
	tick := time.NewTicker(time.Millisecond)
	defer tick.Stop()
	expired := time.After(waitLimit + slack)
	for waiting := 2; waiting > 0; {
		select {
		case err := <-h.connected:
			require.NoError(tb, err, "Connect")
			open = h.client
			waiting--
		case err := <-accepted:
			require.NoError(tb, err, "Accept")
			open = h.server
			waiting--
		case <-tick.C:
			if open != nil {
				n, err := open.Poll(make([]verbs.Completion, 1))
				require.NoError(tb, err, "Poll on a new connection")
				require.Zero(tb, n, "completions on a new connection")
			}
		case <-expired:
			tb.Fatal("Connect or Accept outlived its context")
		}
	}
}

func (h *handshake) drive(tb testing.TB) (client, server *End) {
	return Drive(tb, h.client), Drive(tb, h.server)
}
