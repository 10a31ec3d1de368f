package pathsel_test

import (
	"context"
	"iter"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func TestWatch(t *testing.T) {
	inWorld(t, rails(2), conn.ListenConfig{}, func(t *testing.T, w *world) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		next, stop := iter.Pull(w.Watch(ctx, "rdma", w.address))
		defer stop()
		after := func(change func(), within time.Duration, want ...string) pathsel.Update {
			t.Helper()
			start := time.Now()
			change()
			u, ok := next()
			require.True(t, ok)
			assert.Equal(t, want, reached(u.Paths))
			assert.Less(t, time.Since(start), within)
			return u
		}
		const announced, silent = time.Second, 13 * time.Second
		first, second := w.a.Port(0).Link(), w.a.Port(1).Link()
		u := after(func() {}, announced, "10.1.0.2", "10.2.0.2")
		assert.Equal(t, u.Paths, u.Added)
		after(second.Down, announced, "10.1.0.2")
		after(second.Up, announced, "10.1.0.2", "10.2.0.2")
		u = after(first.Cut, silent, "10.2.0.2")
		require.Len(t, u.Changed, 1)
		assert.ErrorIs(t, u.Changed[0].Err, conn.ErrUnreachable)
		after(first.Mend, silent, "10.1.0.2", "10.2.0.2")
		u = after(func() { second.Impair(simfabric.Faults{Delay: time.Millisecond}) }, silent, "10.1.0.2", "10.2.0.2")
		assert.Len(t, u.Changed, 1)
		_, ok := next()
		assert.False(t, ok, "nothing more changed")
	})
}
