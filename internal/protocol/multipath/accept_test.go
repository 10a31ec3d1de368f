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

// A device takes a while to make a queue pair, and cannot be interrupted. Joins
// are outside the backlog, so nothing else bounds those that come meanwhile.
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
