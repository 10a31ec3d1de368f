package stream

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestCommit(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		start := time.Now()
		require.ErrorIs(t, server.AwaitCommit(t.Context()), verbs.ErrPeerLost)
		require.Equal(t, 10*time.Second, time.Since(start))
		require.NoError(t, client.Commit())
		require.NoError(t, server.AwaitCommit(t.Context()))
	})
}
