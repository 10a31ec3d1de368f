package stream

import (
	"context"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestCommit(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		committed := make(chan error, 1)
		go func() { committed <- server.AwaitCommit(t.Context()) }()
		time.Sleep(time.Minute)
		require.Empty(t, committed)
		require.NoError(t, client.Commit())
		require.NoError(t, <-committed)
	})
}

func TestCommitSucceedsThoughThePeerHasAnsweredAndClosed(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		_, err := server.Write([]byte("bye"))
		require.NoError(t, err)
		require.NoError(t, server.Close())
		time.Sleep(time.Hour)
		require.NoError(t, client.Commit())
		got, err := io.ReadAll(client)
		require.NoError(t, err)
		require.Equal(t, "bye", string(got))
	})
}

func TestAwaitCommitEndsWithItsContext(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		_, server := openPair(t, a, b, extensionVersion, Config{})
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		start := time.Now()
		require.ErrorIs(t, server.AwaitCommit(ctx), context.DeadlineExceeded)
		require.Equal(t, 10*time.Second, time.Since(start))
	})
}
