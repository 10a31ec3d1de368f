package sa

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

const (
	// A subnet manager that restarts or hands over forgets its subscribers and
	// does not tell them, so they subscribe again every renewal.
	renewal = 5 * time.Minute
	// Without traps, the client assumes a change every pollInterval.
	pollInterval = 30 * time.Second
)

var traps = []samad.Trap{samad.TrapPortDown, samad.TrapPortUp, samad.TrapLinkState, samad.TrapRepath}

// subscriptions is the state of the client's subscriptions. Client.mu guards it.
type subscriptions struct {
	// deaf says why traps do not arrive, or is nil.
	deaf error
}

func (c *Client) deafness() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.deaf
}

func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// maintain keeps the subscriptions up, and stands in for them while they are not.
func (c *Client) maintain() {
	// An answer that came before the subscriptions could miss its trap, so the
	// first queries wait for them, though not for an SA that is silent.
	ready := sync.OnceFunc(func() { close(c.ready) })
	defer ready()
	start := time.Now()
	defer time.AfterFunc(firstWait, ready).Stop()

	retry := firstRest
	for first, doubted := true, false; ; first = false {
		err := c.transport.Reports()
		if err == nil {
			err = c.subscribe()
		}
		if c.Err() != nil {
			return
		}
		c.mu.Lock()
		wasDeaf := c.deaf != nil
		c.deaf = err
		c.mu.Unlock()
		late := first && time.Since(start) >= firstWait
		if !errors.Is(err, ErrUnavailable) && (late || doubted || wasDeaf && !first) {
			c.changed() // for all that anyone knows
		}
		ready()

		wait, doubt := renewal, c.doubted
		switch {
		case errors.Is(err, ErrUnavailable):
			wait, retry, doubt = retry, min(2*retry, maxRest), nil
		case err != nil:
			wait, doubt = pollInterval, nil
		default:
			retry = firstRest
		}
		select {
		case <-time.After(jitter(wait)):
			doubted = false
		case <-doubt:
			doubted = true
		case <-c.ctx.Done():
			return
		}
	}
}

func inform(trap samad.Trap, subscribe bool) request {
	return newRequest(samad.Set, 0, samad.InformInfo{Trap: trap, Subscribe: subscribe})
}

func (c *Client) subscribe() error {
	for _, trap := range traps {
		_, err := c.exchange(c.ctx, inform(trap, true))
		if _, refused := errors.AsType[samad.Status](err); refused && trap == samad.TrapRepath {
			continue // it is optional
		}
		if err != nil {
			return fmt.Errorf("subscribing to trap %d: %w", trap, err)
		}
	}
	return nil
}

// unsubscribe ends all subscriptions, since one may have taken effect unanswered.
// They are the port's: a process that gets no Reports must leave them to the
// one that does.
func (c *Client) unsubscribe() {
	select {
	case <-c.received:
		return
	default:
	}
	if c.transport.Reports() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), closeWait)
	defer cancel()
	var wg sync.WaitGroup
	for _, trap := range traps {
		wg.Go(func() { _, _ = c.transact(ctx, inform(trap, false)) })
	}
	wg.Wait()
}
