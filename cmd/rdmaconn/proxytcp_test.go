//go:build unix

package main

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/base/backlog"
)

func TestADrainedTCPListenerEmptiesItsQueue(t *testing.T) {
	socket, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer socket.Close()
	client, err := net.Dial("tcp", socket.Addr().String())
	require.NoError(t, err)
	defer client.Close()
	require.Eventually(t, func() bool { return backlog.HasQueued(socket) }, time.Minute, time.Millisecond)

	l := &tcpListener{TCPListener: socket}
	require.NoError(t, l.Drain())
	server, err := l.Accept()
	require.NoError(t, err)
	defer server.Close()
	require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
	_, err = l.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
}
