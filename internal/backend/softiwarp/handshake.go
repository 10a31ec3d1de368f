package softiwarp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A negotiated holds the outcome of the MPA handshake.
type negotiated struct {
	useCRC bool
	// ord and ird are this end's outbound and inbound Read depths.
	ord, ird int
	// ordAssumed means that the peer has not said how many Reads it serves.
	ordAssumed bool
	// maybeSIW means that nothing in the handshake rules out that the peer is siw.
	maybeSIW bool
	// initiator means that this end dialed. answersNotices means that the Reply has
	// then promised a hello.
	initiator, answersNotices bool
	// These fields are from the initiator's SYN, at the responder.
	peerClass qos.Class
	synClock  tcpClock
	// mayHideProxy means that the responder's addresses are a wrapper's, and so can match
	// the initiator's although a proxy stands between.
	mayHideProxy bool
}

// readHandshake reads a Request or a Reply, and nothing that follows it.
func readHandshake(r io.Reader, reply bool) (mpa.Handshake, error) {
	b := make([]byte, 0, 96)
	for {
		size, err := mpa.HandshakeLen(b, reply)
		if err != nil {
			return mpa.Handshake{}, err
		}
		if len(b) == size {
			return mpa.ParseHandshake(b, reply)
		}
		b = slices.Grow(b, size-len(b))
		n, err := r.Read(b[len(b):size])
		if n == 0 && err != nil {
			return mpa.Handshake{}, err
		}
		b = b[:len(b)+n]
	}
}

// paramsOf returns the peer's parameters from its handshake. A handshake without
// an ORD and IRD sets no limit of its own.
func paramsOf(h mpa.Handshake) verbs.Params {
	p := verbs.Params{PrivateData: h.PrivateData, InitiatorDepth: maxReadDepth, ResponderDepth: maxReadDepth}
	if h.Enhanced {
		p.InitiatorDepth = min(int(h.ORD), maxReadDepth)
		p.ResponderDepth = min(int(h.IRD), maxReadDepth)
	}
	return p
}

func clampDepth(n int) int { return min(max(n, 0), maxReadDepth) }

// runHandshake calls handshake with a context that also ends after the failure
// timeout, which congestion extends, or when q is closed. If the handshake fails, so does q.
func (q *qp) runHandshake(ctx context.Context, handshake func(context.Context) error) error {
	timeout := q.options.Timeout()
	bounded, cancel := liveness.WithHandshakeDeadline(ctx, q.path.Remote.Addr(), time.Now(), timeout)
	defer cancel()
	q.mu.Lock()
	err := q.cause
	if err == nil && q.cancelHandshake != nil {
		q.mu.Unlock()
		return errors.New("the queue pair has been used for a handshake already")
	}
	q.cancelHandshake = cancel
	q.mu.Unlock()
	defer func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.cancelHandshake = func() {} // cancel would keep ctx and its values for as long as q lives
	}()
	if err == nil {
		err = handshake(bounded)
	}
	if err == nil {
		return nil
	}
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded) {
		// net.Dialer's own timer may fire just before the context's.
		<-bounded.Done()
	}
	switch {
	case q.failed.Load():
		err = q.failure()
	case ctx.Err() != nil:
		err = ctx.Err()
	case bounded.Err() != nil:
		err = fmt.Errorf("%w: no answer to %s within %v", verbs.ErrUnreachable, q.handshakeStep, timeout)
	}
	q.fail(err)
	q.release()
	return err
}

// interruptible runs f, and ends its reads and writes on c when ctx ends.
func interruptible(ctx context.Context, c halfCloser, f func() error) error {
	// Setting a deadline fails only if c is closed, which ends them too.
	stop := context.AfterFunc(ctx, func() { _ = c.SetDeadline(time.Unix(1, 0)) })
	err := f()
	interrupted := !stop()
	if interrupted {
		return ctx.Err()
	}
	return err
}

// A halfCloser is a socket or a tcpConn.
type halfCloser interface {
	io.ReadWriteCloser
	CloseWrite() error
	SetDeadline(time.Time) error
}

// sendAndClose sends a last message. It closes c when the peer has closed its end,
// or after wait. Closing with unread input would send a reset, which may overtake
// the message.
func sendAndClose(c halfCloser, message []byte, wait time.Duration) error {
	defer c.Close()
	// The socket has room for the message. A short deadline would only lose it if this
	// goroutine were kept from running.
	const writeWait = 10 * time.Second
	if err := c.SetDeadline(time.Now().Add(max(wait, writeWait))); err != nil {
		return err
	}
	if _, err := c.Write(message); err != nil {
		return err
	}
	if err := c.CloseWrite(); err != nil {
		return err
	}
	if err := c.SetDeadline(time.Now().Add(wait)); err != nil {
		return err
	}
	_, _ = io.Copy(io.Discard, c) // an error only ends the wait
	return nil
}
