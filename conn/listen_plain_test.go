package conn_test

import (
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
)

const mpaKey = "MPA ID Req Frame"

// besideTCP returns a Setup for software iWARP whose listener serves plain clients too.
func besideTCP(wait time.Duration) conntest.Setup {
	s := softwareIWARP()
	s.Listen.PlainTCP, s.Listen.PlainTCPWait = true, wait
	return s
}

// plainClient connects to addr with package net, and sends first.
func plainClient(t *testing.T, addr net.Addr, first string) *net.TCPConn {
	t.Helper()
	c, err := net.DialTCP("tcp", nil, addr.(*net.TCPAddr))
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	sendText(t, c, first)
	return c
}

func sendText(t *testing.T, c net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(c, text)
	require.NoError(t, err)
}

func requireText(t *testing.T, c net.Conn, want string) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(c, got)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

// requireTalk checks that a and b are the ends of one connection, on which nothing is unread.
func requireTalk(t *testing.T, a, b net.Conn) {
	t.Helper()
	sendText(t, a, "hello")
	requireText(t, b, "hello")
	sendText(t, b, "goodbye")
	requireText(t, a, "goodbye")
}

func TestPlainClientsLoseNoByte(t *testing.T) {
	for name, c := range map[string]struct {
		first     string
		halfClose bool
		wait      time.Duration
		reason    string
	}{
		"Request":        {first: "GET / HTTP/1.1\r\nHost: storage\r\n\r\n", wait: time.Minute, reason: "something other"},
		"OneByte":        {first: "?", wait: time.Minute, reason: "something other"},
		"AlmostTheKey":   {first: mpaKey[:15] + "E and more", wait: time.Minute, reason: "something other"},
		"Silent":         {wait: time.Millisecond, reason: "PlainTCPWait"},
		"Prefix":         {first: mpaKey[:15], wait: 20 * time.Millisecond, reason: "PlainTCPWait"},
		"SilentThenEnds": {halfClose: true, wait: time.Minute, reason: "ended its stream"},
		"PrefixThenEnds": {first: "MPA", halfClose: true, wait: time.Minute, reason: "ended its stream"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := besideTCP(c.wait)
			l := s.Listener(t)
			require.NoError(t, l.SetDeadline(time.Now().Add(30*time.Second)))
			client := plainClient(t, l.Addr(), c.first)
			if c.halfClose {
				require.NoError(t, client.CloseWrite())
			}
			server := conntest.Accept(t, l)
			require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
			require.Equal(t, client.RemoteAddr().String(), server.LocalAddr().String())
			require.Equal(t, "tcp", server.Info().Network)
			require.ErrorContains(t, server.Info().Others[0].Err, c.reason)

			sendText(t, server, "220 ready\r\n")
			requireText(t, client, "220 ready\r\n")
			want := c.first
			if !c.halfClose {
				want += "!"
				sendText(t, client, "!")
				require.NoError(t, client.CloseWrite())
			}
			got, err := io.ReadAll(server)
			require.NoError(t, err)
			require.Equal(t, want, string(got))
		})
	}
}

func TestRDMAAndPlainClientsShareAWildcardPort(t *testing.T) {
	l, err := (&conn.ListenConfig{PlainTCP: true, PlainTCPWait: time.Minute}).ListenStream(t.Context(), "tcp", ":0")
	require.NoError(t, err)
	defer l.Close()
	addr := &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: l.Addr().(*net.TCPAddr).Port}
	require.Equal(t, []string{"iwarp", "tcp"}, servedNetworks(l)[len(servedNetworks(l))-2:])

	old := plainClient(t, addr, "x")
	server := conntest.Accept(t, l)
	requireText(t, server, "x")
	requireTalk(t, old, server)

	client, err := conn.Dial("iwarp", addr.String())
	require.NoError(t, err)
	defer client.Close()
	server = conntest.Accept(t, l)
	require.Equal(t, "iwarp", server.Info().Network)
	requireTalk(t, client, server)
}

func servedNetworks(l *conn.Listener) (networks []string) {
	for _, b := range l.Bindings() {
		if b.Err == nil {
			networks = append(networks, b.Provider.Network())
		}
	}
	return networks
}

func TestPlainClientsAreServedWhereSoftwareIWARPIsNot(t *testing.T) {
	for network, backend := range map[string]provider.Backend{"ib": "", "rdma": provider.Adapter} {
		failed := make(chan conn.Attempt, 1)
		lc := conn.ListenConfig{
			PlainTCP: true, PlainTCPWait: time.Minute, Backend: backend,
			Trace: &conn.Trace{AttemptFailed: func(a conn.Attempt) { failed <- a }},
		}
		l, err := lc.ListenStream(t.Context(), network, "127.0.0.1:0")
		require.NoError(t, err)
		defer l.Close()
		require.Equal(t, []string{"tcp"}, servedNetworks(l))
		plainClient(t, l.Addr(), "x")
		requireText(t, conntest.Accept(t, l), "x")

		_, err = conn.Dial("iwarp", l.Addr().String())
		require.ErrorIs(t, err, conn.ErrNoListener)
		require.ErrorContains(t, (<-failed).Err, "leave out software iWARP")
	}
}

func TestPlainTCPSettingsAreChecked(t *testing.T) {
	for want, lc := range map[string]conn.ListenConfig{
		"PlainTCPWait":         {PlainTCP: true, PlainTCPWait: -time.Second},
		"allow software iWARP": {PlainTCP: true, Backend: provider.Adapter},
	} {
		_, err := lc.Listen(t.Context(), "iwarp", "127.0.0.1:0")
		requireFatal(t, err, "listen", os.ErrInvalid)
		require.ErrorContains(t, err, want)
	}
}

// Otherwise the other providers would listen, and the plain clients reach another server.
func TestPlainTCPFailsWithoutItsPort(t *testing.T) {
	old, err := net.Listen("tcp", conntest.Loopback().String()+":0")
	require.NoError(t, err)
	defer old.Close()
	lc := conn.ListenConfig{SoftwareRoCE: true}
	l, err := lc.Listen(t.Context(), "rdma", old.Addr().String())
	require.NoError(t, err)
	require.NoError(t, l.Close())
	lc.PlainTCP = true
	_, err = lc.Listen(t.Context(), "rdma", old.Addr().String())
	requireFatal(t, err, "listen", syscall.EADDRINUSE)
}

func TestPlainClientsWaitForAFullBacklog(t *testing.T) {
	s := besideTCP(time.Minute)
	s.Listen.Backlog = 1
	l := s.Listener(t)
	clients := make(map[string]net.Conn)
	for range 5 {
		c := plainClient(t, l.Addr(), "x")
		clients[c.LocalAddr().String()] = c
	}
	// They do not keep out a dialer, which would have to try again.
	rdma := s.Dial(t, l)
	sendText(t, rdma, "x")
	clients[rdma.LocalAddr().String()] = rdma
	for range clients {
		server := conntest.Accept(t, l)
		requireText(t, server, "x")
		requireTalk(t, clients[server.RemoteAddr().String()], server)
	}
}

// acceptAll returns a channel that gets all that l has accepted, once Accept fails.
func acceptAll(t *testing.T, l net.Listener) <-chan []net.Conn {
	result := make(chan []net.Conn, 1)
	go func() {
		var all []net.Conn
		for {
			c, err := l.Accept()
			if err != nil {
				result <- all
				return
			}
			t.Cleanup(func() { c.Close() })
			all = append(all, c)
		}
	}()
	return result
}

func TestDrainHandsOutWhatHasConnected(t *testing.T) {
	s := besideTCP(time.Minute)
	l := s.Listener(t)
	silent := plainClient(t, l.Addr(), "")
	rdma := s.Dial(t, l) // TCP accepts in order, so the listener has the silent client by now
	require.NoError(t, l.Drain())
	requireFatal(t, l.Drain(), "close", net.ErrClosed)
	_, err := s.Dialer.Dial(s.Network, l.Addr().String())
	require.ErrorIs(t, err, conn.ErrNoListener)

	accepted := <-acceptAll(t, l)
	require.Len(t, accepted, 2)
	for _, client := range []net.Conn{silent, rdma} {
		address := client.LocalAddr().String()
		i := slices.IndexFunc(accepted, func(c net.Conn) bool { return c.RemoteAddr().String() == address })
		requireTalk(t, client, accepted[i])
	}
	_, err = plainClient(t, l.Addr(), "x").Read(make([]byte, 1))
	require.Error(t, err)
	require.NoError(t, l.Close())
}

func TestClosingHandsOutTheSilentClients(t *testing.T) {
	for name, closer := range map[string]func(*conn.Listener) net.Listener{
		"Close":    func(l *conn.Listener) net.Listener { return l },
		"Graceful": (*conn.Listener).Graceful,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := besideTCP(time.Minute).Listener(t)
			silent := plainClient(t, l.Addr(), "")
			plainClient(t, l.Addr(), "x")
			require.NoError(t, conntest.Accept(t, l).Close()) // so TCP has accepted the silent one
			result := acceptAll(t, l)
			require.NoError(t, closer(l).Close())
			accepted := <-result
			require.Len(t, accepted, 1)
			requireTalk(t, accepted[0], silent)
		})
	}
}

// startLateRelay relays connections to target. It passes on nothing from the first client
// until release is closed.
func startLateRelay(t *testing.T, target net.Addr, release <-chan struct{}) net.Addr {
	var first sync.Once
	return startRelay(t, target, func(_, _ net.Conn) { first.Do(func() { <-release }) })
}

func TestALateRequestNeverReachesTheApplication(t *testing.T) {
	failed := make(chan conn.Attempt, 64)
	s := besideTCP(20 * time.Millisecond)
	s.Listen.Trace = &conn.Trace{AttemptFailed: func(a conn.Attempt) { failed <- a }}
	l, release := s.Listener(t), make(chan struct{})
	front := startLateRelay(t, l.Addr(), release)
	var dialer errgroup.Group
	var client net.Conn
	dialer.Go(func() (err error) {
		client, err = s.Dialer.Dial(s.Network, front.String())
		return err
	})

	server := conntest.Accept(t, l)
	require.Equal(t, "tcp", server.Info().Network)
	close(release)
	// On a slow machine, the dialer's next try can be late too.
	for ; server.Info().Network == "tcp"; server = conntest.Accept(t, l) {
		for range 2 {
			_, err := server.Read(make([]byte, 1))
			requireFatal(t, err, "read", conn.ErrPeerLost)
			require.ErrorContains(t, err, "came after PlainTCPWait")
		}
		require.NoError(t, server.Close())
		require.ErrorContains(t, (<-failed).Err, "came after PlainTCPWait")
	}
	require.NoError(t, dialer.Wait())
	defer client.Close()
	requireTalk(t, client, server)
}
