package iwarp_test

import (
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// If the variable peerEnv is set, the test binary runs an echo server on that address.
const peerEnv = "IWARP_TEST_PEER"

func TestMain(m *testing.M) {
	address := os.Getenv(peerEnv)
	if address == "" {
		m.Run()
		return
	}
	l, err := conn.Listen("iwarp", address)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(l.Addr())
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go func() { _, _ = io.Copy(c, c) }() // the client reports what goes wrong
		}
	}()
	_, _ = io.Copy(io.Discard, os.Stdin) // stdin ends when the test process exits
}

// A peer is an echo server in a second process.
type peer struct {
	address string
	process *os.Process
}

func startPeer(t *testing.T) *peer {
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), peerEnv+"="+conntest.Loopback().String()+":0")
	cmd.Stderr = os.Stderr
	_, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the end of the test's context has killed it
	p := &peer{process: cmd.Process}
	_, err = fmt.Fscanln(out, &p.address)
	require.NoError(t, err)
	return p
}

func (p *peer) dial(t *testing.T) net.Conn {
	c, err := conn.Dial("iwarp", p.address)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}
