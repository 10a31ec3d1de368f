//go:build lab

package main

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

func TestLabCommandsSurviveCuts(t *testing.T) {
	command, far := lab.Quote(lab.Build(t, ".")), lab.Namespace(t)
	rails := map[string]lab.Rail{lab.RXE1.Interface(): lab.RXE1, lab.RXE2.Interface(): lab.RXE2}
	listening := func(t *testing.T, name string) (*lab.Process, netip.AddrPort) {
		port := lab.Port(t)
		p := far.Start(t, "exec %s %s --listen 0.0.0.0:%d --advertise %v,%v", command, name, port, far.Addr(lab.RXE1), far.Addr(lab.RXE2))
		p.WaitFor("listening on")
		return p, netip.AddrPortFrom(far.Addr(lab.RXE1), port)
	}
	const pathOn = `path %d is \w+: iwarp/software (rail\d)`

	t.Run("cat", func(t *testing.T) {
		server, address := listening(t, "cat")
		client := lab.Host.Start(t, "%s cat --verbose --survive port %v", command, address)
		first, second := rails[client.WaitFor(fmt.Sprintf(pathOn, 0))[1]], rails[client.WaitFor(fmt.Sprintf(pathOn, 1))[1]]
		require.NotEqual(t, first, second)

		// The first path has to join again, through a listener that has accepted.
		restore := far.LinkDown(t, first)
		far.Run(t, "ss --kill src %v", far.Addr(first))
		client.Send("over the second")
		server.WaitFor("over the second")
		client.WaitFor(`path 0 is (suspect|down).*; no redundancy`)
		restore()
		client.WaitFor(`path 0 is recovering`)
		far.Cut(t, second)
		server.Send("over the first")
		client.WaitFor("over the first")

		client.CloseInput()
		server.CloseInput()
		client.Wait()
		server.Wait()
	})

	t.Run("proxy", func(t *testing.T) {
		target, err := net.Listen("tcp", fmt.Sprint(lab.Host.Addr(lab.SIW), ":0"))
		require.NoError(t, err)
		defer target.Close()
		proxy, address := listening(t, fmt.Sprint("proxy --drain-timeout 10m --to-tcp ", target.Addr()))
		client := lab.Host.Start(t, "%s cat --verbose --survive port %v", command, address)
		first := rails[client.WaitFor(fmt.Sprintf(pathOn, 0))[1]]
		server, err := target.Accept()
		require.NoError(t, err)
		defer server.Close()

		// The first path has to join again, through a listener that is draining.
		proxy.Signal("TERM")
		proxy.WaitFor("draining")
		restore := far.LinkDown(t, first)
		far.Run(t, "ss --kill src %v", far.Addr(first))
		client.Send("while draining")
		client.WaitFor(`path 0 is (suspect|down)`)
		restore()
		client.WaitFor(`path 0 is recovering`)

		client.CloseInput()
		conntest.RequireStream(t, server, []byte("while draining\n"))
		require.NoError(t, server.Close())
		client.Wait()
		proxy.Wait()
	})

	t.Run("bench", func(t *testing.T) {
		_, address := listening(t, "bench")
		client := lab.Host.Start(t, "%s bench --survive port --service-rate 200Mbps --timeline 1m --time 50ms %v", command, address)
		first := rails[client.WaitFor(fmt.Sprintf(pathOn, 0))[1]]
		client.WaitFor(`active [\d.]+ +standby\n`)
		mend := far.Cut(t, first)
		client.WaitFor(`suspect +active [\d.]+\n`)
		mend()
		client.WaitFor(`recovering +active [\d.]+\n`)
		t.Log(client.Output())
	})
}
