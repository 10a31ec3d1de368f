package stream

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestPingPostsNoRead(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		spy := &spyQP{modelQP: a}
		client, _ := openPair(t, spy, b, 0, Config{})
		var ops []verbs.Op
		spy.posting = func(wrs []verbs.SendWR) {
			for _, wr := range wrs {
				ops = append(ops, wr.Op)
			}
		}
		_, err := client.Ping(t.Context())
		require.NoError(t, err)
		want := []verbs.Op{verbs.OpWrite, verbs.OpFlush}
		if !a.caps.Quirks.EarlyCompletion {
			want = want[1:]
		}
		require.Equal(t, want, ops)

		spy.unproven = true
		_, err = client.Ping(t.Context())
		require.ErrorIs(t, err, errors.ErrUnsupported)
	})
}
