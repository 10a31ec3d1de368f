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

// The client's limits.
const (
	// maxInFlight bounds the requests that the SA has yet to answer.
	// maxTopologyInFlight is the part of them that may be for the topology, so that paths
	// are served even if those get no answer.
	// maxPending bounds the distinct requests, including those not yet sent.
	maxInFlight         = 8
	maxTopologyInFlight = 6
	maxPending          = 16384

	// A request is sent up to maxAttempts times. Its timeout doubles each time.
	maxAttempts  = 4
	firstTimeout = 500 * time.Millisecond
	// When a request has used up its attempts, new ones of its kind fail at once for
	// a while. That time doubles from firstBackoff to maxBackoff.
	firstBackoff = time.Second
	maxBackoff   = 30 * time.Second
	// A request for the topology is given up if nothing at all comes for it in
	// topologyWait. That allows for three attempts.
	topologyWait = 2 * time.Second

	// maxAnswer is in bytes, and holds the 16,384 paths of the largest LMC.
	maxAnswer = 2 << 20
	// maxCache bounds the cache, in bytes.
	maxCache = 16 << 20
	// An answer is reused for cacheLifetime, unless a trap comes first. A refusal,
	// or an answer that there is no path, is reused for negativeLifetime.
	cacheLifetime    = time.Minute
	negativeLifetime = time.Second

	// maxPaths bounds the paths listed between two ports. maxPairQueries bounds
	// those that are asked for one by one.
	maxPaths       = 4096
	maxPairQueries = 256
	// maxHops is the most switches on a route.
	maxHops = 64
	// maxRemembered bounds the maps of listings, of ports that are down and of
	// addresses in a subnetState.
	maxRemembered = 4096

	// closeWait is how long Close waits for the SA to end the subscriptions.
	closeWait = time.Second
)

// A Client talks to the SA through one port, and can be asked about any two
// ports of the subnet. It is safe for concurrent use.
type Client struct {
	transport Transport
	// ctx ends with Close, or when the transport fails.
	ctx            context.Context
	cancel         context.CancelCauseFunc
	workers        sync.WaitGroup
	receiveDone    chan struct{} // closed when receiveLoop has returned
	queriesAllowed chan struct{} // closed when queries need not wait for the subscriptions
	trapArrived    chan struct{} // wakes settleLoop
	resubscribe    chan struct{} // wakes subscribeLoop when the subscriptions may have been lost
	closeOnce      func() error

	// A request for the topology takes topologyInFlight, and then inFlight.
	inFlight, topologyInFlight *semaphore.Weighted

	mu sync.Mutex
	exchanges
	cache
	subnetState
	// trapErr says why traps do not arrive, or is nil.
	trapErr error

	// notifyMu is held while watchers are called, and is taken before mu.
	notifyMu sync.Mutex
	watchers map[*func(verbs.Change)]struct{}
}

// New returns a client that owns t, and begins to subscribe to traps.
func New(t Transport) *Client {
	c := &Client{
		transport:        t,
		receiveDone:      make(chan struct{}),
		queriesAllowed:   make(chan struct{}),
		trapArrived:      make(chan struct{}, 1),
		resubscribe:      make(chan struct{}, 1),
		inFlight:         semaphore.NewWeighted(maxInFlight),
		topologyInFlight: semaphore.NewWeighted(maxTopologyInFlight),
		exchanges:        newExchanges(),
		cache:            cache{entries: map[request]*entry{}},
		subnetState: subnetState{
			listings:    map[listingKey]*listing{},
			downSince:   map[netip.Addr]time.Time{},
			portChanges: map[netip.Addr][]verbs.Change{},
			switchGUIDs: map[uint16]uint64{},
		},
		trapErr:  t.Reports(),
		watchers: map[*func(verbs.Change)]struct{}{},
	}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	c.closeOnce = sync.OnceValue(c.shutDown)
	go c.receiveLoop()
	c.workers.Go(c.subscribeLoop)
	c.workers.Go(c.settleLoop)
	return c
}

// Err returns nil while the client works, and then what ended it.
func (c *Client) Err() error { return context.Cause(c.ctx) }

// Close ends pending calls with net.ErrClosed, unsubscribes and closes the
// transport.
func (c *Client) Close() error { return c.closeOnce() }

func (c *Client) shutDown() error {
	c.mu.Lock() // so that no worker starts once Wait has begun
	c.cancel(net.ErrClosed)
	c.mu.Unlock()
	c.workers.Wait()
	c.unsubscribe()
	err := c.transport.Close()
	<-c.receiveDone
	return err
}
