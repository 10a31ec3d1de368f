package multipath

import (
	"context"
	"crypto/hmac"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Table holds a listener's connections, for paths to join. The zero value is
// empty.
type Table struct {
	mu    sync.Mutex
	conns map[id]*Conn
}

// An AcceptFunc answers a request with the given extension. If the context has
// ended already, it refuses the request without making a queue pair.
type AcceptFunc func(context.Context, stream.Extension) (*stream.Conn, error)

// Offers reports whether e proposes a connection that this end can take up.
func Offers(e stream.Extension) bool {
	_, ok := parseTerms(e)
	return ok
}

// Joins reports whether e asks to add a path to a connection.
func Joins(e stream.Extension) bool { return e.Kind == kindJoin }

// Accept takes up an offer that came from remote to local, and waits, for at most
// cfg.Timeout, until the dialer has joined its paths and confirmed the connection.
func (t *Table) Accept(ctx context.Context, offer stream.Extension, local, remote netip.AddrPort, accept AcceptFunc, cfg Config) (*Conn, error) {
	terms, _ := parseTerms(offer) // the caller has asked Offers
	c, answer := t.add(terms, offer.Token, cfg)
	c.mu.Lock()
	c.opened.Local, c.opened.Remote = local, remote
	first := c.beginJoin(&c.slots[terms.first])
	// The connection goes on without this path, if that is cut once the dialer has
	// the answer.
	c.workers.Go(func() { first.open(accept, answer) })
	err := c.awaitStart(ctx)
	c.mu.Unlock()
	if err != nil {
		c.Abort()
		return nil, err
	}
	return c, nil
}

// open is Finish for the first path, which has nothing to prove.
func (j *Join) open(accept AcceptFunc, answer token) {
	defer close(j.done)
	defer j.cancel()
	s, err := accept(j.ctx, stream.Extension{Kind: kindOpen, Token: answer})
	if err == nil {
		if j.attach(s, nil) != nil {
			s.Abort()
		}
		return
	}
	c := j.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	// The dialer may have the answer though the device has gone since.
	if !c.started && c.alone() && j.ctx.Err() == nil && !errors.Is(err, verbs.ErrDeviceRemoved) {
		c.fail(err)
	}
}

// add makes a connection with an id of its own, which is listed until it ends.
func (t *Table) add(terms terms, offer token, cfg Config) (c *Conn, answer token) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for {
		answer = randomToken()
		answer[0] = version
		secret := newSecret(offer, answer)
		key := secret.id()
		if t.conns[key] != nil {
			continue
		}
		if t.conns == nil {
			t.conns = make(map[id]*Conn)
		}
		c = newConn(terms, secret, cfg)
		t.conns[key] = c
		context.AfterFunc(c.ctx, func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			delete(t.conns, key)
		})
		return c, answer
	}
}

func (c *Conn) awaitStart(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, c.config.Timeout)
	defer cancel()
	defer c.wakeWhen(ctx)()
	for ; !c.started; c.wait(c.active) {
		switch {
		case c.err != nil:
			return fmt.Errorf("this attempt came to nothing: %w", c.err)
		case ctx.Err() != nil:
			return fmt.Errorf("%w: the dialer did not confirm this attempt", verbs.ErrPeerLost)
		}
	}
	return nil
}

// A Join is a request for a further path that has shown a valid token.
type Join struct {
	conn    *Conn
	slot    *slot
	request token
	ctx     context.Context // ends with the connection, or a later join of the slot
	cancel  context.CancelFunc
	// earlier, if not nil, is the done of the join that this one displaced.
	earlier, done chan struct{}
}

// Admit checks a request to join, which costs it no queue pair, and fails with
// stream.ErrJoin. The caller must go on to Finish.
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
	if number <= s.joins || c.err != nil {
		return nil, stream.ErrJoin
	}
	j := c.beginJoin(s)
	s.joins, j.request = number, request.Token
	return j, nil
}

// beginJoin ends any other join of s, so that each path has at most one.
func (c *Conn) beginJoin(s *slot) *Join {
	j := &Join{conn: c, slot: s, done: make(chan struct{})}
	if s.joining != nil {
		s.joining.cancel()
		j.earlier = s.joining.done
	}
	j.ctx, j.cancel = context.WithCancel(c.ctx)
	s.joining = j
	return j
}

// Finish answers the request, and gives the path to the connection once the dialer
// has answered a challenge: a token may have been taken on its way.
func (j *Join) Finish(ctx context.Context, accept AcceptFunc) error {
	defer close(j.done)
	defer j.cancel()
	defer context.AfterFunc(ctx, j.cancel)()
	if j.earlier != nil {
		<-j.earlier // making a queue pair cannot be interrupted
	}
	c, challenge := j.conn, randomToken()
	s, err := accept(j.ctx, stream.Extension{Kind: kindJoin, Token: challenge})
	if err != nil {
		return err
	}
	theirs, ours := c.secret.proofs(j.request, challenge)
	if err = expectProof(j.ctx, s, theirs, c.config.Timeout); err == nil {
		err = j.attach(s, ours)
	}
	if err != nil {
		s.Abort()
	}
	return err
}

func (j *Join) attach(l link, proof []byte) error {
	c := j.conn
	c.watch(l.Info().Path.Provider)
	c.mu.Lock()
	defer c.mu.Unlock()
	if j.ctx.Err() != nil {
		return stream.ErrJoin
	}
	c.attach(j.slot, l, int64(len(proof)), proof)
	return nil
}
