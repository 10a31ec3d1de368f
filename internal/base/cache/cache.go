// Package cache provides a bounded map whose entries expire.
package cache

import (
	"cmp"
	"context"
	"maps"
	"sync"
	"time"
)

// DefaultLimit is the number of entries in a Cache that sets no Limit.
const DefaultLimit = 4096

// A Cache remembers values, and never errors. Each reader says how old a value
// may be, so the cache needs no timer and no goroutine. The zero value is ready,
// and is safe for concurrent use. It calls no other code with its lock held,
// except the argument of DeleteFunc.
type Cache[K comparable, V any] struct {
	// Limit bounds the entries. When the cache is full, a new entry replaces an
	// arbitrary one. Zero means DefaultLimit.
	Limit int

	mu      sync.Mutex
	entries map[K]entry[V]
	loads   map[K]*load[V]
}

type entry[V any] struct {
	value  V
	stored time.Time
}

// A load is a call of a load function that is in progress.
type load[V any] struct {
	done chan struct{}
	// value and err are set before done is closed.
	value V
	err   error
}

// Get returns the value for key, if it was stored less than maxAge ago.
func (c *Cache[K, V]) Get(key K, maxAge time.Duration) (V, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.getLocked(key, maxAge)
}

func (c *Cache[K, V]) getLocked(key K, maxAge time.Duration) (V, bool) {
	var zero V
	e, ok := c.entries[key]
	if !ok {
		return zero, false
	}
	// The age is negative if the entry was stored under another clock, as
	// happens between tests in virtual time.
	age := time.Since(e.stored)
	if age < 0 || age >= maxAge {
		return zero, false
	}
	return e.value, true
}

// Put stores value for key.
func (c *Cache[K, V]) Put(key K, value V) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.putLocked(key, value)
}

func (c *Cache[K, V]) putLocked(key K, value V) {
	if c.entries == nil {
		c.entries = make(map[K]entry[V])
	}
	_, replacing := c.entries[key]
	if !replacing && len(c.entries) >= cmp.Or(c.Limit, DefaultLimit) {
		for victim := range c.entries {
			delete(c.entries, victim)
			break
		}
	}
	c.entries[key] = entry[V]{value: value, stored: time.Now()}
}

// Load is like Get, but calls fetch if there is no value, and stores the result.
// Callers that overlap share one call of fetch. If ctx ends first, Load returns
// its cause, and fetch carries on for the others.
func (c *Cache[K, V]) Load(ctx context.Context, key K, maxAge time.Duration, fetch func() (V, error)) (V, error) {
	c.mu.Lock()
	if value, ok := c.getLocked(key, maxAge); ok {
		c.mu.Unlock()
		return value, nil
	}
	l, running := c.loads[key]
	if !running {
		l = &load[V]{done: make(chan struct{})}
		if c.loads == nil {
			c.loads = make(map[K]*load[V])
		}
		c.loads[key] = l
	}
	c.mu.Unlock()

	switch {
	case running:
	case ctx.Done() == nil: // the caller cannot leave early, so it needs no goroutine
		c.run(key, l, fetch)
	default:
		go c.run(key, l, fetch)
	}
	select {
	case <-l.done:
		return l.value, l.err
	case <-ctx.Done():
		var zero V
		return zero, context.Cause(ctx)
	}
}

func (c *Cache[K, V]) run(key K, l *load[V], fetch func() (V, error)) {
	defer close(l.done)
	l.value, l.err = fetch()

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.loads[key] != l {
		return // the key was deleted meanwhile, so the value may be out of date
	}
	delete(c.loads, key)
	if l.err == nil {
		c.putLocked(key, l.value)
	}
}

// Delete removes the value for key. If a Load of it is in progress, its result
// goes only to the callers that are already waiting.
func (c *Cache[K, V]) Delete(key K) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.entries, key)
	delete(c.loads, key)
}

// DeleteFunc deletes each key for which match returns true.
func (c *Cache[K, V]) DeleteFunc(match func(K) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.entries, func(key K, _ entry[V]) bool { return match(key) })
	maps.DeleteFunc(c.loads, func(key K, _ *load[V]) bool { return match(key) })
}

// Clear deletes every key.
func (c *Cache[K, V]) Clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries, c.loads = nil, nil
}
