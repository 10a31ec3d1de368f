package conntest

import (
	"context"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
)

// ServeEndpoint returns a loopback address on the network "iwarp", whose first
// request goes to serve. The error of serve is only logged, because the client's
// leaving usually causes one.
func ServeEndpoint(tb testing.TB, serve func(context.Context, *conn.EndpointRequest) error) string {
	tb.Helper()
	ctx, done := tb.Context(), make(chan error)
	l, err := new(conn.ListenConfig).ListenEndpoint(ctx, "iwarp", netip.AddrPortFrom(Loopback(), 0).String())
	require.NoError(tb, err)
	go func() {
		req, err := l.Next(ctx)
		l.Close()
		if err == nil {
			err = serve(ctx, req)
		}
		done <- err
	}()
	tb.Cleanup(func() { tb.Log("the server ended with:", <-done) })
	return l.Addr().String()
}
