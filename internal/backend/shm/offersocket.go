package shm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// maxOffers bounds the process's open offers. Each holds a descriptor, at no cost to
	// whoever asked for it.
	maxOffers = 1024
	// maxCallers bounds the processes that are connected to one offer at once.
	maxCallers = 8
	// staleAfter is the age from which an offer is withdrawn if offers are at their limit. A dialer
	// that has given up cannot say so, since it may never have read the offer.
	staleAfter = 500 * time.Millisecond
)

// openOffers counts the open offers. Each caller beyond an offer's first counts as one more.
var openOffers atomic.Int64

var (
	errTooManyOffers = fmt.Errorf("%w: too many offers of shared memory are open", verbs.ErrBusy)
	errStale         = errors.New("it was withdrawn to make room for others")
)

// staleOffers has a function that withdraws each stale offer, by its *offer.
var staleOffers sync.Map

func withdrawStaleOffers() {
	for _, withdraw := range staleOffers.Range {
		withdraw.(context.CancelCauseFunc)(errStale)
	}
}

// withdrawableLater lets o be withdrawn by cancel once it is stale, until ctx ends.
func withdrawableLater(ctx context.Context, o *offer, cancel context.CancelCauseFunc) *time.Timer {
	return time.AfterFunc(staleAfter, func() {
		staleOffers.Store(o, cancel)
		context.AfterFunc(ctx, func() { staleOffers.Delete(o) })
	})
}

// countOffer adds one to openOffers, unless that is at its limit. With their first callers,
// offers then hold at most half of the process's descriptors.
func countOffer() bool {
	if uint64(openOffers.Add(1)) > min(maxOffers, descriptorLimit()/4) {
		openOffers.Add(-1)
		return false
	}
	return true
}

func (p Provider) openOffer(o *offer) (*socket, error) {
	if !countOffer() {
		withdrawStaleOffers()
		return nil, errTooManyOffers
	}
	sock, err := listenSocket(p.socketName(o))
	if err != nil {
		openOffers.Add(-1)
		if o.inDir {
			err = fmt.Errorf("shm: cannot make a socket in Dir %q: %w", p.config.Dir, err)
		}
		return nil, err
	}
	if o.inDir {
		allowAllUsers := func(name string) error { return os.Chmod(name, 0o666) }
		if err := withSocketFile(p.socketName(o), allowAllUsers); err != nil {
			p.closeOffer(o, sock)
			return nil, err
		}
	}
	return sock, nil
}

func (p Provider) closeOffer(o *offer, sock *socket) {
	p.removeSocket(o)
	sock.close()
	openOffers.Add(-1)
}

// removeSocket removes the file of o's socket. Both ends try, in case the other is killed.
func (p Provider) removeSocket(o *offer) {
	if o.inDir {
		_ = os.Remove(p.socketName(o))
	}
}

// dialOffer connects to o's socket.
func (p Provider) dialOffer(o *offer) (sock *socket, err error) {
	if !o.inDir {
		return dialSocket(p.socketName(o))
	}
	defer p.removeSocket(o)
	err = withSocketFile(p.socketName(o), func(name string) (err error) {
		sock, err = dialSocket(name)
		return err
	})
	return sock, err
}

// A callerCount counts the processes that are connected to one offer.
type callerCount struct {
	mu sync.Mutex
	n  int
}

// add counts one more, and reports whether there was room. There is always room for one.
func (c *callerCount) add() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.n == maxCallers || (c.n > 0 && !countOffer()) {
		return false
	}
	c.n++
	return true
}

func (c *callerCount) done() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.n--
	if c.n > 0 {
		openOffers.Add(-1)
	}
}

// awaitClaim returns the first request that has o's token. Callers are read side by side, so
// that one which stays silent does not hold up the dialer.
//
// sock must stay open until it returns. Otherwise a caller could take the socket's name, be
// shown the token by the dialer, and pass that on here.
func (p Provider) awaitClaim(ctx context.Context, o *offer, sock *socket) (verbs.Request, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer withdrawableLater(ctx, o, cancel).Stop()
	var claim atomic.Pointer[request]
	var count callerCount
	var callers sync.WaitGroup
	for ctx.Err() == nil {
		caller, err := sock.accept(ctx)
		switch {
		case err != nil:
			cancel(err)
		case !count.add():
			caller.close() // if it is the dialer, it can use TCP
		default:
			callers.Go(func() {
				defer count.done()
				r, err := p.readRequest(ctx, o, caller)
				switch {
				case err != nil:
					caller.close()
				case !claim.CompareAndSwap(nil, r):
					r.end()
				}
				if err == nil || errors.Is(err, errDialerLeft) || errors.Is(err, errNoDescriptor) {
					cancel(err)
				}
			})
		}
	}
	callers.Wait()
	if r := claim.Load(); r != nil {
		return r, nil
	}
	return nil, fmt.Errorf("the dialer did not take the offer of shared memory: %w", context.Cause(ctx))
}
