package iwarp_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

func TestKilledPeerIsAnError(t *testing.T) {
	p, survivor := startPeer(t), startPeer(t)
	idle, flooding, unaffected := p.dial(t), p.dial(t), survivor.dial(t)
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
	exchange(unaffected)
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
	exchange(unaffected)
}

// A blocked Read gets data straight into its buffer, and any other Read gets it
// through the receive window. Random sizes and deadlines switch between the two in
// the middle of a message.
func TestReadsOfEverySize(t *testing.T) {
	for _, noCRC := range []bool{false, true} {
		only := []provider.Provider{iwarp.Software(iwarp.Config{DisableCRC: noCRC})}
		s := conntest.Setup{
			Network: "iwarp", Address: net.JoinHostPort(conntest.Loopback().String(), "0"),
			Dialer: conn.Dialer{Providers: only}, Listen: conn.ListenConfig{Providers: only},
		}
		client, server := s.Pair(t)
		want := conntest.Bytes(1, 32<<20)
		written := make(chan error, 1)
		go func() { written <- errors.Join(conntest.WriteInPieces(client, want, 300_000), client.CloseWrite()) }()

		buf := make([]byte, 1<<20)
		for rest := want; ; {
			require.NoError(t, server.SetReadDeadline(time.Now().Add(rand.N(500*time.Microsecond))))
			n, err := server.Read(buf[:1+rand.N(len(buf)>>rand.N(12))])
			require.True(t, bytes.HasPrefix(rest, buf[:n]), "at byte %d", len(want)-len(rest))
			rest = rest[n:]
			if err == io.EOF {
				require.Empty(t, rest)
				break
			}
			if err != nil {
				require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			}
		}
		require.NoError(t, <-written)
	}
}
