package conn_test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// anyServer is the TLS configuration of a client that checks no certificate.
var anyServer = &tls.Config{InsecureSkipVerify: true}

// selfSigned returns the TLS configuration of a server. It sends no session tickets,
// because a TCP client that exits without reading them resets its connection.
func selfSigned(t *testing.T) *tls.Config {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	require.NoError(t, err)
	var template x509.Certificate
	der, err := x509.CreateCertificate(rand.Reader, &template, &template, public, private)
	require.NoError(t, err)
	certificate := tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}
	return &tls.Config{Certificates: []tls.Certificate{certificate}, SessionTicketsDisabled: true}
}

// serveHTTP serves l until the test ends. It never answers a request for /hang.
func serveHTTP(t *testing.T, l net.Listener, useTLS bool) *http.Server {
	if useTLS {
		l = tls.NewListener(l, selfSigned(t))
	}
	server := &http.Server{
		ErrorLog: log.New(io.Discard, "", 0),
		Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/hang" {
				<-r.Context().Done()
			}
		}),
	}
	go func() { _ = server.Serve(l) }() // it ends with the server
	t.Cleanup(func() { server.Close() })
	return server
}

// A webClient is an HTTP client with one connection.
type webClient struct {
	http.Client
	url string
}

// newWebClient returns a client that has made one request, so its connection is idle.
func newWebClient(dial func(context.Context) (net.Conn, error), useTLS bool) (*webClient, error) {
	c := &webClient{url: "http://server"}
	if useTLS {
		c.url = "https://server"
	}
	c.Transport = &http.Transport{
		DialContext:     func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		TLSClientConfig: anyServer,
	}
	return c, c.get("/")
}

func (c *webClient) get(path string) error {
	response, err := c.Get(c.url + path)
	if err != nil {
		return err
	}
	return response.Body.Close()
}

// timeOut makes a request that must run into the timeout, and returns how long it took.
func (c *webClient) timeOut(t *testing.T, path string, timeout time.Duration) time.Duration {
	t.Helper()
	c.Timeout = timeout
	start := time.Now()
	err := c.get(path)
	require.True(t, os.IsTimeout(err), "%v", err)
	return time.Since(start)
}
