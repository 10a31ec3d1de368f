package main

import (
	"container/list"
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/transfer"
)

var (
	errMissing    = errors.New("no such key")
	errTooLarge   = errors.New("the value is too large")
	errFull       = errors.New("unfinished puts have too many of the pages")
	errNoLease    = errors.New("no such lease; it may have expired")
	errUnfinished = errors.New("the lease has ended, and no transfer on it had finished")
)

// A cache keeps values in the pages of a pool. It has one rule: a page gets a new use only once
// Revoke has returned for every lease on it.
type cache struct {
	pool      *transfer.Pool
	leaseTime time.Duration

	// mu is never held during Revoke, which can wait for a client.
	mu     sync.Mutex
	free   []int // the offsets of pages
	values map[string]*value
	byUse  list.List // of the values, the least recently used first
	leases map[string]*lease
}

type value struct {
	key   string
	size  int
	pages []transfer.Range
	// use is the value's place in cache.byUse, once it has been stored.
	use *list.Element
	// leases are those on the pages that may not have been revoked.
	leases map[*lease]struct{}
}

// A lease is a transfer.Lease for one put or one get.
type lease struct {
	*transfer.Lease
	id     string
	value  *value
	isPut  bool
	expiry *time.Timer
}

func newCache(node *transfer.Node, pages int, leaseTime time.Duration) (*cache, error) {
	pool, err := node.Register(make([]byte, pages*pageSize))
	if err != nil {
		return nil, err
	}
	c := &cache{pool: pool, leaseTime: leaseTime, values: make(map[string]*value), leases: make(map[string]*lease)}
	for i := range pages {
		c.free = append(c.free, i*pageSize)
	}
	return c, nil
}

// beginPut lends pages for a new value, which nobody can get until that lease has ended.
func (c *cache) beginPut(key string, size int) (*lease, error) {
	if size > min(maxValueSize, c.pool.Len()) {
		return nil, errTooLarge
	}
	v := &value{key: key, size: size, leases: make(map[*lease]struct{})}
	if err := c.allocate(v); err != nil {
		return nil, err
	}
	for _, page := range v.pages {
		// A client that skips a page must not get to read what was there before.
		clear(c.pool.Bytes()[page.Offset:][:page.Len])
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	l, err := c.lendLocked(v, conn.RemoteWrite)
	if err != nil {
		c.freeLocked(v)
	}
	return l, err
}

// beginGet lends the pages of a value.
func (c *cache) beginGet(key string) (*lease, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	v := c.values[key]
	if v == nil {
		return nil, errMissing
	}
	c.byUse.MoveToBack(v.use)
	return c.lendLocked(v, conn.RemoteRead)
}

func (c *cache) lendLocked(v *value, rights conn.Rights) (*lease, error) {
	lent, err := c.pool.Lease(rights, v.pages...)
	if err != nil {
		return nil, err
	}
	l := &lease{Lease: lent, id: rand.Text(), value: v, isPut: rights == conn.RemoteWrite}
	l.expiry = time.AfterFunc(c.leaseTime, func() { _ = c.end(l.id) }) // nobody waits for the outcome
	c.leases[l.id], v.leases[l] = l, struct{}{}
	return l, nil
}

// end ends a lease, and stores the value if it was for a put. It returns errUnfinished unless the client
// had moved the whole value.
func (c *cache) end(id string) error {
	c.mu.Lock()
	l := c.leases[id]
	delete(c.leases, id)
	c.mu.Unlock()
	if l == nil {
		return errNoLease
	}
	l.expiry.Stop()
	if err := l.Revoke(); err != nil {
		return err
	}
	c.mu.Lock()
	delete(l.value.leases, l)
	c.mu.Unlock()

	// The notices are now final, so Wait does not block. They tell what a client that was cut off cannot know.
	notice, err := l.Wait(context.Background())
	finished := err == nil && notice.Len == l.value.size
	switch {
	case l.isPut && finished:
		return c.store(l.value)
	case l.isPut:
		return errors.Join(errUnfinished, c.reclaim(l.value))
	case !finished:
		return errUnfinished
	}
	return nil
}

// store makes v the value of its key.
func (c *cache) store(v *value) error {
	c.mu.Lock()
	old := c.values[v.key]
	if old != nil {
		c.byUse.Remove(old.use)
	}
	c.values[v.key], v.use = v, c.byUse.PushBack(v)
	c.mu.Unlock()
	if old == nil {
		return nil
	}
	return c.reclaim(old)
}

// allocate gives v its pages, and evicts the least recently used values until there are enough.
func (c *cache) allocate(v *value) error {
	for {
		evicted, err := c.allocateOrEvict(v)
		if evicted == nil {
			return err
		}
		if err := c.reclaim(evicted); err != nil {
			return err
		}
	}
}

func (c *cache) allocateOrEvict(v *value) (evicted *value, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case len(c.free)*pageSize >= v.size:
		for left := v.size; left > 0; left -= pageSize {
			last := len(c.free) - 1
			v.pages = append(v.pages, transfer.Range{Offset: c.free[last], Len: min(left, pageSize)})
			c.free = c.free[:last]
		}
		return nil, nil
	case c.byUse.Len() == 0:
		return nil, errFull
	}
	evicted = c.byUse.Remove(c.byUse.Front()).(*value)
	delete(c.values, evicted.key)
	return evicted, nil
}

// reclaim frees the pages of a value that is not in the cache. A client that is still reading it gets
// transfer.ErrRevoked, and never the bytes of another value.
func (c *cache) reclaim(v *value) error {
	c.mu.Lock()
	leases := slices.Collect(maps.Keys(v.leases))
	c.mu.Unlock()
	for _, l := range leases {
		if err := l.Revoke(); err != nil {
			return err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.freeLocked(v)
	return nil
}

func (c *cache) freeLocked(v *value) {
	for _, page := range v.pages {
		c.free = append(c.free, page.Offset)
	}
}
