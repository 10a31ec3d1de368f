package rdmacore

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestRouteCache(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			cache   routeCache
			queries atomic.Int32
			failure error
		)
		key := routeKey{remote: netip.MustParseAddrPort("192.0.2.1:7471")}
		get := func(ctx context.Context) error {
			_, err := cache.get(ctx, key, func() (*ffi.PathRec, error) {
				queries.Add(1)
				time.Sleep(time.Second)
				return &ffi.PathRec{}, failure
			})
			return err
		}
		short, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		require.ErrorIs(t, get(short), context.DeadlineExceeded)
		var wg sync.WaitGroup
		for range 1000 {
			wg.Go(func() { assert.NoError(t, get(t.Context())) })
		}
		wg.Wait()
		require.NoError(t, get(t.Context()))
		require.EqualValues(t, 1, queries.Swap(0))

		for _, change := range []func(){
			func() { time.Sleep(routeMaxAge + 1) },
			func() { key.generation++ },
			func() {
				cache.forget(key.remote)
				failure = verbs.ErrUnreachable
			},
			func() { failure = nil },
		} {
			change()
			require.Equal(t, failure, get(t.Context()))
			require.EqualValues(t, 1, queries.Swap(0))
		}
	})
}
