// Package sa is a client of InfiniBand's subnet administrator (SA). It finds
// the paths between two ports, traces their routes, and follows the subnet's
// changes.
//
// One SA serves a whole subnet, so the client asks for single records where it
// can, shares and caches the answers, and backs off when the SA is slow.
package sa

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The client's limits. Waits vary at random by a quarter either way, so that the
// hosts of a subnet do not act in step.
const (
	// maxInFlight bounds the requests that the SA has yet to answer, and
	// maxPending the different ones that wait for a turn.
	maxInFlight = 8
	maxPending  = 16384

	// A request is sent up to attempts times, and each wait doubles.
	attempts  = 4
	firstWait = 500 * time.Millisecond
	// Once a request has failed so, all fail at once for a time that doubles
	// from firstRest to maxRest.
	firstRest = time.Second
	maxRest   = 30 * time.Second

	// maxAnswer is in bytes, and holds the 16,384 paths of the largest LMC.
	maxAnswer = 2 << 20
	// maxCache is in bytes too.
	maxCache = 16 << 20
	// An answer is reused for lifetime, unless a trap comes first. A refusal, or
	// word that there is no path, is reused for briefLifetime.
	lifetime      = time.Minute
	briefLifetime = time.Second

	// maxPaths bounds the paths listed between two ports, and maxPairQueries
	// those that are asked for one by one.
	maxPaths       = 4096
	maxPairQueries = 256
	// maxHops is the most switches on a route.
	maxHops = 64
	// maxRemembered bounds each kind of thing that is remembered about ports.
	maxRemembered = 4096

	// closeWait is how long Close waits for the SA to end the subscriptions.
	closeWait = time.Second
)

// A Transport carries MADs between one port and the SA.
type Transport interface {
	// Send sends one MAD, which it may keep. It is called concurrently, and does
	// not wait for the network.
	Send(mad []byte) error
	// Receive waits for a MAD, or for a multi-packet answer that has already
	// been put together. An error is final.
	Receive() ([]byte, error)
	// Reports returns nil if the SA's Reports can arrive, or else the reason.
	Reports() error
	// Close makes Receive fail.
	Close() error
}

// A Client talks to the SA through one port, and can be asked about any two
// ports of the subnet. It is safe for concurrent use.
type Client struct {
	transport Transport
	// ctx ends with Close, or when the transport fails.
	ctx      context.Context
	cancel   context.CancelCauseFunc
	workers  sync.WaitGroup
	received chan struct{} // closed when nothing more will arrive
	ready    chan struct{} // closed when queries need not wait for the subscriptions
	trapped  chan struct{} // wakes follow
	doubted  chan struct{} // wakes maintain
	slots    *semaphore.Weighted
	close    func() error

	mu sync.Mutex
	exchanges
	cache
	knowledge
	subscriptions

	// notifyMu is held while watchers are called, and is taken before mu.
	notifyMu sync.Mutex
	watchers map[*func(verbs.Change)]struct{}
}

// New returns a client that owns t, and begins to subscribe to traps.
func New(t Transport) *Client {
	c := &Client{
		transport: t,
		received:  make(chan struct{}),
		ready:     make(chan struct{}),
		trapped:   make(chan struct{}, 1),
		doubted:   make(chan struct{}, 1),
		slots:     semaphore.NewWeighted(maxInFlight),
		exchanges: newExchanges(),
		cache:     cache{entries: map[request]*entry{}},
		knowledge: knowledge{
			listings: map[listingKey]*listing{},
			down:     map[netip.Addr]time.Time{},
			names:    map[netip.Addr][]verbs.Change{},
			switches: map[uint16]uint64{},
		},
		subscriptions: subscriptions{deaf: t.Reports()},
		watchers:      map[*func(verbs.Change)]struct{}{},
	}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	c.close = sync.OnceValue(c.shutDown)
	go c.receive()
	c.workers.Go(c.maintain)
	c.workers.Go(c.follow)
	return c
}

// Err returns nil while the client works, and then what ended it.
func (c *Client) Err() error { return context.Cause(c.ctx) }

// Close ends pending calls with net.ErrClosed, unsubscribes and closes the
// transport.
func (c *Client) Close() error { return c.close() }

func (c *Client) shutDown() error {
	c.mu.Lock() // so that no worker starts once Wait has begun
	c.cancel(net.ErrClosed)
	c.mu.Unlock()
	c.workers.Wait()
	c.unsubscribe()
	err := c.transport.Close()
	<-c.received
	return err
}
