package sa

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

const (
	// A subnet manager that restarts or hands over forgets its subscribers and
	// does not tell them, so the client subscribes again after each renewInterval.
	renewInterval = 5 * time.Minute
	// Without traps, the client assumes a change every pollInterval.
	pollInterval = 30 * time.Second
)

// traps lists the traps that the client subscribes to.
var traps = []samad.Trap{samad.TrapPortDown, samad.TrapPortUp, samad.TrapLinkState, samad.TrapRepath}

// trapError returns the reason why traps do not arrive, or nil.
func (c *Client) trapError() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.trapErr
}

// subscribeLoop subscribes to traps, and renews the subscriptions until the client
// ends. Whenever a trap may have been missed, it reports a change.
func (c *Client) subscribeLoop() {
	// If an answer came before the subscriptions, the trap that makes it out of date
	// could be missed. So the first queries wait for them, but only for firstTimeout,
	// in case the SA is silent.
	allowQueries := sync.OnceFunc(func() { close(c.queriesAllowed) })
	defer allowQueries()
	start := time.Now()
	timer := time.AfterFunc(firstTimeout, allowQueries)
	defer timer.Stop()

	var retryDelay time.Duration
	mayHaveLapsed := false // this round was started by c.resubscribe
	for first := true; ; first = false {
		err := c.transport.Reports()
		if err == nil {
			err = c.subscribe()
		}
		if c.Err() != nil {
			return
		}
		c.mu.Lock()
		wasUnsubscribed := !first && c.trapErr != nil
		c.trapErr = err
		c.mu.Unlock()
		queriesCameFirst := first && time.Since(start) >= firstTimeout
		mayHaveMissedTraps := queriesCameFirst || mayHaveLapsed || wasUnsubscribed
		unavailable := errors.Is(err, ErrUnavailable)
		if mayHaveMissedTraps && !unavailable {
			c.assumeChanged()
		}
		allowQueries()

		var wait time.Duration
		var resubscribe <-chan struct{} // nil unless the client is subscribed
		switch {
		case unavailable:
			retryDelay = backoff.Next(retryDelay, firstBackoff, maxBackoff)
			wait = retryDelay
		case err != nil:
			wait = pollInterval
		default:
			retryDelay = 0
			wait = renewInterval
			resubscribe = c.resubscribe
		}
		select {
		case <-time.After(jitter(wait)):
			mayHaveLapsed = false
		case <-resubscribe:
			mayHaveLapsed = true
		case <-c.ctx.Done():
			return
		}
	}
}

// informRequest returns the request that starts or ends a subscription to trap.
func informRequest(trap samad.Trap, subscribe bool) request {
	return newRequest(samad.Set, 0, samad.InformInfo{Trap: trap, Subscribe: subscribe})
}

func (c *Client) subscribe() error {
	for _, trap := range traps {
		_, err := c.exchange(c.ctx, informRequest(trap, true))
		if _, refused := errors.AsType[samad.Status](err); refused && trap == samad.TrapRepath {
			continue // an SA need not support this trap
		}
		if err != nil {
			return fmt.Errorf("subscribing to trap %d: %w", trap, err)
		}
	}
	return nil
}

// unsubscribe ends the subscriptions to all traps, since a subscription may have
// taken effect although its answer was lost. Subscriptions belong to the port, so a
// process that gets no Reports must leave them to the process that does.
func (c *Client) unsubscribe() {
	select {
	case <-c.receiveDone:
		return // the transport has failed
	default:
	}
	if c.transport.Reports() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), closeWait)
	defer cancel()
	var wg sync.WaitGroup
	for _, trap := range traps {
		wg.Go(func() { _, _ = c.transact(ctx, informRequest(trap, false)) })
	}
	wg.Wait()
}
