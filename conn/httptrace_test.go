package conn_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/qos"
)

// trace returns a context whose DNS and connect hooks are logged.
func (l *callLog) trace(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		DNSStart:     func(info httptrace.DNSStartInfo) { l.add("DNSStart %s", info.Host) },
		DNSDone:      func(info httptrace.DNSDoneInfo) { l.add("DNSDone %d %v", len(info.Addrs), info.Err) },
		ConnectStart: func(network, addr string) { l.add("ConnectStart %s %s", network, addr) },
		ConnectDone: func(network, addr string, err error) {
			for _, kind := range []error{syscall.ECONNREFUSED, context.DeadlineExceeded, errForbidden} {
				if errors.Is(err, kind) {
					err = kind
				}
			}
			l.add("ConnectDone %s %s %v", network, addr, err)
		},
	})
}

func connectPair(address, result string) []string {
	return []string{"ConnectStart rdma " + address, "ConnectDone rdma " + address + " " + result}
}

func TestHTTPTraceSeesWhatNetWouldShowIt(t *testing.T) {
	t.Parallel()
	host := conntest.Loopback()
	l := conntest.Setup{Network: "rdma", Address: host.String() + ":0"}.Listener(t)
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Listener.Close()
	server.Listener = l
	server.Start()
	defer server.Close()

	// This resolver's own connections are not the request's.
	resolver := (&conntest.NameServer{Addrs: []netip.Addr{host}}).Resolver()
	toNameServer := resolver.Dial
	resolver.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		if c, err := new(net.Dialer).DialContext(ctx, "udp", l.Addr().String()); err == nil {
			c.Close()
		}
		return toNameServer(ctx, network, address)
	}
	var calls callLog
	c, err := (&net.Dialer{Resolver: resolver}).DialContext(calls.trace(t.Context()), "tcp", named(l))
	require.NoError(t, err)
	c.Close()
	want := calls.take()
	require.Len(t, want, 4)

	transport := &http.Transport{DialContext: (&conn.Dialer{Resolver: resolver, PlainTCP: true}).DialContext}
	defer transport.CloseIdleConnections()
	req, err := http.NewRequestWithContext(calls.trace(t.Context()), http.MethodGet, "http://"+named(l), nil)
	require.NoError(t, err)
	resp, err := transport.RoundTrip(req)
	require.NoError(t, err)
	resp.Body.Close()
	require.Equal(t, want, calls.take())
}

func TestHTTPTraceHasOnePairForAnAddress(t *testing.T) {
	for name, tc := range map[string]struct {
		arrange func(*twoHosts)
		result  string
	}{
		"Connects":  {func(*twoHosts) {}, "<nil>"},
		"FallsBack": {func(h *twoHosts) { h.adapterAndSoftware(failsWith(errNobodyThere)) }, "<nil>"},
		"Outruns":   {func(h *twoHosts) { h.adapterAndSoftware(hangs) }, "<nil>"},
		"Retries":   {func(h *twoHosts) { h.a.LoseResolutions(2) }, "<nil>"},
		"IsRefused": {
			func(h *twoHosts) { h.script(failsWith(errNobodyThere), failsWith(errNobodyThere)) },
			syscall.ECONNREFUSED.Error(),
		},
		"IsForbidden": {func(h *twoHosts) { h.Dialer.Control = forbid(h.b.Port(0).Addr()) }, errForbidden.Error()},
		"TimesOut": {
			func(h *twoHosts) { h.Dialer.Timeout = time.Millisecond }, context.DeadlineExceeded.Error(),
		},
	} {
		t.Run(name, func(t *testing.T) {
			withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
				address := h.Listener(t).Addr().String()
				tc.arrange(h)
				var calls callLog
				if c, err := h.Dialer.DialContext(calls.trace(t.Context()), "rdma", address); err == nil {
					defer c.Close()
				}
				require.Equal(t, connectPair(address, tc.result), calls.take())
				time.Sleep(time.Minute)
				require.Empty(t, calls.take(), "after the dial")
			})
		})
	}
}

func TestHTTPTraceEndsWithTheAddressThatConnected(t *testing.T) {
	t.Parallel()
	s := softwareIWARP()
	l := s.Listener(t)
	names := conntest.NameServer{Addrs: []netip.Addr{netip.MustParseAddr("127.0.0.2"), netip.MustParseAddr("127.0.0.1")}}
	s.Dialer.Resolver = names.Resolver()
	s.Dialer.Control = forbid(names.Addrs[0])
	var calls callLog
	c, err := s.Dialer.DialContext(calls.trace(t.Context()), "rdma", named(l))
	require.NoError(t, err)
	defer c.Close()
	failed, connected := connectPair(at("127.0.0.2", l), errForbidden.Error()), connectPair(l.Addr().String(), "<nil>")
	want := []string{"DNSStart storage.test.", "DNSDone 2 <nil>", failed[0], connected[0], failed[1], connected[1]}
	require.Equal(t, want, calls.take())
}

func TestHTTPTraceLeavesOutProbesAndFurtherPaths(t *testing.T) {
	withTwoHosts(t, 2, func(t *testing.T, h *twoHosts) {
		h.Address = ":0"
		address := at(h.b.Port(0).Addr().String(), h.Listener(t))
		h.Dialer.Paths = pathsel.Require(qos.Requirements{Survive: qos.Port})
		var calls callLog
		c, err := h.Dialer.DialContext(calls.trace(t.Context()), "rdma", address)
		require.NoError(t, err)
		defer c.Close()
		require.Equal(t, connectPair(c.RemoteAddr().String(), "<nil>"), calls.take())
	})
}

func TestHTTPTraceLeavesOutAnUpgrade(t *testing.T) {
	t.Parallel()
	s, _ := besideLoopback(t)
	address := at("127.0.0.1", s.Listener(t))
	var calls callLog
	c, err := s.Dialer.DialStream(calls.trace(t.Context()), "rdma", address)
	require.NoError(t, err)
	defer c.Close()
	require.True(t, c.Info().Upgraded)
	require.Equal(t, connectPair(address, "<nil>"), calls.take())
}

// greeter returns a plain server that speaks first, and so is known for one at once.
func greeter(t *testing.T) net.Listener {
	// Dials remember a plain server, so it has an address that no other test uses.
	l, err := net.Listen("tcp", conntest.Loopback().String()+":0")
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				_, _ = io.WriteString(c, "220 this server speaks no RDMA\r\n")
				_, _ = io.Copy(io.Discard, c)
			}()
		}
	}()
	return l
}

func TestHTTPTraceAndControlSeeAPlainConnection(t *testing.T) {
	t.Parallel()
	address := greeter(t).Addr().String()
	var calls, controls callLog
	d := conn.Dialer{PlainTCP: true, Control: controls.control(nil)}
	for range 2 { // the second dial remembers the server
		c, err := d.DialStream(calls.trace(t.Context()), "rdma", address)
		require.NoError(t, err)
		defer c.Close()
		require.Equal(t, "tcp", c.Info().Network)
		require.Equal(t, connectPair(address, "<nil>"), calls.take())
		require.Contains(t, controls.take(), "tcp4 "+address+" socket=true")
	}

	d.Control = controls.control(errForbidden)
	_, err := d.DialStream(calls.trace(t.Context()), "rdma", address)
	require.ErrorIs(t, err, errForbidden)
	require.Equal(t, connectPair(address, errForbidden.Error()), calls.take())
}
