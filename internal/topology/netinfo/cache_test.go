package netinfo

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestCache(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clearCaches()
		defer clearCaches()
		// Each result is numbered in its mtu field.
		var queries atomic.Int32
		query := func() (route, error) {
			n := queries.Add(1)
			time.Sleep(time.Millisecond)
			return route{mtu: int(n)}, nil
		}
		get := func() int {
			r, err := routeCache.Load(context.Background(), routeKey{}, maxAge(), query)
			assert.NoError(t, err)
			return r.mtu
		}
		var wg sync.WaitGroup
		for range 1000 {
			wg.Go(func() { get() })
		}
		wg.Wait()
		assert.Equal(t, 1, get(), "callers share one result")

		time.Sleep(unwatchedMaxAge)
		wg.Go(func() { assert.Equal(t, 2, get(), "it expires") })
		synctest.Wait()
		publish(verbs.Change{Kind: verbs.PathChanged})
		assert.Equal(t, 3, get(), "a query that began before a change is not used after it")
		wg.Wait()
		assert.Equal(t, 3, get())

		watched.Store(true)
		defer watched.Store(false)
		time.Sleep(watchedMaxAge - time.Nanosecond)
		assert.Equal(t, 3, get(), "it lasts longer during a subscription")
		time.Sleep(time.Nanosecond)
		assert.Equal(t, 4, get())

		key := func(i int) routeKey {
			return routeKey{remote: netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)})}
		}
		_, err := routeCache.Load(context.Background(), key(0), maxAge(), func() (route, error) {
			return route{}, errors.ErrUnsupported
		})
		require.ErrorIs(t, err, errors.ErrUnsupported)
		for i := range 2 * cache.DefaultLimit {
			_, err = routeCache.Load(context.Background(), key(i), maxAge(), func() (route, error) { return route{}, nil })
			require.NoError(t, err)
		}
		entries := 0
		routeCache.DeleteFunc(func(routeKey) bool {
			entries++
			return true
		})
		assert.LessOrEqual(t, entries, cache.DefaultLimit)
	})
}
