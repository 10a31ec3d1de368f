package conn_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestRequestOutlivesCutsAfterShutdown(t *testing.T) {
	withTwoHosts(t, 2, func(t *testing.T, h *twoHosts) {
		h.Address = ":7471"
		address := h.b.Port(0).Addr().String() + h.Address
		l := h.Listener(t)
		began, finish := make(chan struct{}), make(chan struct{})
		server := http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			close(began)
			<-finish
			_, _ = io.WriteString(w, "finished")
		})}
		served, shutDown := make(chan error, 1), make(chan error, 1)
		go func() { served <- server.Serve(l.Graceful()) }()

		d := h.Dialer
		d.Paths = pathsel.Require(qos.Requirements{Survive: qos.Port})
		c, err := d.Dial("rdma", address)
		require.NoError(t, err)
		defer c.Close()
		_, err = io.WriteString(c, "GET / HTTP/1.0\r\n\r\n")
		require.NoError(t, err)
		<-began
		go func() { shutDown <- server.Shutdown(context.Background()) }()
		require.ErrorIs(t, <-served, http.ErrServerClosed)

		for _, dialer := range []conn.Dialer{h.Dialer, d} {
			start := time.Now()
			_, err := dialer.Dial("rdma", address)
			require.ErrorIs(t, err, conn.ErrNoListener)
			require.ErrorContains(t, err, "the listener is shutting down")
			require.Less(t, time.Since(start), 100*time.Millisecond)
		}

		// Each cut outlasts its path, so the answer takes a path that joined after Shutdown.
		for _, port := range h.a.Ports() {
			port.Link().Cut()
			time.Sleep(2 * qos.DefaultFailureTimeout)
			port.Link().Mend()
			time.Sleep(2 * qos.DefaultFailureTimeout)
		}
		for _, p := range c.(*conn.Conn).Info().Paths {
			require.Positive(t, p.Rejoins)
		}
		close(finish)
		answer, err := io.ReadAll(c)
		require.NoError(t, err)
		require.Contains(t, string(answer), "\r\n\r\nfinished")
		require.NoError(t, <-shutDown)
	})
}

func TestGracefulKeepsThePortUntilClose(t *testing.T) {
	s := softwareIWARP()
	l := s.Listener(t)
	s.Address = l.Addr().String()
	client, server := s.Dial(t, l), conntest.Accept(t, l)
	unaccepted := s.Dial(t, l)

	graceful := l.Graceful()
	require.NoError(t, graceful.Close())
	require.ErrorIs(t, graceful.Close(), net.ErrClosed)
	_, err := graceful.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
	_, err = unaccepted.Read(make([]byte, 1))
	require.ErrorIs(t, err, conn.ErrPeerLost)
	_, err = s.Dialer.Dial(s.Network, s.Address)
	require.ErrorIs(t, err, conn.ErrNoListener)
	_, err = s.Listen.Listen(t.Context(), s.Network, s.Address)
	require.ErrorIs(t, err, syscall.EADDRINUSE)

	require.NoError(t, l.Close())
	require.ErrorIs(t, l.Close(), net.ErrClosed)
	s.Dial(t, s.Listener(t))
	require.NoError(t, server.Close())
	_, err = client.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
}
