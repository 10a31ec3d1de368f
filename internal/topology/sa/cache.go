package sa

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

// entryCost is roughly the bytes that an entry takes besides its answer.
const entryCost = 512

// A cache holds the SA's answers, both those that have come and those still
// awaited, so that everyone who wants the same one shares one request.
// Client.mu guards it.
type cache struct {
	entries map[request]*entry
	bytes   int
	pending int
	// epoch counts the flushes.
	epoch uint64
}

type entry struct {
	done chan struct{}
	outcome
	// expires is zero until the answer has come.
	expires time.Time
}

func (e *entry) cost() int { return entryCost + cap(e.data) }

// flush forgets the answers, also those on their way.
func (c *cache) flush() {
	clear(c.entries)
	c.bytes = 0
	c.epoch++
}

func (c *cache) evict(r request) {
	c.bytes -= c.entries[r].cost()
	delete(c.entries, r)
}

// ask returns the answer to r. The request outlives ctx, for those who ask next.
func (c *Client) ask(ctx context.Context, r request) (answer, error) {
	if ctx.Err() != nil {
		return answer{}, ctx.Err()
	}
	e, err := c.entry(r)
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

func (c *Client) entry(r request) (*entry, error) {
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

func (c *Client) fill(r request, e *entry) {
	defer close(e.done)
	<-c.ready
	e.answer, e.err = c.exchange(c.ctx, r)

	life := lifetime
	if e.err == samad.StatusNoRecords || e.err == samad.StatusInvalidGID {
		e.err = nil
	}
	empty := len(e.data) == 0 || r.method == samad.GetTable && e.stride == 0
	if e.err != nil || empty && r.attribute == samad.AttrPath {
		life = briefLifetime
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.pending--
	unavailable := errors.Is(e.err, ErrUnavailable)
	if unavailable {
		signal(c.doubted)
	}
	if c.entries[r] != e {
		return
	}
	if unavailable { // exchange decides when to try again
		delete(c.entries, r)
		return
	}
	c.bytes += e.cost()
	for other, old := range c.entries { // in random order
		if c.bytes <= maxCache {
			break
		}
		if !old.expires.IsZero() {
			c.evict(other)
		}
	}
	e.expires = time.Now().Add(life)
}

// errNoRecord means that the SA has no record that matches.
var errNoRecord = errors.New("there is no such record")

// get returns the one record that matches the masked fields of want.
func get[R samad.Decodable[R]](ctx context.Context, c *Client, mask samad.Mask, want R) (r R, err error) {
	a, err := c.ask(ctx, newRequest(samad.Get, mask, want))
	switch {
	case err != nil:
	case a.data == nil:
		err = errNoRecord
	default:
		r, err = samad.Decode[R](a.data)
	}
	return r, inQuery(want, err)
}

// table returns the records that match the masked fields of want, and whether
// some may have been cut off.
func table[R samad.Decodable[R]](ctx context.Context, c *Client, mask samad.Mask, want R) (records []R, cut bool, err error) {
	a, err := c.ask(ctx, newRequest(samad.GetTable, mask, want))
	if err == nil {
		records, err = samad.DecodeTable[R](a.data, a.stride)
	}
	// An SA without RMPP sends what fits in one packet and calls that the whole.
	full := a.stride > 0 && len(records) == samad.DataLen/a.stride
	return records, a.cut || full, inQuery(want, err)
}

func inQuery(r samad.Record, err error) error {
	if err == nil || errors.Is(err, ErrUnavailable) {
		return err
	}
	return fmt.Errorf("%v query: %w", r.Attribute(), err)
}
