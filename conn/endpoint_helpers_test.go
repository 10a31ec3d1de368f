package conn_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
)

// An endpointTest is one test on one back end.
type endpointTest struct {
	*testing.T
	conntest.Setup
	ctx context.Context // bounds every wait
}

func newEndpointTest(t *testing.T, s conntest.Setup) endpointTest {
	ctx, cancel := context.WithTimeout(context.Background(), 90*time.Second)
	t.Cleanup(cancel)
	return endpointTest{t, s, ctx}
}

func (t endpointTest) run(name string, test func(endpointTest)) {
	t.Run(name, func(sub *testing.T) { test(newEndpointTest(sub, t.Setup)) })
}

func (t endpointTest) listen() *conn.EndpointListener {
	t.Helper()
	l, err := t.Listen.ListenEndpoint(t.ctx, t.Network, t.Address)
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// dial starts to dial l. It returns the request, and a function that waits for the dial.
func (t endpointTest) dial(l *conn.EndpointListener, cfg conn.EndpointConfig) (*conn.EndpointRequest, func() (*conn.Endpoint, error)) {
	t.Helper()
	var ep *conn.Endpoint
	g, ctx := errgroup.WithContext(t.ctx)
	g.Go(func() (err error) {
		ep, err = t.Dialer.DialEndpoint(t.ctx, t.Network, l.Addr().String(), cfg)
		return err
	})
	req, err := l.Next(ctx)
	require.NoError(t, err, "%v", context.Cause(ctx))
	return req, func() (*conn.Endpoint, error) {
		err := g.Wait()
		if err == nil {
			t.Cleanup(ep.Abort)
		}
		return ep, err
	}
}

func (t endpointTest) accept(req *conn.EndpointRequest, cfg conn.EndpointConfig) *conn.Endpoint {
	t.Helper()
	ep, err := req.Accept(t.ctx, cfg)
	require.NoError(t, err)
	t.Cleanup(ep.Abort)
	return ep
}

func (t endpointTest) pairWith(clientCfg, serverCfg conn.EndpointConfig) (client, server *conn.Endpoint) {
	t.Helper()
	req, outcome := t.dial(t.listen(), clientCfg)
	server = t.accept(req, serverCfg)
	client, err := outcome()
	require.NoError(t, err)
	return client, server
}

func (t endpointTest) pair() (client, server *conn.Endpoint) {
	t.Helper()
	return t.pairWith(conn.EndpointConfig{}, conn.EndpointConfig{})
}

// openEndpoints returns the ends of n connections with default settings.
func openEndpoints(tb testing.TB, s conntest.Setup, n int) (clients, servers []*conn.Endpoint) {
	tb.Helper()
	l, err := s.Listen.ListenEndpoint(tb.Context(), s.Network, s.Address)
	require.NoError(tb, err)
	defer l.Close()
	clients, servers = make([]*conn.Endpoint, n), make([]*conn.Endpoint, n)
	for i := range n {
		g, ctx := errgroup.WithContext(tb.Context())
		g.Go(func() (err error) {
			clients[i], err = s.Dialer.DialEndpoint(ctx, s.Network, l.Addr().String(), conn.EndpointConfig{})
			return err
		})
		g.Go(func() error {
			req, err := l.Next(ctx)
			if err == nil {
				servers[i], err = req.Accept(ctx, conn.EndpointConfig{})
			}
			return err
		})
		require.NoError(tb, g.Wait())
		tb.Cleanup(clients[i].Abort)
		tb.Cleanup(servers[i].Abort)
	}
	return clients, servers
}

func (t endpointTest) expose(ep *conn.Endpoint, b []byte, rights conn.Rights) *conn.Exposure {
	t.Helper()
	x, err := ep.Expose(b, rights)
	require.NoError(t, err)
	return x
}

func (t endpointTest) alloc(ep *conn.Endpoint, n int) []byte {
	t.Helper()
	r, err := ep.Alloc(n)
	require.NoError(t, err)
	return r.Bytes()
}

// sendAndReceive sends a message and receives it, after which earlier Writes are in the memory of to.
func (t endpointTest) sendAndReceive(from, to *conn.Endpoint) {
	t.Helper()
	require.NoError(t, from.Send(t.ctx, []byte("ping")))
	t.requireReceives(to, []byte("ping"))
}

func (t endpointTest) requireReceives(ep *conn.Endpoint, want []byte) {
	t.Helper()
	got := make([]byte, len(want)+1)
	n, err := ep.Receive(t.ctx, got)
	require.NoError(t, err)
	t.requireSame(want, got[:n])
}

func (t endpointTest) requireSame(want, got []byte) {
	t.Helper()
	require.True(t, bytes.Equal(want, got), "%d bytes differ from the %d wanted", len(got), len(want))
}

// collect waits for n completions.
func (t endpointTest) collect(ep *conn.Endpoint, n int) []conn.Completion {
	t.Helper()
	cs := make([]conn.Completion, n)
	for got := 0; got < n; {
		more, err := ep.Wait(t.ctx, cs[got:])
		require.NoError(t, err)
		got += more
	}
	return cs
}

// slicesOf cuts b into n pieces of different sizes, with an empty one among them.
func slicesOf(b []byte, n int) (pieces [][]byte) {
	for i := n; i > 1; i-- {
		cut := len(b) / (i + i%3)
		pieces, b = append(pieces, b[:cut]), b[cut:]
	}
	return append(pieces, nil, b)
}

// requireEnded checks that ep's own work has ended it with kind, which is reported in err
// or, if that is nil, later.
func (t endpointTest) requireEnded(ep *conn.Endpoint, err, kind error) {
	t.Helper()
	kinds := []error{kind}
	if info := ep.Info(); info.Backend == provider.Adapter && info.Network == "iwarp" {
		kinds = append(kinds, conn.ErrDisconnected) // Linux does not report the peer's reason
	}
	t.requireEndedWith(ep, err, kinds...)
}

// requireRefuses checks that the peer's work has ended ep with kind. A device may
// report a less exact error.
func (t endpointTest) requireRefuses(ep *conn.Endpoint, kind error) {
	t.Helper()
	kinds := []error{kind}
	if ep.Info().Backend == provider.Adapter {
		kinds = append(kinds, conn.ErrDisconnected, conn.ErrAccess, conn.ErrProtocol)
	}
	t.requireEndedWith(ep, nil, kinds...)
}

func (t endpointTest) requireEndedWith(ep *conn.Endpoint, err error, kinds ...error) {
	t.Helper()
	if err == nil {
		_, err = ep.Wait(t.ctx, make([]conn.Completion, 1))
	}
	require.True(t, slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) }), "%v is none of %q", err, kinds)
	require.IsType(t, &net.OpError{}, err)
	require.Error(t, ep.Err())
	require.Error(t, ep.Send(t.ctx))
}

// inVirtualTime runs test between two simulated hosts, 2 ms apart.
func inVirtualTime(t *testing.T, test func(endpointTest, *twoHosts)) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) { test(newEndpointTest(t, h.Setup), h) })
}

// requireTimeout gives call a timeout of d, and checks that it fails with a timeout exactly then.
func (t endpointTest) requireTimeout(d time.Duration, call func(context.Context) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.ctx, d)
	defer cancel()
	start := time.Now()
	err := call(ctx)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.True(t, err.(*net.OpError).Timeout()) //nolint:errorlint // it has to be outermost
	require.Equal(t, d, time.Since(start))
}
