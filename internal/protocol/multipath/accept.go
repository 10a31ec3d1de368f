package multipath

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
)

// A Table holds a listener's connections, so that further paths can join them. The
// zero value is empty.
type Table struct {
	mu    sync.Mutex
	conns map[connID]*Conn

	unconfirmed liveness.Confirmations // it has its own lock
	// rejoins has the addresses of dialers that have lately replaced a path. It has its own lock.
	rejoins    cache.Cache[netip.Addr, struct{}]
	joinsEnded atomic.Bool
}

// EndJoins records that the listener has closed, so that no connection waits for a join.
func (t *Table) EndJoins() { t.joinsEnded.Store(true) }

// An AcceptFunc answers a request with the given extension. If the context has
// already ended, it refuses the request without making a queue pair.
type AcceptFunc func(context.Context, stream.Extension) (*stream.Conn, error)

// Offers reports whether e proposes a multipath connection that this end can accept.
func Offers(e stream.Extension) bool {
	_, ok := parseTerms(e)
	return ok
}

// Accept accepts an offer that came from remote to local, and for which Offers is
// true. It waits until the dialer has joined its paths and confirmed the connection.
//
// The wait fails after cfg.Timeout. A dialer's joins take turns, so that time begins
// afresh whenever a connection that may have been ahead of this one is confirmed.
func (t *Table) Accept(
	ctx context.Context, offer stream.Extension, local, remote netip.AddrPort, accept AcceptFunc, cfg Config,
) (*Conn, error) {
	terms, _ := parseTerms(offer) // Offers has checked it
	c, answer := t.add(terms, offer.Token, cfg)
	waitCtx, endWait := t.unconfirmed.Begin(ctx, remote.Addr(), time.Now(), cfg.Timeout)
	c.mu.Lock()
	c.firstInfo.Local = local
	c.firstInfo.Remote = remote
	first := c.beginJoin(&c.slots[terms.first])
	// This runs apart from the wait. If the first path is cut after the dialer has
	// the answer, the connection goes on without it.
	c.workers.Go(func() { first.finishFirst(accept, answer) })
	err := c.awaitStartMayUnlock(waitCtx)
	c.mu.Unlock()
	endWait(err == nil)
	if err != nil {
		c.Abort()
		return nil, err
	}
	first.await(ctx, c.capToTimeoutFraction(firstPathGrace, 8))
	return c, nil
}

// await waits for the join to finish, for at most limit. The first path's handshake
// was over at the dialer before any other began, so unless that path has been cut
// it is about to finish here too. It is called without Conn.mu.
func (j *Join) await(ctx context.Context, limit time.Duration) {
	select {
	case <-j.done:
	case <-ctx.Done():
	case <-time.After(limit):
	}
}

// finishFirst is Finish for the first subflow, which needs no proof because its
// handshake makes the secret. It takes Conn.mu.
func (j *Join) finishFirst(accept AcceptFunc, answer token) {
	defer close(j.done)
	defer j.cancel()
	st, err := accept(j.ctx, stream.Extension{Kind: kindOpen, Token: answer})
	if err == nil {
		err = j.attach(st, nil)
		if err != nil {
			st.Abort()
		}
		return
	}
	c := j.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	// A device that has been removed may have sent the answer first, in which case
	// the dialer can still join on another path.
	if !c.started && !c.hasSubflow() && j.ctx.Err() == nil && !errors.Is(err, verbs.ErrDeviceRemoved) {
		c.fail(err)
	}
}

// add makes a connection with a unique ID, and lists it until it ends. It takes t.mu.
func (t *Table) add(terms terms, offer token, cfg Config) (c *Conn, answer token) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for {
		answer = answerToken(offer, newEndID(t))
		secret := newSecret(offer, answer)
		id := secret.connID()
		if t.conns[id] != nil {
			continue
		}
		if t.conns == nil {
			t.conns = make(map[connID]*Conn)
		}
		c = newConn(terms, secret, cfg)
		c.table = t
		t.conns[id] = c
		context.AfterFunc(c.ctx, func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			delete(t.conns, id)
		})
		return c, answer
	}
}

// awaitStartMayUnlock waits for the dialer's first frame.
func (c *Conn) awaitStartMayUnlock(ctx context.Context) error {
	stop := c.wakeWhenDone(ctx)
	defer stop()
	for !c.started {
		switch {
		case c.err != nil:
			return fmt.Errorf("this attempt came to nothing: %w", c.err)
		case ctx.Err() != nil:
			return fmt.Errorf("%w: the dialer did not confirm this attempt", verbs.ErrPeerLost)
		}
		c.waitMayUnlock(c.active)
	}
	return nil
}
