package conn_test

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// plainDialer returns a Dialer that falls back to plain TCP. Its provider is a new one, so
// it remembers nothing of a server that had the same port in another test.
func plainDialer() *conn.Dialer {
	type own struct{ verbs.TCPProvider }
	p := &own{iwarp.Software(iwarp.Config{}).(verbs.TCPProvider)}
	return &conn.Dialer{PlainTCP: true, Providers: []provider.Provider{p}, FailureTimeout: time.Minute}
}

// An oldServer is a server of package net.
type oldServer struct {
	net.Listener
	accepted atomic.Int64
}

// startOldServer calls serve for each connection to address, and then closes that connection.
func startOldServer(t *testing.T, address string, serve func(net.Conn)) *oldServer {
	t.Helper()
	l, err := net.Listen("tcp", address)
	require.NoError(t, err)
	s := &oldServer{Listener: l}
	var serving sync.WaitGroup
	serving.Go(func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			s.accepted.Add(1)
			stop := context.AfterFunc(t.Context(), func() { c.Close() })
			serving.Go(func() {
				defer stop()
				defer c.Close()
				serve(c)
			})
		}
	})
	t.Cleanup(func() {
		l.Close()
		serving.Wait()
	})
	return s
}

func echoes(c net.Conn) { _, _ = io.Copy(c, c) }

// dialPlain requires that d gets a plain connection.
func dialPlain(t *testing.T, d *conn.Dialer, address net.Addr) *conn.Conn {
	t.Helper()
	c, err := d.DialStream(t.Context(), "tcp", address.String())
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	require.Equal(t, "tcp", c.Info().Network)
	return c
}

// requireAnswer sends a request and nothing more, and checks all that comes back.
func requireAnswer(t *testing.T, c *conn.Conn, request, answer string) {
	t.Helper()
	_, err := io.WriteString(c, request)
	require.NoError(t, err)
	require.NoError(t, c.CloseWrite())
	got, err := io.ReadAll(c)
	require.NoError(t, err)
	require.Equal(t, answer, string(got))
}

func TestADialFallsBackToEachKindOfPlainServer(t *testing.T) {
	for name, c := range map[string]struct {
		serve  func(net.Conn)
		answer string
		why    string
	}{
		"echo": {echoes, "hello\n", `answered "MPA ID Req Frame`},
		"speaks first": {func(c net.Conn) {
			_, _ = io.WriteString(c, "220 ready\r\n")
			echoes(c)
		}, "220 ready\r\nhello\n", `answered "220 ready\r\n`},
		"closes on a bad header": {func(c net.Conn) {
			first := make([]byte, 1)
			if _, err := c.Read(first); err == nil && first[0] == 'h' {
				_, _ = c.Write(first)
				echoes(c)
			}
		}, "hello\n", "without an MPA Reply"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, d := startOldServer(t, "127.0.0.1:0", c.serve), plainDialer()
			for _, remembered := range []bool{false, true} {
				got := dialPlain(t, d, server.Addr())
				info := got.Info()
				require.Equal(t, remembered, info.Remembered)
				require.False(t, info.FellBack, "there is no adapter")
				require.Len(t, info.Others, 1)
				require.ErrorContains(t, info.Others[0].Err, c.why)
				requireAnswer(t, got, "hello\n", c.answer)
			}
		})
	}
}

func TestADialFallsBackToAServerThatAnswersOnlyAtTheEnd(t *testing.T) {
	t.Parallel()
	server := startOldServer(t, "127.0.0.1:0", func(c net.Conn) {
		all, _ := io.ReadAll(c)
		_, _ = c.Write(all)
	})
	d := plainDialer()
	d.FailureTimeout = 5 * time.Second
	requireAnswer(t, dialPlain(t, d, server.Addr()), "hello", "hello")
}

func TestARequestIsClosedOnceItsServerIsKnownToBePlain(t *testing.T) {
	t.Parallel()
	ended := make(chan time.Time, 10)
	server := startOldServer(t, "127.0.0.1:0", func(c net.Conn) {
		_, _ = io.Copy(io.Discard, c)
		ended <- time.Now()
	})
	d := plainDialer()
	d.FailureTimeout = 10 * time.Second
	dialPlain(t, d, server.Addr())
	check, request := <-ended, <-ended
	require.Less(t, request.Sub(check), 4*time.Second, "for siw's sake it would stay for 4.5 s more")
}

func TestHTTPClientsReachOldServers(t *testing.T) {
	for name, start := range map[string]func(*httptest.Server){
		"HTTP": (*httptest.Server).Start,
		"TLS":  (*httptest.Server).StartTLS,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var requests atomic.Int64
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
				requests.Add(1)
			}))
			server.Config.ErrorLog = log.New(io.Discard, "", 0)
			start(server)
			defer server.Close()
			client := http.Client{Transport: &http.Transport{
				DialContext:       plainDialer().DialContext,
				TLSClientConfig:   &tls.Config{InsecureSkipVerify: true},
				DisableKeepAlives: true,
			}}
			for range 2 {
				response, err := client.Get(server.URL)
				require.NoError(t, err)
				require.NoError(t, response.Body.Close())
				require.Equal(t, http.StatusOK, response.StatusCode)
			}
			require.EqualValues(t, 2, requests.Load(), "the handshake must not reach a handler")
		})
	}
}

func TestThePlainAttemptIsTraced(t *testing.T) {
	t.Parallel()
	server, d := startOldServer(t, "127.0.0.1:0", echoes), plainDialer()
	var events []string // all the hooks run on the dial's goroutine, since there is one candidate
	d.Trace = &conn.Trace{
		StageDone: func(s conn.Step, _ time.Duration, err error) {
			if s.Stage == conn.StageConnect && err == nil {
				events = append(events, "opened "+s.Provider.Network())
			}
		},
		AttemptFailed: func(a conn.Attempt) { events = append(events, "failed "+a.Provider.Network()) },
		Connected:     func(i conn.Info) { events = append(events, "connected "+i.Network) },
	}
	dialPlain(t, d, server.Addr())
	require.Equal(t, []string{"failed iwarp", "opened tcp", "connected tcp"}, events)
}

func TestAPlainConnectionHasTheSourceAddress(t *testing.T) {
	t.Parallel()
	source := netip.MustParseAddr("127.0.0.2")
	if l, err := net.Listen("tcp", source.String()+":0"); err != nil {
		t.Skip("this system has only one loopback address")
	} else {
		l.Close()
	}
	server := startOldServer(t, "127.0.0.1:0", func(c net.Conn) {
		assert.Equal(t, source, netip.MustParseAddrPort(c.RemoteAddr().String()).Addr())
		echoes(c)
	})
	d := plainDialer()
	d.Source = source
	requireAnswer(t, dialPlain(t, d, server.Addr()), "hello", "hello")
}

func TestAListenerOfOursGetsNoPlainStream(t *testing.T) {
	t.Parallel()
	l, d := softwareIWARP().Listener(t), plainDialer()
	c, err := d.DialStream(t.Context(), "tcp4", l.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	require.Equal(t, "iwarp", c.Info().Network)
}

func TestAPlainStreamThatIsClosedUnansweredEndsTheMemory(t *testing.T) {
	t.Parallel()
	server, d := startOldServer(t, "127.0.0.1:0", echoes), plainDialer()
	requireAnswer(t, dialPlain(t, d, server.Addr()), "hello", "hello")
	answered := dialPlain(t, d, server.Addr())
	require.True(t, answered.Info().Remembered)
	requireAnswer(t, answered, "", "")
	require.False(t, dialPlain(t, d, server.Addr()).Info().Remembered)
}

func TestAListenerWithoutSoftwareIWARPCanOfferPlainTCP(t *testing.T) {
	t.Parallel()
	lc := conn.ListenConfig{PlainTCP: true, Providers: []provider.Provider{roce.Adapters()}}
	l, err := lc.Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	d := plainDialer()
	require.ErrorContains(t, dialPlain(t, d, l.Addr()).Info().Others[0].Err, "serves only plain TCP")

	d.PlainTCP = false
	_, err = d.Dial("rdma", l.Addr().String())
	require.ErrorIs(t, err, conn.ErrNoListener)
	require.ErrorContains(t, err, "set Dialer.PlainTCP")
}

func TestWithoutPlainTCPTheErrorNamesIt(t *testing.T) {
	t.Parallel()
	const remedy = "for a plain TCP server, set Dialer.PlainTCP"
	d := plainDialer()
	d.PlainTCP = false
	closes := func(c net.Conn) { _, _ = c.Read(make([]byte, 1)) }
	for _, serve := range []func(net.Conn){echoes, closes} {
		_, err := d.Dial("rdma", startOldServer(t, "127.0.0.1:0", serve).Addr().String())
		require.ErrorContains(t, err, remedy)
	}

	// Endpoints have no fallback, so they are not told to ask for one.
	d.PlainTCP = true
	_, err := d.DialEndpoint(t.Context(), "rdma", startOldServer(t, "127.0.0.1:0", echoes).Addr().String(),
		conn.EndpointConfig{})
	requireFatal(t, err, "dial", conn.ErrProtocol)
	require.NotContains(t, err.Error(), "PlainTCP")
}
