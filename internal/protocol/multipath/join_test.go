package multipath

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

// A device takes a while to make a queue pair, and cannot be interrupted. Joins do
// not count against the backlog, so nothing else bounds those that come meanwhile.
func TestJoinsOfOnePathTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table
		c, _ := table.add(terms{paths: 2}, token{}, Config{Timeout: time.Hour})
		defer c.Abort()
		var made atomic.Int32
		var joins sync.WaitGroup
		for number := range uint32(100) {
			j, err := table.Admit(stream.Extension{Kind: kindJoin, Token: c.secret.joinToken(1, 1+number)})
			require.NoError(t, err)
			joins.Go(func() {
				_ = j.Finish(t.Context(), func(ctx context.Context, _ stream.Extension) (*stream.Conn, error) {
					if ctx.Err() == nil {
						made.Add(1)
						time.Sleep(time.Millisecond)
					}
					return nil, context.Canceled
				})
			})
			synctest.Wait()
		}
		joins.Wait()
		require.EqualValues(t, 2, made.Load(), "the first and the last")
	})
}

// FuzzJoin alters a valid token. Only the unaltered token may be admitted, and only once.
func FuzzJoin(f *testing.F) {
	f.Add([]byte{1, 1, 2, 0}, []byte{}, uint8(1), uint32(1))
	f.Add([]byte{9, 0, 8, 7}, []byte{0, 0, 0, 0, 1}, uint8(7), uint32(1<<32-1))
	f.Add([]byte{1, 0, 9, 0}, []byte{}, uint8(8), uint32(0))
	f.Fuzz(func(t *testing.T, offered, change []byte, index uint8, number uint32) {
		offer := stream.Extension{Kind: kindOpen}
		copy(offer.Token[:], offered)
		terms, ok := parseTerms(offer)
		if !ok {
			return
		}
		require.LessOrEqual(t, terms.paths, MaxPaths)
		var table Table
		c, _ := table.add(terms, offer.Token, Config{Timeout: time.Hour})
		defer c.Abort()

		good := c.secret.joinToken(int(index), number)
		request := stream.Extension{Kind: kindJoin, Token: good}
		for i := range min(len(change), len(good)) {
			request.Token[i] ^= change[i]
		}
		_, err := table.Admit(request)
		require.Equal(t, request.Token == good && int(index) < terms.paths && number > 0, err == nil)
		_, err = table.Admit(request)
		require.ErrorIs(t, err, stream.ErrJoin)
	})
}
