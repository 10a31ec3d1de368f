package multipath_test

import (
	"bytes"
	"io"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

// On software iWARP, data goes straight into the buffer of a Read that waits,
// wherever in a frame that buffer begins and ends.
func TestReadsOfAnySizeMeetFramesOfAnySize(t *testing.T) {
	setup := onLoopback(conn.PathPlan{}, iwarp.Software(iwarp.Config{}), iwarp.Software(iwarp.Config{}))
	client, server := setup.Pair(t)
	want := make([]byte, 16<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want) // it cannot fail
	size := func(r *rand.Rand) int { return 1 + r.IntN(256<<r.IntN(11)) }
	go func() {
		defer client.Close()
		for r, rest := rand.New(rand.NewPCG(1, 0)), want; len(rest) > 0; {
			n, err := client.Write(rest[:min(size(r), len(rest))])
			rest = rest[n:]
			if err != nil {
				return
			}
			if r.IntN(4) == 0 {
				time.Sleep(50 * time.Microsecond) // so that the reader waits
			}
		}
	}()
	buf := make([]byte, 256<<10)
	for r, at := rand.New(rand.NewPCG(2, 0)), 0; at < len(want); {
		n, err := server.Read(buf[:size(r)])
		require.NoError(t, err)
		require.True(t, bytes.Equal(want[at:at+n], buf[:n]), "%d bytes at %d", n, at)
		at += n
	}
	_, err := server.Read(buf)
	require.Equal(t, io.EOF, err)
}
