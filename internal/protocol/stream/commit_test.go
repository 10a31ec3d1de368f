package stream

import (
	"context"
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
