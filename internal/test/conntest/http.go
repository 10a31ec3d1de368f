package conntest

import (
	"bytes"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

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

// checkWeb checks that requests arrive alive, and share one connection.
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
	client.Timeout = patience
	transport := client.Transport.(*http.Transport)
	transport.DialContext = s.Dialer.HTTPDialer(s.Network)
	if config := transport.TLSClientConfig; config != nil {
		config.ServerName = "example.com" // the name in httptest's certificate
	}

	// net/http gives up a connection if its writing goroutine is this late to report.
	const stall = 50 * time.Millisecond
	allowed := int32(1)
	for i := range 20 {
		body, began := Bytes(byte(i), i*i*200), time.Now()
		resp, err := client.Post(server.URL, "application/octet-stream", bytes.NewReader(body))
		require.NoError(t, err)
		RequireStream(t, resp.Body, body)
		require.NoError(t, resp.Body.Close())
		require.Equal(t, http.StatusOK, resp.StatusCode)
		require.Equal(t, protoMajor, resp.ProtoMajor)
		if protoMajor == 1 && time.Since(began) >= stall {
			allowed++
		}
	}
	require.LessOrEqual(t, connections.Load(), allowed)
}
