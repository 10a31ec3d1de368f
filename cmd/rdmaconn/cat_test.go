package main

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestCatCarriesBothWays(t *testing.T) {
	for _, network := range softwareNetworks() {
		up, down := conntest.Bytes(1, 3<<20), conntest.Bytes(2, 1<<20+1)
		server := start(t, bytes.NewReader(down), "cat", "--network", network, "--listen", conntest.Loopback().String()+":0")
		client := start(t, bytes.NewReader(up), "cat", "-v", server.address()).exits(exitOK)
		server.exits(exitOK)
		conntest.RequireStream(t, strings.NewReader(server.stdout.String()), up)
		conntest.RequireStream(t, strings.NewReader(client.stdout.String()), down)
		require.Contains(t, client.stderr.String(), " over "+network+"/software ")
		require.Contains(t, client.stderr.String(), "  not ib/adapter ")
	}
}

func TestCatDoesNotPassAPartForTheWhole(t *testing.T) {
	server := start(t, nil, "cat", "--listen", "127.0.0.1:0")
	fail := make(chan struct{})
	broken := io.MultiReader(strings.NewReader("half"), waitingReader{fail}, iotest.ErrReader(errors.New("disk on fire")))
	client := start(t, broken, "cat", "--network", "iwarp", server.address())
	server.waitForStdout("half")
	close(fail)
	client.exits(exitFailure).waitForStderr("disk on fire")
	server.exits(exitFailure).waitForStderr("peer lost")
}

// A waitingReader blocks until its channel closes, and then returns io.EOF.
type waitingReader struct{ until <-chan struct{} }

func (r waitingReader) Read([]byte) (int, error) {
	<-r.until
	return 0, io.EOF
}

func TestCatInterrupted(t *testing.T) {
	idle := start(t, nil, "cat", "--listen", "127.0.0.1:0")
	address := idle.address()
	idle.interrupt()
	idle.exits(exitInterrupted)
	start(t, nil, "cat", "--network", "iwarp", address).exits(exitFailure).waitForStderr("connection refused")

	server := start(t, nil, "cat", "--listen", "127.0.0.1:0")
	client := start(t, io.MultiReader(strings.NewReader("hello"), waitingReader{t.Context().Done()}), "cat", server.address())
	server.waitForStdout("hello")
	client.interrupt()
	client.exits(exitInterrupted)
	server.exits(exitFailure)
}
