package shm

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// version is the only version of the formats so far.
const version = 1

// A secret is random, and serves one connection.
type secret [16]byte

func (s secret) equal(other secret) bool { return subtle.ConstantTimeCompare(s[:], other[:]) == 1 }

// A messageKind says what a message of the handshake is.
type messageKind uint8

const (
	messageRequest messageKind = iota + 1
	messageAccept
	messageReject
)

// A message is one half of the handshake on the socket.
type message struct {
	kind messageKind
	// secret is the offer's token in a request, and its proof in an answer.
	secret secret
	verbs.Params
}

const (
	messageHeaderLen = 4 + len(secret{})
	maxHandshakeLen  = messageHeaderLen + maxPrivateData
)

func clampDepth(depth int) int { return min(max(depth, 0), maxReadDepth) }

func (m *message) marshal() []byte {
	b := make([]byte, 0, messageHeaderLen+len(m.PrivateData))
	b = append(b, version, byte(m.kind), byte(clampDepth(m.InitiatorDepth)), byte(clampDepth(m.ResponderDepth)))
	b = append(b, m.secret[:]...)
	return append(b, m.PrivateData...)
}

// parseMessage reads a message, which must have the given secret.
func parseMessage(b []byte, want secret) (message, error) {
	if len(b) < messageHeaderLen || b[0] != version {
		return message{}, violation("a handshake that is not version %d of shared memory's", version)
	}
	m := message{kind: messageKind(b[1]), secret: secret(b[4:])}
	if !m.secret.equal(want) {
		return message{}, violation("a handshake without the offer's secret")
	}
	m.InitiatorDepth, m.ResponderDepth = clampDepth(int(b[2])), clampDepth(int(b[3]))
	m.PrivateData = b[messageHeaderLen:]
	return m, nil
}

// runHandshake runs handshake with a context that also ends after the failure timeout, and
// when q is closed. If the handshake fails, so does q.
func (q *qp) runHandshake(ctx context.Context, handshake func(context.Context) error) error {
	timeout := q.options.Timeout()
	bounded, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	q.setCancel(cancel)
	defer q.setCancel(nil)
	err := errors.Join(q.failure(), ctx.Err())
	if err == nil {
		err = handshake(bounded)
	}
	switch {
	case err == nil:
		return nil
	case q.failed.Load():
		return q.failure()
	case ctx.Err() != nil:
		err = ctx.Err()
	case errors.Is(err, context.DeadlineExceeded):
		err = fmt.Errorf("%w: no answer from the listener within %v", verbs.ErrUnreachable, timeout.Round(time.Millisecond))
	}
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	q.stop(err)
	return err
}

func (q *qp) setCancel(cancel func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.cancelHandshake = cancel
}
