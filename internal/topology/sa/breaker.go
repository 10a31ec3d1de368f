package sa

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

// A breaker makes the requests for one kind of record fail at once for a while, after
// the SA has left one unanswered. Each kind has its own, because a hardened SA serves
// paths and drops the queries of the subnet's topology. Client.mu guards it.
type breaker struct {
	// Requests fail with err before until.
	until time.Time
	err   error
	// delay is the length of the latest such period, or zero once the SA has answered.
	delay time.Duration
}

// isTopology reports whether records of a kind only describe the subnet. A path can be
// listed and dialed without them.
func isTopology(kind samad.Attribute) bool {
	return kind != samad.AttrPath && kind != samad.AttrInformInfo
}

func (c *Client) breakerLocked(kind samad.Attribute) *breaker {
	if c.breakers[kind] == nil {
		c.breakers[kind] = new(breaker)
	}
	return c.breakers[kind]
}

// check returns the error with which requests fail now, or nil.
func (b *breaker) check() error {
	if time.Now().Before(b.until) {
		return b.err
	}
	return nil
}

// record takes the error with which a request ended. It starts a backoff if the SA was
// unavailable and none is running.
func (b *breaker) record(err error) {
	switch {
	case !errors.Is(err, ErrUnavailable):
		*b = breaker{}
	case b.check() == nil:
		b.delay = backoff.Next(b.delay, firstBackoff, maxBackoff)
		b.until = time.Now().Add(jitter(b.delay))
		b.err = err
	}
}

// A withheldError is for a kind of topology record that the SA does not give.
type withheldError struct{ kind samad.Attribute }

func (e withheldError) Unwrap() error { return ErrUnavailable }

func (e withheldError) Error() string {
	return fmt.Sprintf("the subnet administrator does not answer %v queries, "+
		"and may keep the topology from hosts that lack its key", e.kind)
}
