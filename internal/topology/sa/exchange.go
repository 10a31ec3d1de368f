package sa

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

// ErrUnavailable means that the SA is silent or busy. It is [verbs.Retryable].
var ErrUnavailable = verbs.Transient(errors.New("the subnet administrator is unavailable"))

// ErrNotSent means that a request could not leave this host. It matches [ErrUnavailable],
// but another way to the SA may work.
var ErrNotSent = fmt.Errorf("%w: nothing can be sent to it", ErrUnavailable)

// maxTransferTime bounds an answer that keeps arriving, but slowly.
const maxTransferTime = time.Minute

// A request is a query or a command for the SA. It is comparable, so that it can be
// a key of the cache.
type request struct {
	method    samad.Method
	attribute samad.Attribute
	mask      samad.Mask
	record    string // encoded
}

func newRequest(method samad.Method, mask samad.Mask, r samad.Record) request {
	return request{method: method, attribute: r.Attribute(), mask: mask, record: string(samad.Encode(r))}
}

// An answer is the records that came for a request.
type answer struct {
	data   []byte
	stride int // the distance between records in data
	// truncated means that records may be missing from the end.
	truncated bool
}

// An outcome is how a request ended.
type outcome struct {
	answer
	err error
}

// exchanges is the state of the requests in flight. Client.mu guards it.
type exchanges struct {
	// A transaction ID has 64 bits, but Linux overwrites the high 32.
	lastTID      uint32
	transactions map[uint32]*transaction

	// No new request is sent before busyUntil, since the SA has said it is busy.
	busyUntil time.Time
	breakers  map[samad.Attribute]*breaker
}

func newExchanges() exchanges {
	return exchanges{
		lastTID:      rand.Uint32(),
		transactions: map[uint32]*transaction{},
		breakers:     map[samad.Attribute]*breaker{},
	}
}

// jitter varies d at random by a quarter either way, so that the hosts of a subnet
// do not act in step.
func jitter(d time.Duration) time.Duration { return backoff.Between(d*3/4, d*5/4) }

// exchange makes a request within the limits that protect the SA. It waits while
// too many are in flight or the SA is busy, and fails at once during a backoff.
func (c *Client) exchange(ctx context.Context, r request) (answer, error) {
	if isTopology(r.attribute) {
		if err := c.topologyInFlight.Acquire(ctx, 1); err != nil {
			return answer{}, context.Cause(ctx)
		}
		defer c.topologyInFlight.Release(1)
	}
	if err := c.inFlight.Acquire(ctx, 1); err != nil {
		return answer{}, context.Cause(ctx)
	}
	defer c.inFlight.Release(1)

	c.mu.Lock()
	busyFor := time.Until(c.busyUntil)
	err := c.breakerLocked(r.attribute).check()
	c.mu.Unlock()
	if err != nil {
		return answer{}, err
	}
	if busyFor > 0 {
		if err := backoff.Sleep(ctx, busyFor); err != nil {
			return answer{}, err
		}
	}
	a, err := c.transact(ctx, r)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.breakerLocked(r.attribute).record(err)
	return a, err
}

// transact sends r, and retransmits it until the SA answers or the attempts are used
// up. Linux refuses a transaction ID that is still in use, so each attempt has its
// own, and an answer to any of them counts.
func (c *Client) transact(ctx context.Context, r request) (answer, error) {
	done := make(chan outcome, maxAttempts)
	var tids []uint32
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, tid := range tids {
			delete(c.transactions, tid)
		}
	}()

	start := time.Now()
	const silent = "it did not answer"
	why := silent
	var topologyExpired <-chan time.Time
	if isTopology(r.attribute) {
		topologyExpired = time.After(topologyWait)
	}
	var segments uint32
	// timeouts counts the attempts since the last new segment.
	for timeouts := 0; time.Since(start) < maxTransferTime; timeouts++ {
		c.mu.Lock()
		partial := c.mostSegmentsLocked(tids)
		if partial.segments > segments {
			segments = partial.segments
			timeouts = 0
		}
		if timeouts == maxAttempts {
			c.mu.Unlock()
			break
		}
		var m samad.Message
		if partial.segments > 0 {
			m = partial.ack() // this asks for the rest of an answer that has begun
		} else {
			c.lastTID++
			tids = append(tids, c.lastTID)
			c.transactions[c.lastTID] = &transaction{request: r, done: done}
			m = samad.Message{
				Method:    r.method,
				TID:       uint64(c.lastTID),
				Attribute: r.attribute,
				Mask:      r.mask,
				Data:      []byte(r.record),
			}
		}
		c.mu.Unlock()
		if err := c.transport.Send(m.Marshal()); err != nil {
			if len(tids) == 1 && segments == 0 {
				return answer{}, fmt.Errorf("%w: %w", ErrNotSent, err)
			}
			why = err.Error() // an earlier attempt may still be answered
		}

		expired := time.After(jitter(firstTimeout << timeouts))
		for waiting := true; waiting; {
			select {
			case o := <-done:
				if status, ok := errors.AsType[samad.Status](o.err); !ok || !status.Busy() {
					return o.answer, o.err
				}
				why = "it is " + o.err.Error()
				c.mu.Lock()
				c.busyUntil = time.Now().Add(jitter(firstTimeout))
				c.mu.Unlock()
			case <-topologyExpired:
				c.mu.Lock()
				begun := c.mostSegmentsLocked(tids).segments > 0
				c.mu.Unlock()
				if why == silent && !begun {
					return answer{}, withheldError{r.attribute}
				}
			case <-expired:
				waiting = false
			case <-ctx.Done():
				return answer{}, context.Cause(ctx)
			}
		}
	}
	return answer{}, fmt.Errorf("%w: %s (%v query, for %v); check the subnet manager with sminfo",
		ErrUnavailable, why, r.attribute, time.Since(start).Round(100*time.Millisecond))
}

// mostSegmentsLocked returns the transaction among tids that has received the most
// segments, or an empty one if none has any.
func (c *Client) mostSegmentsLocked(tids []uint32) *transaction {
	best := new(transaction)
	for _, tid := range tids {
		if t := c.transactions[tid]; t != nil && t.segments > best.segments {
			best = t
		}
	}
	return best
}

// receiveLoop dispatches the packets that arrive, until the transport fails.
func (c *Client) receiveLoop() {
	defer close(c.receiveDone)
	for {
		b, err := c.transport.Receive()
		if err != nil {
			if c.Err() == nil {
				c.cancel(err)
				c.assumeChanged()
			}
			return
		}
		m, err := samad.Parse(b)
		switch {
		case err != nil: // a malformed packet is dropped
		case m.Method == samad.Report:
			c.handleReport(m)
		default:
			c.handleResponse(m)
		}
	}
}

// handleResponse passes m to its transaction, and sends the RMPP reply if one is due.
func (c *Client) handleResponse(m samad.Message) {
	tid := uint32(m.TID)
	c.mu.Lock()
	t := c.transactions[tid]
	if t == nil || m.Method != t.method.Response() || m.Attribute != t.attribute {
		c.mu.Unlock()
		return
	}
	o, reply := t.addPacket(m)
	if o != nil {
		delete(c.transactions, tid)
		select {
		case t.done <- *o:
		default: // other attempts have been answered already
		}
	}
	c.mu.Unlock()
	if reply.RMPP.Type != 0 {
		_ = c.transport.Send(reply.Marshal()) // a failure is the same as a lost packet
	}
}
