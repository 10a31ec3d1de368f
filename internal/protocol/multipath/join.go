package multipath

import (
	"context"
	"crypto/hmac"
	"fmt"
	"io"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Joins reports whether e asks to add a path to a connection.
func Joins(e stream.Extension) bool { return e.Kind == kindJoin }

// A Join is a request to add a path, whose token the listener has found valid.
type Join struct {
	conn    *Conn
	slot    *slot
	request token
	ctx     context.Context // ends with the connection, or when a later join of the slot begins
	cancel  context.CancelFunc
	done    chan struct{} // closed when this join has finished
	// previousDone is the done channel of the slot's previous join, or nil.
	previousDone chan struct{}
}

// Admit checks a request to join, before any queue pair is made for it. Its only
// error is stream.ErrJoin. If it succeeds, the caller must call Finish.
func (t *Table) Admit(request stream.Extension) (*Join, error) {
	id, index, number := parseJoin(request.Token)
	t.mu.Lock()
	c := t.conns[id]
	t.mu.Unlock()
	if c == nil || index >= len(c.slots) {
		return nil, stream.ErrJoin
	}
	if want := c.secret.joinToken(index, number); !hmac.Equal(want[:], request.Token[:]) {
		return nil, stream.ErrJoin
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	s := &c.slots[index]
	if number <= s.joinNumber || c.err != nil {
		return nil, stream.ErrJoin
	}
	s.joinNumber = number
	c.recordJoin()
	j := c.beginJoin(s)
	j.request = request.Token
	return j, nil
}

// beginJoin cancels any other join of s, so that each slot has at most one.
func (c *Conn) beginJoin(s *slot) *Join {
	j := &Join{conn: c, slot: s, done: make(chan struct{})}
	if s.lastJoin != nil {
		s.lastJoin.cancel()
		j.previousDone = s.lastJoin.done
	}
	j.ctx, j.cancel = context.WithCancel(c.ctx)
	s.lastJoin = j
	return j
}

// Finish accepts the request with a challenge, and adds the path to the connection
// once the dialer has answered that. A valid token is not enough, because somebody
// else may have copied it from the network.
func (j *Join) Finish(ctx context.Context, accept AcceptFunc) error {
	defer close(j.done)
	defer j.cancel()
	stop := context.AfterFunc(ctx, j.cancel)
	defer stop()
	if j.previousDone != nil {
		<-j.previousDone // it is cancelled, but making a queue pair cannot be interrupted
	}
	c := j.conn
	challenge := randomToken()
	st, err := accept(j.ctx, stream.Extension{Kind: kindJoin, Token: challenge})
	if err != nil {
		return err
	}
	dialerProof, listenerProof := c.secret.proofs(j.request, challenge)
	err = expectProof(j.ctx, st, dialerProof, min(c.config.Timeout, maxWait))
	if err == nil {
		err = j.attach(st, listenerProof)
	}
	if err != nil {
		st.Abort()
	}
	return err
}

// attach makes st the slot's subflow, which sends proof first. It takes Conn.mu.
func (j *Join) attach(st nonblockingStream, proof []byte) error {
	c := j.conn
	c.watchProvider(st.Info().Path.Provider)
	c.mu.Lock()
	defer c.mu.Unlock()
	if j.ctx.Err() != nil {
		return stream.ErrJoin
	}
	c.attachMayUnlock(j.slot, st, int64(len(proof)), proof)
	return nil
}

// expectProof reads the first bytes of a stream that is joining, which must be
// want. It blocks, so it is called without Conn.mu.
func expectProof(ctx context.Context, st nonblockingStream, want []byte, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	stop := context.AfterFunc(ctx, st.Abort)
	got := make([]byte, len(want))
	_, err := io.ReadFull(st, got)
	aborted := !stop()
	switch {
	case aborted:
		return fmt.Errorf("%w: no proof of the connection's secret came", verbs.ErrUnreachable)
	case err != nil && err != io.EOF && err != io.ErrUnexpectedEOF:
		return err
	case err != nil || !hmac.Equal(got, want):
		return protocolError("does not know the connection's secret")
	}
	return nil
}
