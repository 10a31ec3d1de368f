package probe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	// A latency is the median of up to maxRounds round trips, and of at least
	// minRounds if they take longer than roundsTime.
	minRounds  = 3
	maxRounds  = 15
	roundsTime = 100 * time.Millisecond

	// Transfers double until two of one size last transferTime, or the bytes
	// allowed are spent. The better one counts, since a single one may be long
	// only because it stalled.
	firstTransfer = 64 << 10
	transferTime  = 100 * time.Millisecond
)

// A Client is an open probe.
type Client struct {
	Greeting
	conn  io.ReadWriter
	close func()
}

// Dial opens a probe along path. It tries again after errors that may pass, and
// gives up after o's failure timeout with [verbs.ErrUnreachable], or with the
// listener's refusal if it is busy. The probe lasts no longer than ctx, nor than
// a listener allows.
func Dial(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*Client, error) {
	opening, cancel := context.WithTimeout(ctx, o.Timeout())
	defer cancel()
	s, err := dial(opening, p, path, o)
	if err != nil {
		if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
			err = fmt.Errorf("%w: no answer within %v", verbs.ErrUnreachable, o.Timeout())
		}
		return nil, err
	}
	life, end := context.WithTimeout(ctx, lifetime)
	stop := context.AfterFunc(life, s.Abort)
	c := &Client{conn: s, close: func() {
		stop()
		end()
		s.Abort()
	}}
	if !s.Peer().Probe {
		c.Close()
		return nil, fmt.Errorf("%w: the peer took a probe for a connection", verbs.ErrProtocol)
	}
	if err = s.SetReadDeadline(time.Now().Add(o.Timeout())); err == nil {
		c.Greeting, err = readGreeting(s)
	}
	if err == nil {
		err = s.SetReadDeadline(time.Time{})
	}
	if err != nil {
		c.Close()
		return nil, broken(err)
	}
	return c, nil
}

func dial(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*stream.Conn, error) {
	var earlier error
	for backoff := 2 * time.Millisecond; ; backoff = min(2*backoff, 100*time.Millisecond) {
		s, err := stream.Dial(ctx, p, path, stream.Config{Options: o, Probe: true, Extension: extension()})
		if err != nil && earlier != nil && ctx.Err() != nil {
			return nil, earlier
		}
		if !verbs.Retryable(err) {
			return s, err
		}
		select {
		case <-time.After(backoff + rand.N(backoff)):
			earlier = err
		case <-ctx.Done():
			return nil, err
		}
	}
}

// broken describes a failure after the handshake, when data should have flowed.
func broken(err error) error {
	if errors.Is(err, verbs.ErrProtocol) {
		return err
	}
	return fmt.Errorf("%w: the probe connected, and then failed: %s", verbs.ErrUnreachable, err.Error())
}

// Close ends the probe at once.
func (c *Client) Close() { c.close() }

// ErrRefused means that the listener has spent what it allows for probes.
var ErrRefused = errors.New("the listener allows no more probe traffic for now")

func (c *Client) ask(m message) error {
	if err := m.write(c.conn); err != nil {
		return broken(err)
	}
	return c.expect(m)
}

func (c *Client) expect(m message) error {
	answer, err := readMessage(c.conn)
	switch {
	case err != nil:
		return broken(err)
	case answer.op != m.op || answer.n != m.n:
		return malformed("does not match the request")
	case answer.status != statusOK:
		return ErrRefused
	}
	return nil
}

// Latency returns the median round trip of a small message.
func (c *Client) Latency() (time.Duration, error) {
	// The first one warms both ends up, and is not counted.
	if err := c.ask(message{op: opEcho}); err != nil {
		return 0, err
	}
	var times []time.Duration
	for first := time.Now(); len(times) < maxRounds && (len(times) < minRounds || time.Since(first) < roundsTime); {
		start := time.Now()
		if err := c.ask(message{op: opEcho, n: rand.Uint32()}); err != nil {
			return 0, err
		}
		times = append(times, time.Since(start))
	}
	slices.Sort(times)
	return time.Duration(significant(int64(times[len(times)/2]))), nil
}

// Bandwidth returns the rate of the slower direction.
func (c *Client) Bandwidth() (qos.Rate, error) {
	up, err := c.rate(opUpload)
	if err != nil {
		return 0, err
	}
	down, err := c.rate(opDownload)
	return min(up, down), err
}

func (c *Client) rate(op uint8) (qos.Rate, error) {
	var best float64
	wasLong := false
	for n, left := uint32(firstTransfer), uint32(maxBytes/2); ; {
		took, roundTrip, err := c.timeTransfer(message{op: op, n: n})
		if err != nil {
			return 0, err
		}
		if !wasLong {
			best = 0 // a short transfer may have fitted in a burst
		}
		best = max(best, 8*float64(n)/max(took-roundTrip, took*3/4, time.Microsecond).Seconds())
		long := took >= transferTime+4*roundTrip
		if left -= n; !long {
			n *= 2
		}
		if long && wasLong || n > left {
			return qos.Rate(significant(int64(best))), nil
		}
		wasLong = long
	}
}

// timeTransfer returns the time for a transfer, which includes one round trip.
func (c *Client) timeTransfer(m message) (took, roundTrip time.Duration, err error) {
	start := time.Now()
	if err := c.ask(m); err != nil {
		return 0, 0, err
	}
	roundTrip = time.Since(start)
	move := c.conn.Read
	if m.op == opUpload {
		start, move = time.Now(), c.conn.Write
	}
	if err := transfer(m.n, move); err != nil {
		return 0, 0, broken(err)
	}
	if m.op == opUpload {
		err = c.expect(m)
	}
	return time.Since(start), roundTrip, err
}

// significant keeps three digits of a measurement.
func significant(n int64) int64 {
	scale := int64(1)
	for n/scale >= 1000 {
		scale *= 10
	}
	return (n + scale/2) / scale * scale
}
