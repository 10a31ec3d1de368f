package main

import (
	"context"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// serve starts a server, and returns its address and the wait for its outcome.
func serve(t *testing.T, o options) (netip.AddrPort, func() error) {
	addr, done := make(chan net.Addr, 1), make(chan error, 1)
	go func() { done <- o.server(t.Context(), func(a net.Addr) { addr <- a }) }()
	select {
	case a := <-addr:
		return a.(*net.TCPAddr).AddrPort(), func() error { return <-done }
	case err := <-done:
		t.Fatal(err)
		panic("unreachable")
	}
}

func onLoopback(out io.Writer) options {
	return options{network: "iwarp", address: netip.AddrPortFrom(conntest.Loopback(), 0).String(), verbose: true, out: out}
}

func TestPing(t *testing.T) {
	for _, size := range []int{minSize, maxSize} {
		var heard, said strings.Builder
		addr, outcome := serve(t, onLoopback(&heard))
		client := options{network: "iwarp", address: addr.String(), count: 3, size: size, verbose: true, out: &said}
		require.NoError(t, client.client(t.Context()))
		require.NoError(t, outcome())
		require.Contains(t, said.String(), `ping data: "rdma-ping-2: pqrstuvwxyzabcdefg`)
		require.Equal(t, said.String(), strings.ReplaceAll(heard.String(), "server ", ""))
	}
}

func TestServerRefusesNonsense(t *testing.T) {
	for says, send := range map[string]func(context.Context, *conn.Endpoint) error{
		"the client offers 65536 bytes": offer{Size: maxSize + 1}.send,
		"the peer sent 3 bytes":         func(ctx context.Context, ep *conn.Endpoint) error { return ep.Send(ctx, []byte("hi!")) },
	} {
		addr, outcome := serve(t, onLoopback(io.Discard))
		ep, err := new(conn.Dialer).DialEndpoint(t.Context(), "iwarp", addr.String(), config)
		require.NoError(t, err)
		require.NoError(t, send(t.Context(), ep))
		require.ErrorContains(t, outcome(), says)
		ep.Abort()
	}
}
