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
	// A latency is the median of maxRounds round trips. Once they have taken
	// roundsTime, minRounds are enough.
	minRounds  = 3
	maxRounds  = 15
	roundsTime = 100 * time.Millisecond

	// The size of a transfer starts at firstTransfer. It doubles until two of one
	// size each last transferTime, or until the probe's byte limit is reached. The
	// faster of the two counts, because a single one may be long only because it
	// stalled.
	firstTransfer = 64 << 10
	transferTime  = 100 * time.Millisecond
)

// ErrRefused means that the listener has reached its limit on probe traffic.
var ErrRefused = errors.New("the listener allows no more probe traffic for now")

// A Client is an open probe.
type Client struct {
	Greeting
	conn  io.ReadWriter
	close func()
}

// Connect makes one attempt at a probe's handshake along path. The caller passes
// the stream to [NewClient].
func Connect(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*stream.Conn, error) {
	return stream.Dial(ctx, p, path, stream.Config{Options: o, Probe: true, Extension: extension()})
}

// NewClient takes over s, and waits at most timeout for the listener's greeting.
// The probe ends when ctx does, or when it has lasted as long as a listener allows.
func NewClient(ctx context.Context, s *stream.Conn, timeout time.Duration) (*Client, error) {
	ctx, cancel := context.WithTimeout(ctx, lifetime)
	stopAbort := context.AfterFunc(ctx, s.Abort)
	c := &Client{conn: s}
	c.close = func() {
		stopAbort()
		cancel()
		s.Abort()
	}
	if !s.Peer().Probe {
		c.Close()
		return nil, fmt.Errorf("%w: the peer took a probe for a connection", verbs.ErrProtocol)
	}
	greeting, err := awaitGreeting(s, timeout)
	if err != nil {
		c.Close()
		return nil, failedAfterHandshake(err)
	}
	c.Greeting = greeting
	return c, nil
}

func awaitGreeting(s *stream.Conn, timeout time.Duration) (Greeting, error) {
	if err := s.SetReadDeadline(time.Now().Add(timeout)); err != nil {
		return Greeting{}, err
	}
	greeting, err := readGreeting(s)
	if err != nil {
		return Greeting{}, err
	}
	return greeting, s.SetReadDeadline(time.Time{})
}

// failedAfterHandshake reports a path that connects but carries no data as
// unreachable. It leaves a protocol error as it is, since that shows an answer.
func failedAfterHandshake(err error) error {
	if errors.Is(err, verbs.ErrProtocol) {
		return err
	}
	return fmt.Errorf("%w: the probe connected, and then failed: %s", verbs.ErrUnreachable, err.Error())
}

// Close ends the probe at once.
func (c *Client) Close() { c.close() }

// request sends m and waits for its answer.
func (c *Client) request(m message) error {
	if err := m.write(c.conn); err != nil {
		return failedAfterHandshake(err)
	}
	return c.readAnswer(m)
}

// readAnswer reads a message, and checks that it grants the request m.
func (c *Client) readAnswer(m message) error {
	answer, err := readMessage(c.conn)
	switch {
	case err != nil:
		return failedAfterHandshake(err)
	case answer.op != m.op || answer.n != m.n:
		return malformed("does not match the request")
	case answer.status != statusOK:
		return ErrRefused
	}
	return nil
}

// Latency returns the median round trip of a small message.
func (c *Client) Latency() (time.Duration, error) {
	// The first round trip warms up both ends, and is not counted.
	if err := c.request(message{op: opEcho}); err != nil {
		return 0, err
	}
	var times []time.Duration
	began := time.Now()
	for len(times) < maxRounds {
		if len(times) >= minRounds && time.Since(began) >= roundsTime {
			break
		}
		start := time.Now()
		if err := c.request(message{op: opEcho, n: rand.Uint32()}); err != nil {
			return 0, err
		}
		times = append(times, time.Since(start))
	}
	slices.Sort(times)
	median := times[len(times)/2]
	return time.Duration(significant(int64(median))), nil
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

// rate measures one direction, with at most half of the probe's byte limit.
func (c *Client) rate(op uint8) (qos.Rate, error) {
	size := uint32(firstTransfer)
	bytesLeft := uint32(maxBytes / 2)
	var bestBitsPerSecond float64
	previousWasLong := false
	for {
		took, roundTrip, err := c.timeTransfer(message{op: op, n: size})
		if err != nil {
			return 0, err
		}
		if !previousWasLong {
			bestBitsPerSecond = 0 // a short transfer may have fitted in one burst, and seemed too fast
		}
		sending := sendingTime(took, roundTrip)
		bestBitsPerSecond = max(bestBitsPerSecond, 8*float64(size)/sending.Seconds())

		bytesLeft -= size
		long := took >= transferTime+4*roundTrip
		if !long {
			size *= 2
		}
		if (long && previousWasLong) || size > bytesLeft {
			return qos.Rate(significant(int64(bestBitsPerSecond))), nil
		}
		previousWasLong = long
	}
}

// timeTransfer returns the time that a transfer took, which includes one round trip.
func (c *Client) timeTransfer(m message) (took, roundTrip time.Duration, err error) {
	start := time.Now()
	if err := c.request(m); err != nil {
		return 0, 0, err
	}
	roundTrip = time.Since(start)
	move := c.conn.Read
	if m.op == opUpload {
		// An upload's round trip comes at its end, when the listener confirms it.
		start = time.Now()
		move = c.conn.Write
	}
	if err := transfer(m.n, move); err != nil {
		return 0, 0, failedAfterHandshake(err)
	}
	if m.op == opUpload {
		err = c.readAnswer(m)
	}
	return time.Since(start), roundTrip, err
}

// significant rounds a measurement to three significant digits.
func significant(n int64) int64 {
	scale := int64(1)
	for n/scale >= 1000 {
		scale *= 10
	}
	return (n + scale/2) / scale * scale
}
