package iwarp_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

// peerEnv makes the test binary an echo server, on the address that it holds.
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
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			go func() { _, _ = io.Copy(c, c) }() // the client reports what goes wrong
		}
	}()
	_, _ = io.Copy(io.Discard, os.Stdin) // until the test has gone
}

// A peer is an echo server in a second process.
type peer struct {
	address string
	process *os.Process
}

func startPeer(t *testing.T) *peer {
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env, cmd.Stderr = append(os.Environ(), peerEnv+"="+conntest.Loopback().String()+":0"), os.Stderr
	_, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // it has been killed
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

func TestKilledPeerIsAnError(t *testing.T) {
	p, survivor := startPeer(t), startPeer(t)
	idle, flooding, bystander := p.dial(t), p.dial(t), survivor.dial(t)
	exchange := func(c net.Conn) {
		_, err := c.Write([]byte{1})
		require.NoError(t, err)
		_, err = c.Read(make([]byte, 1))
		require.NoError(t, err)
	}
	exchange(idle)
	exchange(flooding)
	failures := make(chan error, 3)
	go func() {
		_, err := flooding.Write(make([]byte, 64<<20)) // more than the two windows hold
		failures <- err
	}()
	exchange(bystander)
	require.NoError(t, p.process.Kill())

	for _, c := range []net.Conn{idle, flooding} {
		_, err := io.Copy(io.Discard, c)
		failures <- err
	}
	for range cap(failures) {
		err := <-failures
		require.ErrorIs(t, err, conn.ErrPeerLost)
		require.ErrorIs(t, err, syscall.ECONNRESET)
		require.NotErrorIs(t, err, io.EOF)
	}
	exchange(bystander)
}

// A blocked Read gets data straight into its buffer, and any other through the
// window. Sizes and deadlines that vary switch between the two in mid-message.
func TestReadsOfEverySize(t *testing.T) {
	for _, noCRC := range []bool{false, true} {
		only := []provider.Provider{iwarp.Software(iwarp.Config{DisableCRC: noCRC})}
		s := conntest.Setup{
			Network: "iwarp", Address: net.JoinHostPort(conntest.Loopback().String(), "0"),
			Dialer: conn.Dialer{Providers: only}, Listen: conn.ListenConfig{Providers: only},
		}
		client, server := s.Pair(t)
		want, written := conntest.Bytes(1, 32<<20), make(chan error, 1)
		go func() { written <- errors.Join(conntest.WriteInPieces(client, want, 300_000), client.CloseWrite()) }()

		buf := make([]byte, 1<<20)
		for rest := want; ; {
			require.NoError(t, server.SetReadDeadline(time.Now().Add(rand.N(500*time.Microsecond))))
			n, err := server.Read(buf[:1+rand.N(len(buf)>>rand.N(12))])
			require.True(t, bytes.HasPrefix(rest, buf[:n]), "at byte %d", len(want)-len(rest))
			if rest = rest[n:]; err == io.EOF {
				require.Empty(t, rest)
				break
			} else if err != nil {
				require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			}
		}
		require.NoError(t, <-written)
	}
}
