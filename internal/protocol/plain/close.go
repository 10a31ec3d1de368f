package plain

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var (
	errNoPing = fmt.Errorf("%w: plain TCP has no message that the peer's application would not see",
		errors.ErrUnsupported)
	errNoAcks = fmt.Errorf("%w: this connection does not show what TCP has acknowledged", errors.ErrUnsupported)
)

// Ping fails, because nothing may be added to the bytes on the wire.
func (c *Conn) Ping(context.Context) (time.Duration, error) {
	if err := c.ended(); err != nil {
		return 0, err
	}
	return 0, errNoPing
}

// Flush waits until the peer's TCP has acknowledged what was written.
func (c *Conn) Flush(ctx context.Context) error {
	goal := c.sent.Load()
	var pacer verbs.AckPacer
	for {
		done, err := c.delivered(goal)
		switch {
		case done || (goal == 0 && errors.Is(err, errNoAcks)):
			return nil
		case err != nil:
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pacer.Next()):
		}
	}
}

// delivered reports whether the first goal bytes have reached the peer, or the peer has
// closed. It fails if they never will.
func (c *Conn) delivered(goal int64) (bool, error) {
	sent := c.sent.Load() // it is read first, so that a write in between makes the answer no
	state, err := c.tcpState()
	switch {
	case err != nil:
		return false, bare(err)
	case state.unacked == 0 || sent-state.unacked >= goal:
		return true, nil
	case !state.disconnected:
		return false, c.loss()
	}
	// An empty write finds out why. The reset with which a peer that has closed answers
	// more data gives EPIPE.
	c.writing.Lock()
	defer c.writing.Unlock()
	_, err = c.socket.Write(nil)
	if errno, lost := lossErrno(err); lost {
		c.markLost(errno.Error())
	}
	return c.loss() == nil && errors.Is(err, syscall.EPIPE), c.loss()
}

// CloseRead is as for net.TCPConn.
func (c *Conn) CloseRead() error {
	c.onUnanswered.Store(nil) // io.EOF no longer says anything of the peer
	if half, ok := c.conn.(interface{ CloseRead() error }); ok {
		return c.translate(half.CloseRead())
	}
	return c.Configure(Socket.CloseRead)
}

// CloseWrite is as for net.TCPConn.
func (c *Conn) CloseWrite() error {
	if err := c.ended(); err != nil {
		return err
	}
	c.writeShutdown.Store(true)
	if half, ok := c.conn.(interface{ CloseWrite() error }); ok {
		return c.translate(half.CloseWrite())
	}
	return c.Configure(Socket.CloseWrite)
}

// Close is CloseWith without options.
func (c *Conn) Close() error { return c.CloseWith(closing.Options{}) }

// CloseWith does not wait unless o has a Linger, because the kernel delivers what was
// written even if the process exits.
func (c *Conn) CloseWith(o closing.Options) error {
	if c.closed.Swap(true) {
		return net.ErrClosed
	}
	if o.Linger > 0 {
		if err := c.linger(o.Linger); err != nil {
			c.Abort()
			return closing.MayBeLost(err)
		}
	}
	c.watchdog.stop()
	return bare(c.conn.Close())
}

// linger waits for at most limit until what was written has reached the peer.
func (c *Conn) linger(limit time.Duration) error {
	c.interruptCalls()
	// A write counts its bytes when it ends.
	c.writing.Lock()
	c.writing.Unlock() //nolint:staticcheck // it only waits for that
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	err := c.Flush(ctx)
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return closing.ErrLingerExpired
	case !errors.Is(err, errNoAcks):
		return err
	case c.socket != nil:
		return bare(c.socket.SetLinger(int(limit / time.Second))) // the system does the waiting
	}
	return nil
}

// Abort closes the connection with a reset.
func (c *Conn) Abort() {
	c.closed.Store(true)
	c.watchdog.stop()
	// These fail only if the connection is closed already. The socket is closed before a
	// wrapper, which might otherwise say goodbye to the peer.
	if c.socket != nil {
		_ = c.socket.SetLinger(0)
		_ = c.socket.Close()
	}
	_ = c.conn.Close()
}
