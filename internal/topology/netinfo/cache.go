package netinfo

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
)

const (
	// unwatchedLife is how long an answer is trusted while no subscription would
	// say that it has changed: enough to serve a burst of dials.
	unwatchedLife = 100 * time.Millisecond
	// watchedLife covers the changes that the kernel does not announce.
	watchedLife = 5 * time.Second
	// maxCached bounds the entries of a cache, which is emptied when it is full.
	maxCached = 4096
)

// watched is set while changes empty the caches.
var watched atomic.Bool

// A cache remembers answers, but not errors, and asks once for callers that
// overlap. It runs no timer.
type cache[K comparable, V any] struct {
	flights singleflight.Group

	mu      sync.Mutex
	entries map[K]entry[V]
	// era counts drops, so that an answer from before one is not used after it.
	era uint64
}

type entry[V any] struct {
	value V
	asked time.Time
}

func (e entry[V]) fresh() bool {
	life := unwatchedLife
	if watched.Load() {
		life = watchedLife
	}
	age := time.Since(e.asked)
	return age >= 0 && age < life
}

func (c *cache[K, V]) peek(key K) (value V, era uint64, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e, ok := c.entries[key]
	return e.value, c.era, ok && e.fresh()
}

func (c *cache[K, V]) get(key K, ask func() (V, error)) (V, error) {
	value, era, ok := c.peek(key)
	if ok {
		return value, nil
	}
	shared, err, _ := c.flights.Do(fmt.Sprint(era, key), func() (any, error) {
		if value, _, ok := c.peek(key); ok {
			return value, nil
		}
		asked := time.Now()
		value, err := ask()
		c.mu.Lock()
		defer c.mu.Unlock()
		if err == nil && c.era == era {
			if c.entries == nil || len(c.entries) >= maxCached {
				c.entries = make(map[K]entry[V])
			}
			c.entries[key] = entry[V]{value, asked}
		}
		return value, err
	})
	return shared.(V), err
}

func (c *cache[K, V]) drop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries = nil
	c.era++
}
