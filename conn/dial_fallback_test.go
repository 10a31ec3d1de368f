package conn_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// adapterAndSoftware gives the dialer those two providers. first runs before each of the
// adapter's attempts, unless it is nil.
func (h *twoHosts) adapterAndSoftware(first func(context.Context, int) error) (adapter, software *scripted) {
	ps := h.script(first, nil)
	ps[0].backend, ps[1].backend = provider.Adapter, provider.Software
	return ps[0], ps[1]
}

func TestEveryFallbackIsCountedAndLogged(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, h *twoHosts) {
		h.adapterAndSoftware(failsWith(conn.ErrUnreachable))
		var log bytes.Buffer
		onlyWarnings := &slog.HandlerOptions{Level: slog.LevelWarn}
		h.Dialer.Trace = conn.SlogTrace(slog.New(slog.NewTextHandler(&log, onlyWarnings)))
		t.Dialer = h.Dialer
		change := statsSince()

		l := h.Listener(t.T)
		first, second := h.Dial(t.T, l).Info(), h.Dial(t.T, l).Info()
		endpoint, _ := t.pair()
		assert.False(t, first.Remembered)
		assert.True(t, second.Remembered)
		assert.True(t, first.FellBack && second.FellBack && endpoint.Info().FellBack)
		assert.EqualValues(t, 3, change().Fallbacks)
		lines := strings.Split(strings.TrimSpace(log.String()), "\n")
		require.Len(t, lines, 3)
		for _, line := range lines {
			assert.Regexp(t, `rdma connected.* fallback=.*/adapter .*peer unreachable`, line)
		}
	})
}

func TestTheCallersMistakeIsNoReasonToFallBack(t *testing.T) {
	mistake := errors.New("a mistake")
	tooLong := make([]byte, 57)
	returns := func(data []byte, err error) conn.EndpointConfig {
		return conn.EndpointConfig{Prepare: func(*conn.Endpoint) ([]byte, error) { return data, err }}
	}
	inVirtualTime(t, func(t endpointTest, h *twoHosts) {
		_, software := h.adapterAndSoftware(nil)
		t.Dialer = h.Dialer
		l := t.listen()
		for _, cfg := range []conn.EndpointConfig{{PrivateData: tooLong}, returns(tooLong, nil)} {
			_, err := t.Dialer.DialEndpoint(t.ctx, t.Network, l.Addr().String(), cfg)
			requireFatal(t.T, err, "dial", syscall.EMSGSIZE)
			require.ErrorContains(t, err, `57 bytes is over the limit of 56; the network "iwarp" carries more`)
		}
		_, err := t.Dialer.DialEndpoint(t.ctx, t.Network, l.Addr().String(), returns(nil, mistake))
		requireFatal(t.T, err, "dial", mistake)
		require.Zero(t, software.attempts.Load())

		_, err = t.Dialer.DialEndpoint(t.ctx, t.Network, l.Addr().String(), returns(nil, &conn.MemoryLimitError{}))
		requireFatal(t.T, err, "dial", conn.ErrNoMemory)
		require.EqualValues(t, 1, software.attempts.Load(), "software may not share an adapter's shortage")

		req, outcome := t.dial(l, conn.EndpointConfig{})
		t.accept(req, conn.EndpointConfig{})
		client, err := outcome()
		require.NoError(t, err)
		require.False(t, client.Info().FellBack)
	})
}

func TestARefusalIsNotHiddenByALaterProvidersLimit(t *testing.T) {
	f, a, b := simfabric.Pair(simfabric.Config{}, 1)
	defer f.Close()
	closed := softwareIWARP().Listener(t)
	require.NoError(t, closed.Close())
	elsewhere := redirected{verbsProvider(a.Providers()[0]), b}
	d := conn.Dialer{Providers: []provider.Provider{iwarp.Software(iwarp.Config{}), elsewhere}}
	cfg := conn.EndpointConfig{PrivateData: make([]byte, 57)}
	_, err := d.DialEndpoint(t.Context(), "rdma", closed.Addr().String(), cfg)
	requireFatal(t, err, "dial", conn.ErrNoListener)
}

// A redirected provider routes every address to one simulated host.
type redirected struct {
	verbs.Provider
	to *simfabric.Host
}

func (r redirected) Route(ctx context.Context, q verbs.Query) (provider.Path, error) {
	q.Remote = netip.AddrPortFrom(r.to.Port(0).Addr(), q.Remote.Port())
	return r.Provider.Route(ctx, q)
}

func TestASlowPrepareIsNoReasonToFallBack(t *testing.T) {
	slow := conn.EndpointConfig{Prepare: func(*conn.Endpoint) ([]byte, error) {
		time.Sleep(6 * time.Second)
		return nil, nil
	}}
	inVirtualTime(t, func(t endpointTest, h *twoHosts) {
		_, software := h.adapterAndSoftware(nil)
		t.Dialer = h.Dialer
		t.pairWith(conn.EndpointConfig{}, slow)
		t.pairWith(slow, conn.EndpointConfig{})
		require.Zero(t, software.attempts.Load())
	})
}

func TestAnEarlyEndOfTheContextIsReported(t *testing.T) {
	l := softwareIWARP().Listener(t)
	require.NoError(t, l.Close())
	address := l.Addr().String()
	var d conn.Dialer
	d.Providers = conn.SystemProviders()[:4] // software RoCE would take a port that other tests need
	for name, dial := range map[string]func(context.Context) (io.Closer, error){
		"TCP": func(ctx context.Context) (io.Closer, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		},
		"stream": func(ctx context.Context) (io.Closer, error) { return d.DialContext(ctx, "rdma", address) },
		"endpoint": func(ctx context.Context) (io.Closer, error) {
			return d.DialEndpoint(ctx, "rdma", address, conn.EndpointConfig{})
		},
	} {
		for i := range 200 {
			ctx, cancel := context.WithTimeoutCause(t.Context(), time.Duration(i)*time.Microsecond, io.ErrNoProgress)
			_, err := dial(ctx)
			cancel()
			if !errors.Is(err, syscall.ECONNREFUSED) {
				timeout := err.(net.Error).Timeout() //nolint:errorlint // as callers assert it
				require.True(t, timeout, "%s: %v", name, err)
			}
		}
	}
}

func TestDialNamesAnHTTPServer(t *testing.T) {
	silent := httptest.NewServer(http.NotFoundHandler()) // it waits for the end of a line
	defer silent.Close()
	answering, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer answering.Close()
	go func() {
		for c, err := answering.Accept(); err == nil; c, err = answering.Accept() {
			_, _ = io.WriteString(c, "HTTP/1.1 400 Bad Request\r\n\r\n")
			_, _ = io.Copy(io.Discard, c)
			c.Close()
		}
	}()

	d := softwareIWARP().Dialer
	_, err = d.Dial("rdma", answering.Addr().String())
	requireFatal(t, err, "dial", conn.ErrProtocol)
	require.ErrorContains(t, err, `"HTTP/1.1 400 Bad Req", so the port has an HTTP server`)

	d.FailureTimeout = 500 * time.Millisecond
	_, err = d.DialEndpoint(t.Context(), "rdma", silent.Listener.Addr().String(), conn.EndpointConfig{})
	requireFatal(t, err, "dial", conn.ErrUnreachable)
	require.ErrorContains(t, err, "the TCP port is open, so it has another kind of server, such as HTTP")
}

// requireContextIsFreed checks that what dial opens does not keep a value of its context.
func requireContextIsFreed(t *testing.T, dial func(context.Context)) {
	t.Helper()
	type key struct{}
	value := func() weak.Pointer[[1 << 20]byte] {
		value := new([1 << 20]byte)
		ctx, cancel := context.WithCancel(context.WithValue(context.Background(), key{}, value))
		defer cancel()
		dial(ctx)
		return weak.Make(value)
	}()
	for tries := 0; value.Value() != nil; tries++ {
		require.Less(t, tries, 200, "the context's value is still referred to")
		dropStoppedTimers()
		runtime.GC()
		time.Sleep(10 * time.Millisecond)
	}
}

// dropStoppedTimers makes the runtime forget the timers that have been stopped, such as that
// of a cancelled context. It otherwise keeps them until they are due, or until they are a
// quarter of a processor's timers.
func dropStoppedTimers() {
	var wg sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		wg.Go(func() {
			var timers []*time.Timer
			for range 256 {
				timers = append(timers, time.AfterFunc(time.Hour, func() {}))
			}
			for _, timer := range timers {
				timer.Stop()
			}
		})
	}
	wg.Wait()
}

// requireDialsFreeTheirContext dials a stream and an endpoint, and datagrams if s has them.
func requireDialsFreeTheirContext(t endpointTest, datagrams bool) {
	s := t.Setup
	l := s.Listener(t.T)
	requireContextIsFreed(t.T, func(ctx context.Context) {
		c, err := s.Dialer.DialContext(ctx, s.Network, l.Addr().String())
		require.NoError(t, err)
		t.Cleanup(c.(*conn.Conn).Abort)
		conntest.Accept(t.T, l)
	})
	endpoints := t.listen()
	requireContextIsFreed(t.T, func(ctx context.Context) {
		t := t
		t.ctx = ctx
		req, outcome := t.dial(endpoints, conn.EndpointConfig{})
		t.accept(req, conn.EndpointConfig{})
		_, err := outcome()
		require.NoError(t, err)
	})
	if !datagrams {
		return
	}
	server, err := s.Listen.ListenPacket(t.ctx, s.Network, s.Address)
	require.NoError(t, err)
	t.Cleanup(func() { server.Close() })
	requireContextIsFreed(t.T, func(ctx context.Context) {
		c, err := s.Dialer.DialPacket(ctx, s.Network, server.LocalAddr().String())
		require.NoError(t, err)
		t.Cleanup(func() { c.Close() })
	})
}

func TestADialsContextIsFreed(t *testing.T) {
	t.Run("TCP", func(t *testing.T) {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer l.Close()
		requireContextIsFreed(t, func(ctx context.Context) {
			c, err := new(net.Dialer).DialContext(ctx, "tcp", l.Addr().String())
			require.NoError(t, err)
			t.Cleanup(func() { c.Close() })
		})
	})
	t.Run("SoftwareIWARP", func(t *testing.T) {
		s := softwareIWARP()
		s.Network, s.Dialer = "rdma", conn.Dialer{}
		requireDialsFreeTheirContext(newEndpointTest(t, s), false)
	})
	t.Run("SharedMemory", func(t *testing.T) {
		requireDialsFreeTheirContext(newEndpointTest(t, conntest.Setup{Network: "rdma", Address: "127.0.0.1:0"}), false)
	})
	t.Run("Simulated", func(t *testing.T) {
		inVirtualTime(t, func(t endpointTest, h *twoHosts) {
			h.adapterAndSoftware(nil)
			t.Dialer.Providers = append(t.Dialer.Providers, h.Dialer.Providers...)
			requireDialsFreeTheirContext(t, true)
		})
	})
}
