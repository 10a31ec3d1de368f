package transfer

import (
	"context"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/base/eventqueue"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A Dialer finds owners and connects to them.
type Dialer interface {
	// Paths chooses the paths to an owner.
	Paths(ctx context.Context, to Target) ([]provider.Path, error)
	// DialStream opens a stream over all of paths. It calls changed when one of them changes state.
	DialStream(ctx context.Context, to Target, paths []provider.Path, changed func()) (Stream, error)
	// DialRail calls open for path, in its turn and again after transient errors.
	DialRail(ctx context.Context, path provider.Path, open OpenFunc) (verbs.QP, error)
}

// An OpenFunc tries once to connect along path.
type OpenFunc = func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (verbs.QP, error)

// A Config describes a node.
type Config struct {
	// Providers are those on whose devices pools are registered.
	Providers []verbs.Provider
	Options   verbs.Options
	Dialer    Dialer
	// Notify, if not nil, is called for each change of a rail, in order and with no lock held.
	Notify func(RailStatus)
}

// A Node lends its pools to other nodes, and moves blocks to and from theirs.
type Node struct {
	config Config
	events *eventqueue.Queue[RailStatus] // nil without Config.Notify

	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	workers sync.WaitGroup
	done    chan struct{} // is closed when Close returns

	devices devices
	owner   owner

	// queued counts the blocks of the unfinished transfers.
	queued atomic.Int64
	// spare holds transfers for reuse.
	spare sync.Pool

	mu sync.Mutex
	// peers has the peer that takes new transfers to each owner, and allPeers also those that it
	// has replaced.
	peers    map[Target]*peer
	allPeers map[*peer]struct{}
	closed   bool
}

// New returns a node with no pool. The caller passes it streams and requests until it calls Close.
func New(cfg Config) *Node {
	n := &Node{config: cfg, peers: make(map[Target]*peer), allPeers: make(map[*peer]struct{})}
	n.done = make(chan struct{})
	n.ctx, n.cancel = context.WithCancel(context.Background())
	if cfg.Notify != nil {
		n.events = eventqueue.New(cfg.Notify, maxEvents, eventqueue.DropOldest)
	}
	n.owner.init(n)
	n.devices.start(n)
	return n
}

// Close closes the pools, ends every session, and waits for the node's goroutines. A second Close
// fails, but it too returns only then.
func (n *Node) Close() error {
	n.mu.Lock()
	again := n.closed
	n.closed = true
	n.mu.Unlock()
	if again {
		<-n.done
		return net.ErrClosed
	}
	defer close(n.done)
	err := closePools(n, n.devices.refuseNewPools())
	n.owner.close()
	for _, p := range n.listPeers() {
		p.close(net.ErrClosed)
	}
	n.cancel()
	n.workers.Wait()
	n.devices.close()
	return err
}

func (n *Node) listPeers() []*peer {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Collect(maps.Keys(n.allPeers))
}

// submit gives t to the peer for its ticket's owner, which it makes if there is none.
func (n *Node) submit(t *transfer, ticket *Ticket) (*peer, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return nil, net.ErrClosed
	}
	if p := n.peers[ticket.Target]; p != nil && p.submit(t, ticket.secret) {
		return p, nil
	}
	if len(n.allPeers) >= maxPeers {
		return nil, overLimit("owners in use", maxPeers)
	}
	p := n.addPeerLocked(ticket.Target)
	p.submit(t, ticket.secret) // a new peer cannot refuse
	n.workers.Go(func() { p.run(nil) })
	return p, nil
}

func (n *Node) addPeerLocked(to Target) *peer {
	p := newPeer(n, to)
	n.peers[to] = p
	n.allPeers[p] = struct{}{}
	return p
}

// replace makes new transfers go over paths, in place of those of old.
func (n *Node) replace(old *peer, paths []provider.Path) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed || n.peers[old.target] != old {
		return
	}
	p := n.addPeerLocked(old.target)
	n.workers.Go(func() { p.run(paths) })
	old.retire()
}

// forget removes a peer that has ended.
func (n *Node) forget(p *peer) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.allPeers, p)
	if n.peers[p.target] == p {
		delete(n.peers, p.target)
	}
}
