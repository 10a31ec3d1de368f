package conn_test

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

// Software iWARP places data directly in the buffer of a blocked Read. A deadline can
// end that Read in the middle of a frame.
func TestReadsThatTimeOutLoseNothing(t *testing.T) {
	for name, cfg := range map[string]iwarp.Config{"CRC": {}, "no CRC": {DisableCRC: true}} {
		t.Run(name, func(t *testing.T) {
			client, server := over(iwarp.Software(cfg), "127.0.0.1:0").Pair(t)
			data := conntest.Bytes(1, 16<<20)
			var writing sync.WaitGroup
			defer writing.Wait()
			defer server.Abort()
			writing.Go(func() {
				assert.NoError(t, conntest.WriteInPieces(client, data, 200_000))
				assert.NoError(t, client.CloseWrite())
			})
			rng := rand.New(rand.NewPCG(1, 2))
			buf := make([]byte, 1<<18)
			for rest := data; ; {
				require.NoError(t, server.SetReadDeadline(time.Now().Add(time.Duration(rng.IntN(200))*time.Microsecond)))
				p := buf[:1+rng.IntN(1<<rng.IntN(19))]
				n, err := server.Read(p)
				require.True(t, bytes.HasPrefix(rest, p[:n]), "at byte %d", len(data)-len(rest))
				clear(p)
				rest = rest[n:]
				if err == io.EOF {
					require.Empty(t, rest)
					return
				}
				if err != nil {
					require.ErrorIs(t, err, os.ErrDeadlineExceeded)
				}
			}
		})
	}
}
