package sa

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

// entryCost is roughly the bytes that an entry takes besides its answer.
const entryCost = 512

// A cache holds the SA's answers, including those that are still awaited, so that
// callers who want the same answer share one request. It is bounded in bytes, and
// also remembers refusals. Client.mu guards it.
type cache struct {
	entries map[request]*entry
	bytes   int // the cost of the entries whose answer has come
	pending int // the requests that have not finished
	// epoch counts the flushes. A caller that sees it change knows that its answers
	// may be out of date.
	epoch uint64
}

// An entry is the answer to one request.
type entry struct {
	done chan struct{} // closed when outcome is set
	outcome
	// expires is zero until the answer has come.
	expires time.Time
}

func (e *entry) cost() int { return entryCost + cap(e.data) }

// flush forgets all answers, including those that are still awaited.
func (c *cache) flush() {
	clear(c.entries)
	c.bytes = 0
	c.epoch++
}

func (c *cache) evict(r request) {
	c.bytes -= c.entries[r].cost()
	delete(c.entries, r)
}

// trim evicts answers at random until the cache is within maxCache. It leaves the
// entries that are pending.
func (c *cache) trim() {
	for r, e := range c.entries {
		if c.bytes <= maxCache {
			return
		}
		if !e.expires.IsZero() {
			c.evict(r)
		}
	}
}

// ask returns the answer to r. If ctx ends first, the request carries on for other
// callers.
func (c *Client) ask(ctx context.Context, r request) (answer, error) {
	if ctx.Err() != nil {
		return answer{}, ctx.Err()
	}
	e, err := c.entryFor(r)
	if err != nil {
		return answer{}, err
	}
	select {
	case <-e.done:
		return e.answer, e.err
	case <-ctx.Done():
		return answer{}, ctx.Err()
	}
}

// entryFor returns r's entry. If there is no fresh one, it starts the request.
func (c *Client) entryFor(r request) (*entry, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.Err(); err != nil {
		return nil, err
	}
	if e := c.entries[r]; e != nil {
		if e.expires.IsZero() || time.Now().Before(e.expires) {
			return e, nil
		}
		c.evict(r)
	}
	if c.pending >= maxPending {
		return nil, fmt.Errorf("%w: %d queries are waiting for it already", ErrUnavailable, maxPending)
	}
	e := &entry{done: make(chan struct{})}
	c.entries[r] = e
	c.pending++
	c.workers.Go(func() { c.fill(r, e) })
	return e, nil
}

// fill sends r, and stores the outcome in e.
func (c *Client) fill(r request, e *entry) {
	defer close(e.done)
	<-c.queriesAllowed
	e.answer, e.err = c.exchange(c.ctx, r)

	if e.err == samad.StatusNoRecords || e.err == samad.StatusInvalidGID {
		e.err = nil // these count as an empty answer
	}
	empty := len(e.data) == 0 || (r.method == samad.GetTable && e.stride == 0)
	life := cacheLifetime
	if e.err != nil || (empty && r.attribute == samad.AttrPath) {
		life = negativeLifetime
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.pending--
	unavailable := errors.Is(e.err, ErrUnavailable)
	if unavailable && !isTopology(r.attribute) {
		wakeup.Send(c.resubscribe) // the subnet manager may be restarting
	}
	if c.entries[r] != e {
		return // the cache was flushed meanwhile
	}
	if unavailable { // exchange decides when to try again
		delete(c.entries, r)
		return
	}
	c.bytes += e.cost()
	c.trim()
	e.expires = time.Now().Add(life)
}
