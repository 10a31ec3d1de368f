package conn_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/provider/shm"
)

// onThisHost returns a Setup with the system's providers, at an address of the test's own. A
// failure that a dial remembers then affects no other test.
func onThisHost(network string) conntest.Setup {
	return conntest.Setup{Network: network, Address: conntest.Loopback().String() + ":0"}
}

// requireOn dials l, and checks that both ends are on the network and can talk.
func requireOn(t *testing.T, network string, s conntest.Setup, l *conn.Listener) conn.Info {
	t.Helper()
	client, server := s.Dial(t, l), conntest.Accept(t, l)
	require.Equal(t, network, client.Info().Network, client.Info().Others)
	require.Equal(t, network, server.Info().Network)
	requireTalk(t, client, server)
	return client.Info()
}

// whyNotShared returns the one reason that info gives for not using shared memory.
func whyNotShared(t *testing.T, info conn.Info) error {
	t.Helper()
	shared := slices.DeleteFunc(info.Others, func(a conn.Attempt) bool { return a.Provider.Network() != "shm" })
	require.Len(t, shared, 1)
	return shared[0].Err
}

// networkPairs has what a stream and an endpoint get, or "" if the dial fails.
var networkPairs = []struct{ dialer, listener, stream, endpoint string }{
	{"rdma", "rdma", "shm", "iwarp"},
	{"rdma", "shm", "shm", ""},
	{"rdma", "iwarp", "iwarp", "iwarp"},
	{"shm", "rdma", "shm", "shm"},
	{"shm", "shm", "shm", "shm"},
	{"shm", "iwarp", "", ""},
	{"iwarp", "rdma", "iwarp", "iwarp"},
	{"iwarp", "shm", "", ""},
	{"iwarp", "iwarp", "iwarp", "iwarp"},
}

func TestStreamsBetweenNetworks(t *testing.T) {
	t.Parallel()
	for _, pair := range networkPairs {
		t.Run(pair.dialer+" to "+pair.listener, func(t *testing.T) {
			l := onThisHost(pair.listener).Listener(t)
			if pair.stream == "" {
				_, err := conn.Dial(pair.dialer, l.Addr().String())
				requireFatal(t, err, "dial", conn.ErrNoListener)
				require.ErrorContains(t, err, "shared memory")
				return
			}
			info := requireOn(t, pair.stream, onThisHost(pair.dialer), l)
			require.False(t, info.FellBack || info.Upgraded || info.Remembered)
			if pair.dialer == "rdma" && pair.stream != "shm" {
				require.ErrorIs(t, whyNotShared(t, info), verbs.ErrNoOffer)
			}
		})
	}
}

func TestEndpointsBetweenNetworks(t *testing.T) {
	t.Parallel()
	for _, pair := range networkPairs {
		t.Run(pair.dialer+" to "+pair.listener, func(t *testing.T) {
			dialing := newEndpointTest(t, onThisHost(pair.dialer))
			l := newEndpointTest(t, onThisHost(pair.listener)).listen()
			cfg := conn.EndpointConfig{PrivateData: []byte("hello")}
			if pair.endpoint == "" {
				d := conn.Dialer{Providers: softwareWithout("roce")} // software RoCE would take a port
				_, err := d.DialEndpoint(t.Context(), pair.dialer, l.Addr().String(), cfg)
				requireFatal(t, err, "dial", conn.ErrNoListener)
				require.ErrorContains(t, err, "shared memory")
				requireNoRequest(t, l)
				return
			}
			req, dialed := dialing.dial(l, cfg)
			require.Equal(t, "hello", string(req.PrivateData))
			server := dialing.accept(req, conn.EndpointConfig{})
			client, err := dialed()
			require.NoError(t, err)
			require.Equal(t, pair.endpoint, client.Info().Network)
			require.Equal(t, pair.endpoint, server.Info().Network)
			dialing.sendAndReceive(client, server)
		})
	}
}

// softwareWithout returns the system's software providers, but for one network's.
func softwareWithout(network string) []provider.Provider {
	return slices.DeleteFunc(conn.SystemProviders(), func(p provider.Provider) bool {
		return p.Backend() != provider.Software || p.Network() == network
	})
}

func requireNoRequest(t *testing.T, l *conn.EndpointListener) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
	defer cancel()
	_, err := l.Next(ctx)
	require.ErrorIs(t, err, context.DeadlineExceeded, "the application saw a request")
}

func TestAProbeOverSharedMemoryReachesNoApplication(t *testing.T) {
	t.Parallel()
	for _, network := range []string{"rdma", "shm"} {
		l := newEndpointTest(t, onThisHost(network)).listen()
		paths, err := (&pathsel.Config{Timeout: time.Minute}).Enumerate(t.Context(), "shm", l.Addr().String())
		require.NoError(t, err)
		require.Len(t, paths, 1)
		require.True(t, paths[0].Latency.Known())
		requireNoRequest(t, l)
	}
}

func TestSharedMemoryHasNoDatagrams(t *testing.T) {
	t.Parallel()
	only := []provider.Provider{shm.New(shm.Config{})}
	for network, providers := range map[string][]provider.Provider{"shm": nil, "shm4": nil, "rdma": only} {
		_, listenErr := (&conn.ListenConfig{Providers: providers}).ListenPacket(t.Context(), network, "127.0.0.1:0")
		_, dialErr := (&conn.Dialer{Providers: providers}).DialPacket(t.Context(), network, "127.0.0.1:9")
		for _, err := range []error{listenErr, dialErr} {
			require.ErrorIs(t, err, errors.ErrUnsupported)
			require.ErrorContains(t, err, "shared memory has no datagrams")
		}
	}
}

func TestSourceAndControlApplyToSharedMemory(t *testing.T) {
	t.Parallel()
	for _, network := range []string{"rdma", "shm"} {
		var calls callLog
		s := onThisHost(network)
		s.Listen.Control, s.Dialer.Control = calls.control(nil), calls.control(nil)
		s.Dialer.Source = conntest.Loopback()
		l := s.Listener(t)
		require.Equal(t, []string{"tcp4 " + s.Address + " socket=true"}, calls.take())
		client, server := s.Dial(t, l), conntest.Accept(t, l)
		require.Equal(t, "shm", client.Info().Network)
		require.Equal(t, []string{fmt.Sprintf("tcp4 %v socket=true", l.Addr())}, calls.take())
		require.Equal(t, s.Dialer.Source, netip.MustParseAddrPort(server.RemoteAddr().String()).Addr())

		s.Dialer.Control = calls.control(errForbidden)
		_, err := s.Dialer.Dial(network, l.Addr().String())
		require.ErrorIs(t, err, errForbidden)
	}
}

func TestSharedMemoryBesideOtherUsesOfThePort(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		network                 string
		plain, upgrade, adopted bool
		bindings                string
	}{
		{network: "shm", bindings: "shm"},
		{network: "shm", plain: true, bindings: "shm tcp"},
		{network: "shm", upgrade: true, bindings: "shm"},
		{network: "shm", adopted: true, bindings: "shm"},
		{network: "shm", plain: true, upgrade: true, adopted: true, bindings: "shm tcp"},
		{network: "rdma", plain: true, bindings: "iwarp tcp"},
		{network: "rdma", upgrade: true, bindings: "iwarp"},
		{network: "rdma", adopted: true, bindings: "iwarp"},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			s := onThisHost(c.network)
			s.Listen = conn.ListenConfig{PlainTCP: c.plain, PlainTCPWait: time.Minute, Upgrade: c.upgrade}
			s.Dialer = conn.Dialer{PlainTCP: c.plain, Upgrade: c.upgrade}
			var l *conn.Listener
			if c.adopted {
				l = adopt(t, s, listenTCP(t, s.Address))
			} else {
				l = s.Listener(t)
			}
			require.Equal(t, c.bindings, strings.Join(servedNetworks(l), " "))
			for _, s.Network = range []string{"rdma", "shm"} {
				require.False(t, requireOn(t, "shm", s, l).Upgraded)
			}
			if c.plain {
				plainClient(t, l.Addr(), "x")
				require.Equal(t, "tcp", conntest.Accept(t, l).Info().Network)
			}
			switch {
			case c.network == "shm" && c.plain:
				// A dialer that cannot share memory, as on another host, falls back.
				d := conn.Dialer{PlainTCP: true}
				client, err := d.DialStream(t.Context(), "iwarp", l.Addr().String())
				require.NoError(t, err)
				defer client.Close()
				require.Equal(t, "tcp", client.Info().Network)
			case c.network == "shm":
				_, err := s.Dialer.Dial("iwarp", l.Addr().String())
				require.ErrorIs(t, err, conn.ErrNoListener)
				require.ErrorContains(t, err, "serves only shared memory")
			}
		})
	}
}

func TestSharedMemoryAmongGivenProviders(t *testing.T) {
	t.Parallel()
	shared := shm.New(shm.Config{})
	for name, providers := range map[string][]provider.Provider{
		"alone":        {shared},
		"without TCP":  {roce.Adapters(), shared},
		"with another": {shm.New(shm.Config{Dir: os.TempDir()}), shared},
	} {
		t.Run(name, func(t *testing.T) {
			s := onThisHost("rdma")
			s.Listen.Providers, s.Dialer.Providers = providers, providers
			l := s.Listener(t)
			require.Equal(t, []string{"shm"}, servedNetworks(l))
			requireOn(t, "shm", s, l)
		})
	}
}

func TestAStreamThatIsNotOnSharedMemorySaysWhy(t *testing.T) {
	t.Parallel()
	s := onThisHost("rdma")
	l := s.Listener(t)

	t.Run("Paths", func(t *testing.T) {
		config := pathsel.Config{Probe: pathsel.ProbeNothing, Providers: softwareWithout("roce")}
		for network, want := range map[string]string{"rdma": "iwarp", "shm": "shm"} {
			paths, err := config.Enumerate(t.Context(), network, l.Addr().String())
			require.NoError(t, err)
			s := s
			s.Dialer.Paths = pathsel.Use(paths...)
			info := requireOn(t, want, s, l)
			if want == "shm" {
				require.Empty(t, info.Others)
			} else {
				require.ErrorContains(t, whyNotShared(t, info), "Paths is set")
			}
		}
	})
	t.Run("Plain", func(t *testing.T) {
		d := conn.Dialer{PlainTCP: true}
		c, err := d.DialStream(t.Context(), "rdma", greeter(t).Addr().String())
		require.NoError(t, err)
		defer c.Close()
		require.ErrorContains(t, whyNotShared(t, c.Info()), "the server speaks no RDMA")
	})
	t.Run("RoCE", func(t *testing.T) {
		info := requireOn(t, "roce", s, onThisHost("roce").Listener(t))
		require.ErrorContains(t, whyNotShared(t, info), "not reached over TCP")
	})
	t.Run("BadDirectory", func(t *testing.T) {
		s := s
		s.Dialer.Providers = []provider.Provider{iwarp.Software(iwarp.Config{}), shm.New(shm.Config{Dir: "relative"})}
		require.ErrorContains(t, whyNotShared(t, requireOn(t, "iwarp", s, l)), "absolute path")
	})
}

func TestAPlainServerIsNoticedToServeSharedMemory(t *testing.T) {
	t.Parallel()
	s := onThisHost("shm")
	old := startOldServer(t, s.Address, echoes)
	d := conn.Dialer{PlainTCP: true, Providers: softwareWithout("roce")}
	networkOfADial := func() string {
		c, err := d.DialStream(t.Context(), "rdma", old.Addr().String())
		require.NoError(t, err)
		defer c.Abort()
		return c.Info().Network
	}
	require.Equal(t, "tcp", networkOfADial())
	require.NoError(t, old.Close())

	s.Address, s.Listen = old.Addr().String(), conn.ListenConfig{PlainTCP: true, PlainTCPWait: time.Minute}
	acceptAll(t, s.Listener(t))
	for began := time.Now(); networkOfADial() != "shm"; time.Sleep(100 * time.Millisecond) {
		require.Less(t, time.Since(began), 2*time.Minute)
	}
}

func TestAStreamThroughAProxyStaysOnIWARP(t *testing.T) {
	t.Parallel()
	s := onThisHost("rdma")
	check := func(t *testing.T, front net.Addr, l *conn.Listener) {
		client, err := s.Dialer.DialStream(t.Context(), "rdma", front.String())
		require.NoError(t, err)
		defer client.Close()
		require.Equal(t, "iwarp", client.Info().Network)
		require.ErrorIs(t, whyNotShared(t, client.Info()), verbs.ErrNoOffer)
		requireTalk(t, client, conntest.Accept(t, l))
		_, err = s.Dialer.Dial("shm", front.String())
		require.ErrorIs(t, err, conn.ErrNoListener)
	}
	t.Run("NoHeader", func(t *testing.T) {
		l := s.Listener(t)
		check(t, startRelay(t, l.Addr(), func(_, _ net.Conn) {}), l)
	})
	for name, wrap := range headerWrappers {
		t.Run(name, func(t *testing.T) {
			l := adopt(t, s, wrappingListener{listenTCP(t, s.Address), wrap})
			check(t, startRelay(t, l.Addr(), sendHeader), l)
		})
	}
}

// Software RoCE stands in for an adapter that has the loopback address.
func TestSharedMemoryGoesBeforeAnAdapter(t *testing.T) {
	t.Parallel()
	adapter := &scripted{Provider: verbsProvider(roce.Software(roce.Config{})), backend: provider.Adapter}
	s := onThisHost("rdma")
	s.Listen.SoftwareRoCE = true
	s.Dialer.Providers = append([]provider.Provider{adapter}, softwareWithout("roce")...)
	s.Dialer.FallbackDelay = time.Minute
	require.False(t, requireOn(t, "shm", s, s.Listener(t)).FellBack)
	require.Zero(t, adapter.attempts.Load())

	info := requireOn(t, "roce", s, onThisHost("roce").Listener(t))
	require.ErrorIs(t, whyNotShared(t, info), conn.ErrNoListener)

	// Another program has the TCP port, and says nothing. Only one dial waits for it.
	other := onThisHost("roce")
	other.Address = listenTCP(t, other.Address).Addr().String()
	l := other.Listener(t)
	s.Dialer.FallbackDelay = 20 * time.Millisecond
	s.Dialer.Providers = []provider.Provider{adapter, shm.New(shm.Config{})}
	require.False(t, requireOn(t, "roce", s, l).Remembered)
	s.Dialer.FallbackDelay = time.Minute
	require.True(t, requireOn(t, "roce", s, l).Remembered)
}

func TestADrainingListenerRefusesSharedMemory(t *testing.T) {
	t.Parallel()
	for _, network := range []string{"rdma", "shm"} {
		for name, stop := range map[string]func(*conn.Listener) error{
			"Drain":    (*conn.Listener).Drain,
			"Graceful": func(l *conn.Listener) error { return l.Graceful().Close() },
		} {
			s := onThisHost(network)
			s.Dialer.Providers = softwareWithout("roce")
			l := s.Listener(t)
			client, server := s.Dial(t, l), conntest.Accept(t, l)
			queued := s.Dial(t, l)
			require.NoError(t, stop(l))

			_, err := s.Dialer.Dial(network, l.Addr().String())
			requireFatal(t, err, "dial", conn.ErrNoListener)
			require.ErrorContains(t, err, "shutting down")
			requireTalk(t, client, server)
			if name == "Drain" {
				requireTalk(t, queued, conntest.Accept(t, l))
			}
			_, err = l.Accept()
			require.ErrorIs(t, err, net.ErrClosed)
		}
	}
}

func TestAFullBacklogIsNoReasonToLeaveSharedMemory(t *testing.T) {
	t.Parallel()
	for _, network := range []string{"rdma", "shm"} {
		s := onThisHost(network)
		s.Listen.Backlog = 1
		s.Dialer.Providers = softwareWithout("roce")
		l := s.Listener(t)
		s.Dial(t, l)

		var makeRoom sync.Once
		s.Dialer.Trace = &conn.Trace{Retry: func(a conn.Attempt, _ time.Duration) {
			assert.ErrorIs(t, a.Err, conn.ErrBusy)
			makeRoom.Do(func() { conntest.Accept(t, l) })
		}}
		requireOn(t, "shm", s, l)
	}
}

// requireCrowdShares makes n dials at once, and checks that each gets shared memory.
func requireCrowdShares(t *testing.T, network string, n int) {
	s := onThisHost(network)
	s.Dialer.FailureTimeout, s.Listen.FailureTimeout = time.Minute, time.Minute
	l := s.Listener(t)
	var g errgroup.Group
	for range n {
		g.Go(func() error {
			c, err := s.Dialer.DialStream(t.Context(), network, l.Addr().String())
			if err != nil {
				return err
			}
			defer c.Close()
			if info := c.Info(); info.Network != "shm" {
				return fmt.Errorf("a dial got %s: %v", info.Network, info.Others)
			}
			_, err = io.WriteString(c, "hello")
			return err
		})
	}
	for range n {
		c := conntest.Accept(t, l)
		conntest.RequireStream(t, c, []byte("hello"))
		require.NoError(t, c.Close())
	}
	require.NoError(t, g.Wait())
}

func TestManyDialsAtOnceShareMemory(t *testing.T) {
	t.Parallel()
	requireCrowdShares(t, "rdma", 100)
}

// This test is not parallel, since it reads the process's counters.
func TestSharedMemoryIsReportedAsItself(t *testing.T) {
	counters := func(network string) (sum conn.ProviderStats) {
		for _, s := range conn.ReadProviderStats() {
			if s.Network == network && s.Backend == provider.Software {
				sum = s
			}
		}
		return sum
	}
	var failures, stages callLog
	s := onThisHost("rdma")
	s.Dialer.Trace = &conn.Trace{
		AttemptFailed: func(a conn.Attempt) {
			if !errors.Is(a.Err, conn.ErrNoDevice) {
				failures.add("%v", a)
			}
		},
		StageDone: func(step conn.Step, _ time.Duration, err error) {
			if step.Stage == conn.StageConnect || step.Stage == conn.StageAccept {
				stages.add("%s %s %v", step.Provider.Network(), step.Stage, err)
			}
		},
	}
	s.Listen.Trace = s.Dialer.Trace
	s.Dialer.FallbackDelay = time.Minute
	wantShared, wantIWARP := counters("shm"), counters("iwarp")
	l := s.Listener(t)
	requireOn(t, "shm", s, l)

	require.Empty(t, failures.take())
	require.ElementsMatch(t, []string{"iwarp connect <nil>", "shm connect <nil>", "shm accept <nil>"}, stages.take())
	wantShared.Dialed++
	wantShared.Accepted++
	for network, want := range map[string]conn.ProviderStats{"shm": wantShared, "iwarp": wantIWARP} {
		got := counters(network)
		require.Equal(t,
			[]int64{want.Dialed, want.Accepted, want.FailedAttempts, want.Fallbacks, want.Upgraded, want.NotUpgraded},
			[]int64{got.Dialed, got.Accepted, got.FailedAttempts, got.Fallbacks, got.Upgraded, got.NotUpgraded}, network)
	}
	var networks []string
	for socket := range conn.Sockets() {
		if socket.Kind == conn.KindStream && strings.Contains(fmt.Sprint(socket.Local, socket.Remote), l.Addr().String()) {
			networks = append(networks, socket.Info.Network)
		}
	}
	require.Equal(t, []string{"shm", "shm"}, networks)
}
