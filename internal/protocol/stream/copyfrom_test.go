package stream

import (
	"bytes"
	"errors"
	"io"
	"os"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestCopyFromSeesADeadlineThatPassedWhilePosting(t *testing.T) {
	onModel(t, models["infiniband"], 1, func(t *testing.T, a, b *modelQP) {
		spy := &spyQP{modelQP: a}
		client, server := openPair(t, spy, b, extensionVersion, Config{})
		transfer(t, client, server, 8<<20) // so that the peer has room for every piece
		a.wire.cutLink()
		posts := 0
		spy.posting = func([]verbs.SendWR) {
			posts++
			if posts == copyBuffers {
				require.NoError(t, client.SetWriteDeadline(time.Now()))
				_, _ = a.Poll(nil) // another goroutine's poll would take the interrupt
			}
		}
		pieces := make([]io.Reader, copyBuffers)
		for i := range pieces {
			pieces[i] = bytes.NewReader(make([]byte, minRegisteredWrite))
		}
		request := client.requestCopyRegion()
		synctest.Wait()
		_, _, err := client.copyThroughRegion(request.region.Load(), io.MultiReader(pieces...))
		require.Equal(t, os.ErrDeadlineExceeded, err)
	})
}

func TestCopyKeepsErrorsApart(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		broken := errors.New("broken")
		n, readErr, writeErr := client.CopyFrom(io.MultiReader(bytes.NewReader(randomBytes(10)), iotest.ErrReader(broken)))
		require.Equal(t, []any{int64(10), broken, nil}, []any{n, readErr, writeErr})

		r, w := io.Pipe()
		r.CloseWithError(broken)
		n, readErr, writeErr = server.CopyTo(w)
		require.Equal(t, []any{int64(0), nil, broken}, []any{n, readErr, writeErr})
		_, err := io.ReadFull(server, make([]byte, 10))
		require.NoError(t, err, "what the writer refused is still there")
	})
}
