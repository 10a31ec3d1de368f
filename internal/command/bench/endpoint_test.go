package bench

import (
	"context"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// serveEndpoints returns the address of a server, and the errors that it reports.
func serveEndpoints(tb testing.TB) (string, <-chan error) {
	l, err := new(conn.ListenConfig).ListenEndpoint(tb.Context(), "iwarp", netip.AddrPortFrom(conntest.Loopback(), 0).String())
	require.NoError(tb, err)
	failures, ended := make(chan error, 1), make(chan error)
	s := Server{Failed: func(_ net.Addr, err error) { failures <- err }}
	go func() { ended <- s.ServeEndpoints(tb.Context(), l) }()
	tb.Cleanup(func() { require.ErrorIs(tb, <-ended, context.Canceled) })
	return l.Addr().String(), failures
}

// On iWARP, one message beyond the server's window would end the connection.
func TestPipelineCountsWhatWasDone(t *testing.T) {
	address, _ := serveEndpoints(t)
	for _, op := range []conn.Op{conn.OpSend, conn.OpWrite, conn.OpRead} {
		e, err := DialEndpoint(t.Context(), new(conn.Dialer), "iwarp", address, 100, false)
		require.NoError(t, err)
		var operations, timeRequests int64
		for test := e.Pipeline(op); operations < 5*window; timeRequests += 2 {
			s, err := test(time.Millisecond)
			require.NoError(t, err)
			require.Equal(t, 100*s.Operations, s.Bytes)
			operations += s.Operations
		}
		stats := e.Stats()
		require.Equal(t, operations, stats.Sends-timeRequests+stats.Writes+stats.Reads)
		require.NoError(t, e.Close())
	}
}

func TestEndpointServerRefusesStrangers(t *testing.T) {
	address, failures := serveEndpoints(t)
	for _, hello := range [][]byte{nil, []byte("GET / HTTP/1.1"), request(kindSink, MaxSize+1)} {
		_, err := new(conn.Dialer).DialEndpoint(t.Context(), "iwarp", address, conn.EndpointConfig{PrivateData: hello})
		require.ErrorIs(t, err, conn.ErrRejected)
		require.Error(t, <-failures)
	}
}
