package conn_test

import (
	"context"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
)

// byProvider holds counters by the name of their provider, whose own fields are left empty.
type byProvider = map[string]conn.ProviderStats

// providerStatsSince returns a function that gives the counters that have changed.
func providerStatsSince() func() byProvider {
	read := func() byProvider {
		all := make(byProvider)
		for _, s := range conn.ReadProviderStats() {
			name := s.Network + "/" + string(s.Backend)
			s.Network, s.Backend = "", ""
			all[name] = s
		}
		return all
	}
	before := read()
	return func() byProvider {
		changes := make(byProvider)
		for name, s := range read() {
			for field, v := range reflect.ValueOf(&s).Elem().Fields() {
				if v.CanInt() {
					v.SetInt(v.Int() - reflect.ValueOf(before[name]).FieldByIndex(field.Index).Int())
				}
			}
			if s != (conn.ProviderStats{}) {
				changes[name] = s
			}
		}
		return changes
	}
}

func TestProviderStatsOfAFallbackToSoftware(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		change := providerStatsSince()
		ps := h.script(failsWith(conn.ErrNoDevice), failsWith(errNobodyThere), nil)
		ps[0].backend, ps[1].backend, ps[2].backend = provider.Adapter, provider.Adapter, provider.Software
		h.a.LoseResolutions(2)
		client, server := h.Pair(t)
		_, err := client.Write(make([]byte, 100))
		require.NoError(t, err)
		_, err = io.ReadFull(server, make([]byte, 100))
		require.NoError(t, err)

		// A connection counts for the provider of its path, which is the one inside the script's.
		want := byProvider{
			"roce/adapter":   {FailedAttempts: 1},
			"roce/software":  {Retries: 2},
			"roce/simulated": {Open: 2, Dialed: 1, Accepted: 1, Fallbacks: 1, BytesSent: 100, BytesReceived: 100},
		}
		require.Equal(t, want, change())

		client.Abort()
		_, err = server.Read(make([]byte, 1))
		require.ErrorIs(t, err, conn.ErrPeerLost)
		server.Close()
		closed := want["roce/simulated"]
		closed.Open, closed.Lost = 0, 1
		want["roce/simulated"] = closed
		require.Equal(t, want, change())
	})
}

func TestADeadlineFailsAnAttemptAndCancellingDoesNot(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		change := providerStatsSince()
		h.script(hangs)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		_, err := h.Dialer.DialContext(ctx, "rdma", "10.1.0.2:7471")
		require.ErrorIs(t, err, context.Canceled)
		require.Empty(t, change())

		h.Dialer.Timeout = time.Second
		_, err = h.Dialer.Dial("rdma", "10.1.0.2:7471")
		require.Error(t, err)
		require.Equal(t, byProvider{"roce/simulated": {FailedAttempts: 1}}, change())
	})
}

func TestARefusedHandshakeIsCountedAtBothEnds(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		change := providerStatsSince()
		l := h.Listener(t)
		_, err := h.Dialer.DialEndpoint(t.Context(), h.Network, l.Addr().String(), conn.EndpointConfig{})
		require.ErrorIs(t, err, conn.ErrRejected)
		require.Equal(t, byProvider{"roce/simulated": {FailedAttempts: 1, FailedAccepts: 1}}, change())
	})
}

func TestAFallbackToPlainTCPIsCountedListedAndLogged(t *testing.T) {
	change, processChange := providerStatsSince(), statsSince()
	var log strings.Builder
	server, d := startOldServer(t, "127.0.0.1:0", echoes), plainDialer()
	d.Trace = &conn.Trace{Connected: conn.SlogTrace(slog.New(slog.NewTextHandler(&log, nil))).Connected}
	for range 2 {
		c := dialPlain(t, d, server.Addr())
		requireAnswer(t, c, "hello", "hello")
		why := socketOf(t, c).Fallback
		require.Len(t, why, 1)
		require.ErrorContains(t, why[0].Err, `answered "MPA ID Req Frame`)
	}
	require.Equal(t, byProvider{
		"iwarp/software": {FailedAttempts: 1}, // the second dial remembers the server
		"tcp/kernel":     {Open: 2, Dialed: 2, Fallbacks: 2, BytesSent: 10, BytesReceived: 10},
	}, change())
	require.Equal(t, conn.ProcessStats{Open: 2, Dialed: 2, BytesSent: 10, BytesReceived: 10}, processChange())
	require.Regexp(t, `level=INFO msg="rdma connected" path="tcp/kernel .* plain=true fallback="\[iwarp/software .*MPA ID Req Frame`, log.String())
}

func TestSocketsFollowAPlainConnection(t *testing.T) {
	change := providerStatsSince()
	s := softwareIWARP()
	s.Listen.PlainTCP = true
	l := s.Listener(t)
	open := func() (*net.TCPConn, *conn.Conn) {
		client, err := net.Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		t.Cleanup(func() { client.Close() })
		_, err = io.WriteString(client, strings.Repeat("x", 100))
		require.NoError(t, err)
		return client.(*net.TCPConn), conntest.Accept(t, l)
	}
	await := func(c *conn.Conn, what string, holds func(conn.Socket) bool) {
		t.Helper()
		require.Eventually(t, func() bool { return holds(socketOf(t, c)) }, time.Minute, time.Millisecond, what)
	}
	client, server := open()
	require.Equal(t, byProvider{"tcp/kernel": {Open: 1, Accepted: 1, BytesReceived: server.Stats().BytesReceived}}, change())
	require.Equal(t, conn.SocketOpen, socketOf(t, server).State)
	require.NoError(t, server.CloseWrite())
	require.Equal(t, conn.SocketWriteClosed, socketOf(t, server).State)
	if runtime.GOOS != "linux" {
		return // only Linux tells the rest
	}
	// Some of the bytes are in the socket, and some were read to tell the protocol.
	await(server, "unread", func(s conn.Socket) bool { return s.Unread == 100 && s.Unacked == 0 })
	require.NoError(t, client.Close())
	await(server, "closed at both ends", func(s conn.Socket) bool { return s.State == conn.SocketPeerClosed })

	client, server = open()
	require.NoError(t, client.CloseWrite())
	await(server, "half closed", func(s conn.Socket) bool { return s.State == conn.SocketPeerClosed && s.Unread == 100 })
	require.Positive(t, socketOf(t, server).Latency)

	client, server = open()
	ended := make(chan error)
	go func() {
		_, err := io.Copy(server, rand.NewChaCha8([32]byte{}))
		ended <- err
	}()
	await(server, "a write that the peer does not read", func(s conn.Socket) bool { return s.Unacked > 0 })
	require.NoError(t, client.Close()) // unread data makes this a reset
	require.Error(t, <-ended)
	require.Equal(t, conn.SocketFailed, socketOf(t, server).State)
	require.ErrorIs(t, socketOf(t, server).Err, conn.ErrPeerLost)
}
