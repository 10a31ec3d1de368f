package conn_test

import (
	"net"
	"net/http"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/provider"
)

func TestBacklog(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.Listen.Backlog = 2
		l := h.Listener(t)
		h.Dial(t, l)
		h.Dial(t, l)
		_, err := h.Dialer.Dial("rdma", l.Addr().String())
		requireFatal(t, err, "dial", syscall.ECONNREFUSED)
		require.ErrorIs(t, err, conn.ErrBusy)
		require.ErrorContains(t, err, "busy: its backlog is full")
		require.Equal(t, 2, h.b.Port(0).Device().QueuePairs())

		// A dialer keeps trying, and gets the first place that comes free.
		time.AfterFunc(3*time.Second, func() { conntest.Accept(t, l) })
		start := time.Now()
		h.Dial(t, l)
		require.Greater(t, time.Since(start), 3*time.Second)
	})
}

func TestOtherProtocolsDoNotFailAccept(t *testing.T) {
	s := softwareIWARP()
	l := s.Listener(t)
	for _, junk := range []string{"", "GET / HTTP/1.1\r\nHost: storage\r\n\r\n", "MPA ID Req Frame\x40\x01\x00\x03abc"} {
		c, err := net.Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		defer c.Close()
		_, err = c.Write([]byte(junk))
		require.NoError(t, err)
	}
	client := s.Dial(t, l)
	require.Equal(t, client.LocalAddr().String(), conntest.Accept(t, l).RemoteAddr().String())
}

func TestAnHTTPClientIsReportedAndCounted(t *testing.T) {
	failed := make(chan conn.Attempt, 1)
	s := softwareIWARP()
	s.Listen.Trace = &conn.Trace{AttemptFailed: func(a conn.Attempt) { failed <- a }}
	l, change := s.Listener(t), statsSince()
	client := http.Client{Transport: &http.Transport{}}
	_, err := client.Get("http://" + l.Addr().String() + "/metrics?format=text") //nolint:bodyclose // there is none
	require.Error(t, err)
	a := <-failed
	require.ErrorIs(t, a.Err, conn.ErrProtocol)
	require.ErrorContains(t, a.Err, `"GET /metrics?format=text HTTP/1.1"`)
	require.True(t, a.Addr.Addr().IsLoopback())
	require.EqualValues(t, 1, change().FailedAccepts)
}

func TestListenerClose(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		l := h.Listener(t)
		kept := h.Dial(t, l)
		accepted := conntest.Accept(t, l)
		dropped := h.Dial(t, l)
		time.Sleep(handshake)
		require.NoError(t, l.Close())

		_, err := dropped.Read(make([]byte, 1))
		requireFatal(t, err, "read", conn.ErrPeerLost)
		require.NoError(t, kept.Close())
		conntest.RequireStream(t, accepted, nil)
		_, err = h.Dialer.Dial("rdma", l.Addr().String())
		require.ErrorIs(t, err, conn.ErrNoListener)
		requireFatal(t, l.Close(), "close", net.ErrClosed)
		require.ErrorIs(t, l.SetDeadline(time.Now()), net.ErrClosed)

		h.Address = l.Addr().String()
		again := h.Listener(t)
		require.NoError(t, again.SetDeadline(time.Now().Add(time.Second)))
		_, err = again.Accept()
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, again.SetDeadline(time.Time{}))
		time.AfterFunc(time.Second, func() { again.Close() })
		_, err = again.Accept()
		requireFatal(t, err, "accept", net.ErrClosed)
	})
}

// A second Close also returns only once the port is free. A server that another
// goroutine has stopped can therefore call Close, and listen again at once.
func TestEveryCloseFreesThePort(t *testing.T) {
	lc, address := conn.ListenConfig{Backend: provider.Software}, conntest.Loopback().String()+":0"
	for range testsize.Count(300) {
		l, err := lc.Listen(t.Context(), "iwarp", address)
		require.NoError(t, err)
		address = l.Addr().String()
		go l.Close()
		_, err = l.Accept()
		require.ErrorIs(t, err, net.ErrClosed)
		require.ErrorIs(t, l.Close(), net.ErrClosed)

		e, err := lc.ListenEndpoint(t.Context(), "iwarp", address)
		require.NoError(t, err)
		go e.Close()
		_, err = e.Next(t.Context())
		require.ErrorIs(t, err, net.ErrClosed)
		require.ErrorIs(t, e.Close(), net.ErrClosed)
	}
}
