package sa

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

// ErrUnavailable means that the SA is silent or busy. It is [verbs.Retryable].
var ErrUnavailable = verbs.Transient(errors.New("the subnet administrator is unavailable"))

var errTooLong = fmt.Errorf("the answer is over the limit of %d bytes", maxAnswer)

const (
	// window is how many segments of an answer the SA may send unacknowledged.
	window = 32
	// maxTransferTime bounds an answer that keeps arriving, but slowly.
	maxTransferTime = time.Minute
	// intactData is how much of a table survives ibsim, which has no RMPP and
	// fills the end of a MAD with whatever was in memory.
	intactData = 224 - samad.HeaderLen
)

// A request is comparable, so that it can be the key of its answer.
type request struct {
	method    samad.Method
	attribute samad.Attribute
	mask      samad.Mask
	record    string
}

func newRequest(method samad.Method, mask samad.Mask, r samad.Record) request {
	return request{method, r.Attribute(), mask, string(samad.Encode(r))}
}

// An answer is the records that came for a request.
type answer struct {
	data   []byte
	stride int
	// cut means that records may be missing from the end.
	cut bool
}

type outcome struct {
	answer
	err error
}

// exchanges is the state of the requests in flight. Client.mu guards it.
type exchanges struct {
	// Linux puts a number of its own in the high half of a transaction ID.
	lastTID      uint32
	transactions map[uint32]*transaction

	// No new request is sent before calmAt, since the SA has said it is busy.
	calmAt time.Time
	// Until restUntil, requests fail with restErr.
	rest      time.Duration
	restUntil time.Time
	restErr   error
}

func newExchanges() exchanges {
	return exchanges{lastTID: rand.Uint32(), transactions: map[uint32]*transaction{}}
}

// A transaction is one sending of a request.
type transaction struct {
	request
	done chan<- outcome
	// first is the first segment of a multi-packet answer, and data the payload
	// of all that have come in order.
	first                samad.Message
	data                 []byte
	segments, windowLast uint32
}

func jitter(d time.Duration) time.Duration { return d*3/4 + rand.N(d/2) }

// exchange waits for a turn, and then asks until the SA answers.
func (c *Client) exchange(ctx context.Context, r request) (answer, error) {
	if c.slots.Acquire(ctx, 1) != nil {
		return answer{}, context.Cause(ctx)
	}
	defer c.slots.Release(1)

	c.mu.Lock()
	calm, resting, err := time.Until(c.calmAt), time.Now().Before(c.restUntil), c.restErr
	c.mu.Unlock()
	if resting {
		return answer{}, err
	}
	if calm > 0 {
		select {
		case <-time.After(calm):
		case <-ctx.Done():
			return answer{}, context.Cause(ctx)
		}
	}

	a, err := c.transact(ctx, r)

	c.mu.Lock()
	defer c.mu.Unlock()
	switch now := time.Now(); {
	case !errors.Is(err, ErrUnavailable):
		c.rest = 0
	case !now.Before(c.restUntil):
		c.rest = min(max(2*c.rest, firstRest), maxRest)
		c.restUntil, c.restErr = now.Add(jitter(c.rest)), err
	}
	return a, err
}

// transact sends r again and again. Linux refuses a transaction ID that is still
// in use, so each sending has its own, and an answer to any of them counts.
func (c *Client) transact(ctx context.Context, r request) (answer, error) {
	done := make(chan outcome, attempts)
	var tids []uint32
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, tid := range tids {
			delete(c.transactions, tid)
		}
	}()

	start, why := time.Now(), "it did not answer"
	var segments uint32
	for stalls := 0; time.Since(start) < maxTransferTime; stalls++ {
		c.mu.Lock()
		partial := c.furthest(tids)
		if partial.segments > segments {
			segments, stalls = partial.segments, 0
		}
		if stalls == attempts {
			c.mu.Unlock()
			break
		}
		var m samad.Message
		if partial.segments > 0 {
			m = partial.ack()
		} else {
			c.lastTID++
			tids = append(tids, c.lastTID)
			c.transactions[c.lastTID] = &transaction{request: r, done: done}
			m = samad.Message{Method: r.method, TID: uint64(c.lastTID), Attribute: r.attribute, Mask: r.mask, Data: []byte(r.record)}
		}
		c.mu.Unlock()
		// A send fails while the port is down or the manager unknown, which may pass.
		if err := c.transport.Send(m.Marshal()); err != nil {
			why = err.Error()
		}

		expired := time.After(jitter(firstWait << stalls))
		for waiting := true; waiting; {
			select {
			case o := <-done:
				if status, ok := errors.AsType[samad.Status](o.err); !ok || !status.Busy() {
					return o.answer, o.err
				}
				why = "it is " + o.err.Error()
				c.mu.Lock()
				c.calmAt = time.Now().Add(jitter(firstWait))
				c.mu.Unlock()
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

// furthest returns the transaction with the most segments, or an empty one.
func (c *Client) furthest(tids []uint32) *transaction {
	best := new(transaction)
	for _, tid := range tids {
		if t := c.transactions[tid]; t != nil && t.segments > best.segments {
			best = t
		}
	}
	return best
}

func (t *transaction) ack() samad.Message {
	t.windowLast = t.segments + window
	return t.first.Ack(t.segments, t.windowLast)
}

// receive hands out what arrives, until the transport fails.
func (c *Client) receive() {
	defer close(c.received)
	for {
		b, err := c.transport.Receive()
		if err != nil {
			if c.Err() == nil {
				c.cancel(err)
				c.changed()
			}
			return
		}
		switch m, err := samad.Parse(b); {
		case err != nil:
		case m.Method == samad.Report:
			c.report(m)
		default:
			c.deliver(m)
		}
	}
}

func (c *Client) deliver(m samad.Message) {
	var reply samad.Message
	c.mu.Lock()
	if t := c.transactions[uint32(m.TID)]; t != nil && m.Method == t.method.Response() && m.Attribute == t.attribute {
		var o *outcome
		if o, reply = t.take(m); o != nil {
			delete(c.transactions, uint32(m.TID))
			select {
			case t.done <- *o:
			default: // other sendings have been answered already
			}
		}
	}
	c.mu.Unlock()
	if reply.RMPP.Type != 0 {
		_ = c.transport.Send(reply.Marshal()) // as good as lost on the way
	}
}

// take adds a packet to the answer. It returns the outcome once there is one,
// and the RMPP packet to send back, if any.
func (t *transaction) take(m samad.Message) (o *outcome, reply samad.Message) {
	a := answer{data: m.Data, stride: m.Stride}
	h := m.RMPP
	switch {
	case h.Flags&samad.Active != 0 && (h.Type == samad.RMPPStop || h.Type == samad.RMPPAbort):
		t.segments, t.data = 0, nil // so that the request is sent again
		return nil, reply
	case m.Status != 0:
		return &outcome{err: m.Status}, reply
	case len(m.Data) > maxAnswer:
		return &outcome{err: errTooLong}, reply
	case t.method != samad.GetTable, len(m.Data) > samad.DataLen: // the transport has put it together
		return &outcome{answer: a}, reply
	case h.Flags&samad.Active == 0 || h.Segment == 0: // the transport has no RMPP
		a.data, a.cut = a.data[:min(len(a.data), intactData)], len(a.data) > intactData
		return &outcome{answer: a}, reply
	case h.Type != samad.RMPPData || h.Segment != t.segments+1:
		return nil, reply
	case h.Flags&samad.Last == 0 && len(m.Data) < samad.DataLen:
		return nil, reply
	}

	if t.segments++; t.segments == 1 {
		t.first, t.windowLast = m, 1
	}
	t.data = append(t.data, m.Payload()...)
	switch {
	case len(t.data) > maxAnswer:
		return &outcome{err: errTooLong}, m.Stop()
	case h.Flags&samad.Last != 0:
		return &outcome{answer: answer{data: t.data, stride: t.first.Stride}}, t.ack()
	case t.segments == t.windowLast:
		reply = t.ack()
	}
	return nil, reply
}
