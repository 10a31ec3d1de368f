package conntest

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func checkHTTP(t *testing.T, s Setup)  { checkWeb(t, s, (*httptest.Server).Start, 1) }
func checkHTTPS(t *testing.T, s Setup) { checkWeb(t, s, (*httptest.Server).StartTLS, 1) }

func checkHTTP2(t *testing.T, s Setup) {
	checkWeb(t, s, func(server *httptest.Server) {
		server.EnableHTTP2 = true
		server.StartTLS()
	}, 2)
}

// checkWeb checks that requests arrive with their context alive, and that
// connections are reused.
func checkWeb(t *testing.T, s Setup, start func(*httptest.Server), protoMajor int) {
	var connections atomic.Int32
	server := &httptest.Server{Listener: s.Listener(t), Config: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, err := io.ReadAll(r.Body)
			if err != nil || r.Context().Err() != nil {
				w.WriteHeader(http.StatusInternalServerError)
			}
			_, _ = w.Write(body) // the client compares it
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				connections.Add(1)
			}
		},
	}}
	start(server)
	defer server.Close()
	client := server.Client()
	client.Timeout = waitLimit
	transport := client.Transport.(*http.Transport)
	transport.DialContext = s.Dialer.HTTPDialer(s.Network)
	if config := transport.TLSClientConfig; config != nil {
		config.ServerName = "example.com" // the name in httptest's certificate
	}

	if protoMajor == 2 {
		postEchoes(t, server.URL, protoMajor, client.Do)
		require.EqualValues(t, 1, connections.Load())
		return
	}
	// The HTTP/1 client of net/http drops a good connection if one of its own
	// goroutines is 50 ms late, so its connections cannot be counted. The client and
	// the server are checked one at a time instead.
	postEchoes(t, server.URL, protoMajor, requireIdleConnReused(t, client))

	c, err := transport.DialContext(t.Context(), "tcp", server.Listener.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	bound(t, c)
	if server.TLS != nil {
		c = tls.Client(c, transport.TLSClientConfig)
	}
	responses := bufio.NewReader(c)
	postEchoes(t, server.URL, protoMajor, func(req *http.Request) (*http.Response, error) {
		if err := req.Write(c); err != nil {
			return nil, err
		}
		return http.ReadResponse(responses, req)
	})
}

type doFunc func(*http.Request) (*http.Response, error)

// requireIdleConnReused returns client.Do, with a check that each connection which
// the client keeps does carry the next request.
func requireIdleConnReused(t *testing.T, client *http.Client) doFunc {
	var kept atomic.Bool
	trace := &httptrace.ClientTrace{
		PutIdleConn: func(err error) { kept.Store(assert.NoError(t, err)) },
		GotConn: func(info httptrace.GotConnInfo) {
			assert.Equal(t, kept.Swap(false), info.Reused, "whether the connection was reused")
		},
	}
	return func(req *http.Request) (*http.Response, error) {
		return client.Do(req.WithContext(httptrace.WithClientTrace(req.Context(), trace)))
	}
}

// postEchoes posts bodies of growing sizes, and checks that each comes back.
func postEchoes(t *testing.T, url string, protoMajor int, do doFunc) {
	for i := range 20 {
		body := Bytes(byte(i), i*i*200)
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, bytes.NewReader(body))
		require.NoError(t, err)
		resp, err := do(req)
		require.NoError(t, err)
		RequireStream(t, resp.Body, body)
		require.NoError(t, resp.Body.Close())
		require.Equal(t, http.StatusOK, resp.StatusCode)
		require.Equal(t, protoMajor, resp.ProtoMajor)
	}
}
