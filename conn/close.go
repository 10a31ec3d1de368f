package conn

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
)

// ErrUnproven means that Close returned before the peer had acknowledged what was written,
// because it had interrupted another call. Delivery goes on in the background,
// for as long as the process runs: see [WaitForCloses].
var ErrUnproven = closing.ErrUnproven

// closeState is the part of a Conn that decides how it closes.
type closeState struct {
	mu sync.Mutex
	// linger is what SetLinger was given, if hasLinger is set.
	linger        time.Duration
	hasLinger     bool
	writeDeadline time.Time
	// closed means that Close or Abort has been called, and succeeded that Close has
	// returned nil.
	closed, succeeded bool
}

func (s *closeState) isClosed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.closed
}

func (s *closeState) setWriteDeadline(t time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.writeDeadline = t
}

// Close ends the stream and unblocks other calls. It returns nil once everything
// that Write accepted has reached the peer, so that the process may exit, or once
// the peer has closed too. An idle connection therefore closes at once.
//
// Otherwise Close waits for as long as the peer keeps taking data, and fails after the
// failure timeout without progress. It ignores deadlines. But if it interrupts a Read or
// a Write, as timeouts in net/http do, it waits for a silent peer only briefly, and then
// returns [ErrUnproven]. [Conn.SetLinger] changes all this.
//
// A plain connection does not wait, since the kernel delivers its data even if the process
// exits. A result of nil then proves no more than it does in package net.
func (c *Conn) Close() error {
	defer c.forget()
	s := &c.closing
	s.mu.Lock()
	wasClosed, discards := s.closed, s.hasLinger && s.linger == 0
	options := closing.Options{
		DeadlineExpired: !s.writeDeadline.IsZero() && !s.writeDeadline.After(time.Now()),
		Patient:         s.hasLinger,
		Linger:          s.linger,
	}
	s.closed = true
	s.mu.Unlock()

	var err error
	switch {
	case wasClosed:
		err = net.ErrClosed
	case discards:
		err = c.discard()
	default:
		err = c.transport.CloseWith(options)
	}
	if err == nil {
		s.mu.Lock()
		s.succeeded = true
		s.mu.Unlock()
	}
	return c.opError("close", err)
}

var errLingerZero = errors.New("the peer had not acknowledged it, and SetLinger(0) discards that")

// discard aborts the stream, and returns an error if that may have lost data.
func (c *Conn) discard() error {
	expired, cancel := context.WithCancel(context.Background())
	cancel()
	err := c.transport.Flush(expired)
	c.transport.Abort()
	switch {
	case err == nil:
		return nil
	case errors.Is(err, context.Canceled):
		return closing.MayBeLost(errLingerZero)
	}
	return closing.MayBeLost(err)
}

// Abort closes the connection at once and discards undelivered data, also if Close is
// waiting for it or has left it to the background. Another rdmaconn peer gets
// [ErrPeerLost] instead of [io.EOF], so it cannot mistake a truncated stream for a
// complete one. Abort does nothing once Close has returned nil.
func (c *Conn) Abort() {
	s := &c.closing
	s.mu.Lock()
	succeeded := s.succeeded
	s.closed = true
	s.mu.Unlock()
	if !succeeded {
		c.transport.Abort()
		c.forget()
	}
}

// forget removes a closed connection from the process's open ones.
func (c *Conn) forget() {
	c.cleanup.Stop()
	process.remove(c.record)
}

// SetLinger sets what Close does with data that the peer has not acknowledged, as the
// method of [net.TCPConn] does on Linux.
//
// If sec < 0, which is the default, it waits as described at [Conn.Close].
//
// If sec == 0, Close is like [Conn.Abort], and fails if there is such data.
//
// If sec > 0, Close waits for at most sec seconds, even if it interrupts another call.
// It then discards what is left, and fails.
func (c *Conn) SetLinger(sec int) error {
	s := &c.closing
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return opError("set", c.network, c.local, c.remote, net.ErrClosed)
	}
	s.hasLinger = sec >= 0
	s.linger = time.Duration(min(max(sec, 0), math.MaxInt32)) * time.Second
	return nil
}

// Flush returns nil once everything that Write has accepted has reached the peer, whose
// application need not have read it, or once the peer has closed. Writes are sent without
// it. If ctx ends first, the error matches that of ctx, and the connection carries on.
//
// Between an iWARP adapter and a peer written in C, Flush can fail with
// [errors.ErrUnsupported], as [Conn.Ping] does. On a plain connection it waits for TCP's
// acks, which it can see only on Linux.
func (c *Conn) Flush(ctx context.Context) error {
	if c.closing.isClosed() {
		return c.opError("flush", net.ErrClosed)
	}
	err := c.transport.Flush(ctx)
	if err != nil && err == ctx.Err() {
		err = &dial.ContextError{Err: err}
	}
	return c.opError("flush", err)
}

// WaitForCloses returns once no connection of the process is closing, in the background
// or in a call of Close. Call it before the process exits. It fails only if ctx ends
// first. A close gives up after the failure timeout without progress, which
// [ProcessStats.AbandonedCloses] counts.
func WaitForCloses(ctx context.Context) error {
	if err := closing.Wait(ctx); err != nil {
		return fmt.Errorf("connections are still closing: %w", err)
	}
	return nil
}
