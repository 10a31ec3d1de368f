package main

import (
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// A tunnel is a TCP server behind two proxies.
type tunnel struct {
	t         *testing.T
	server    net.Listener
	near, far *invocation
}

func newTunnel(t *testing.T, nearFlags ...string) *tunnel {
	server, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { server.Close() })
	far := start(t, nil, "proxy", "--listen", "127.0.0.1:0", "--to-tcp", server.Addr().String())
	near := start(t, nil, append([]string{"proxy", "-n", "iwarp", "--from-tcp", "127.0.0.1:0", far.address()}, nearFlags...)...)
	return &tunnel{t, server, near, far}
}

func (tn *tunnel) withDeadline(c net.Conn, err error) *net.TCPConn {
	require.NoError(tn.t, err)
	tn.t.Cleanup(func() { c.Close() })
	require.NoError(tn.t, c.SetDeadline(time.Now().Add(time.Minute)))
	return c.(*net.TCPConn)
}

func (tn *tunnel) connect() (client, server *net.TCPConn) {
	return tn.withDeadline(net.Dial("tcp", tn.near.address())), tn.withDeadline(tn.server.Accept())
}

// requireRefused checks that a new client gets a reset, which may overtake
// its handshake.
func (tn *tunnel) requireRefused() {
	if c, err := net.Dial("tcp", tn.near.address()); err != nil {
		require.ErrorContains(tn.t, err, "reset")
	} else {
		requireReset(tn.t, tn.withDeadline(c, nil))
	}
}

func requireReset(t *testing.T, c net.Conn) {
	t.Helper()
	_, err := io.ReadAll(c)
	require.Error(t, err, "a failure looked like the end of the stream")
	require.False(t, err.(net.Error).Timeout()) //nolint:errorlint // as callers assert it
}

func TestProxyPassesHalfClose(t *testing.T) {
	tn := newTunnel(t)
	for _, clientFirst := range []bool{true, false} {
		first, second := tn.connect()
		if !clientFirst {
			first, second = second, first
		}
		for i, ends := range [][2]*net.TCPConn{{first, second}, {second, first}} {
			data := conntest.Bytes(byte(i), 5<<20)
			go func() {
				_, err := ends[0].Write(data)
				assert.NoError(t, err)
				assert.NoError(t, ends[0].CloseWrite())
			}()
			conntest.RequireStream(t, ends[1], data)
		}
	}
	require.NotContains(t, tn.near.stderr.String()+tn.far.stderr.String(), "client")
}

func TestProxyPassesFailures(t *testing.T) {
	tn := newTunnel(t)
	client, server := tn.connect()
	reset(server)
	requireReset(t, client)

	client, server = tn.connect()
	reset(client)
	requireReset(t, server)

	client, server = tn.connect()
	require.NoError(t, tn.server.Close())
	tn.requireRefused()
	tn.far.waitForStderr("client .*: dial tcp .*refused")

	tn.far.interrupt()
	tn.far.exits(exitOK)
	requireReset(t, client)
	requireReset(t, server)
	tn.requireRefused()
	tn.near.waitForStderr("client .*: dial iwarp .*nothing is listening")
}

func TestProxyLimit(t *testing.T) {
	tn := newTunnel(t, "--max-connections", "1")
	client, server := tn.connect()
	tn.requireRefused()
	tn.near.waitForStderr("refused, since --max-connections 1 are open")
	_, err := client.Write([]byte("still here"))
	require.NoError(t, err)
	require.NoError(t, client.Close())
	conntest.RequireStream(t, server, []byte("still here"))
}

func TestProxyServesTheDebugPage(t *testing.T) {
	tn := newTunnel(t, "--debug-listen", "127.0.0.1:0")
	tn.connect()
	page := tn.near.waitForStderr(`debug page at (\S+)\n`)
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		response, err := http.Get(page + "?state=open")
		require.NoError(t, err)
		defer response.Body.Close()
		text, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		require.Contains(t, string(text), tn.far.address())
	}, time.Minute, time.Millisecond)
}
