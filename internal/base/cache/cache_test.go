package cache

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// slowCounter returns a fetch function that takes a second, and returns how
// often it had been called when it began.
func slowCounter() func() (int64, error) {
	var calls atomic.Int64
	return func() (int64, error) {
		n := calls.Add(1)
		time.Sleep(time.Second)
		return n, nil
	}
}

func TestValuesExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c Cache[string, int]
		c.Put("key", 7)
		time.Sleep(time.Minute - 1)
		value, ok := c.Get("key", time.Minute)
		require.True(t, ok)
		require.Equal(t, 7, value)
		time.Sleep(time.Nanosecond)
		value, ok = c.Get("key", time.Minute)
		require.False(t, ok)
		require.Zero(t, value)
	})
}

func TestLimit(t *testing.T) {
	c := Cache[int, int]{Limit: 10}
	for i := range 100 {
		c.Put(i, i)
		c.Put(i, i)
		_, ok := c.Get(i, time.Hour)
		require.True(t, ok)
		require.Len(t, c.entries, min(i+1, 10))
	}
}

func TestOverlappingLoadsShareOneFetch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c Cache[string, int64]
		fetch := slowCounter()
		var loads sync.WaitGroup
		for range 10 {
			loads.Go(func() {
				value, err := c.Load(context.Background(), "key", time.Minute, fetch)
				assert.NoError(t, err)
				assert.EqualValues(t, 1, value)
			})
		}
		loads.Wait()
	})
}

func TestErrorsAreNotStored(t *testing.T) {
	var c Cache[string, int]
	failure := errors.New("failure")
	_, err := c.Load(t.Context(), "key", time.Hour, func() (int, error) { return 0, failure })
	require.ErrorIs(t, err, failure)
	value, err := c.Load(t.Context(), "key", time.Hour, func() (int, error) { return 7, nil })
	require.NoError(t, err)
	require.Equal(t, 7, value)
}

func TestFetchOutlivesItsFirstCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c Cache[string, int64]
		fetch := slowCounter()
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, err := c.Load(ctx, "key", time.Minute, fetch)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		value, err := c.Load(t.Context(), "key", time.Minute, fetch)
		require.NoError(t, err)
		require.EqualValues(t, 1, value)
	})
}

func TestDeletingCoversStoredValuesAndLoadsInProgress(t *testing.T) {
	for name, remove := range map[string]func(*Cache[string, int64]){
		"Delete":     func(c *Cache[string, int64]) { c.Delete("key") },
		"DeleteFunc": func(c *Cache[string, int64]) { c.DeleteFunc(func(key string) bool { return key == "key" }) },
		"Clear":      (*Cache[string, int64]).Clear,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var c Cache[string, int64]
				c.Put("key", 7)
				time.AfterFunc(time.Millisecond, func() { remove(&c) })
				value, err := c.Load(t.Context(), "key", 0, slowCounter())
				require.NoError(t, err)
				require.EqualValues(t, 1, value)
				_, ok := c.Get("key", time.Minute)
				require.False(t, ok)
			})
		})
	}
}
