// Package datagram sends messages to peers that are named by IP address and
// port, over unreliable datagram queue pairs and, in connected mode, streams.
//
// A [Table] remembers what service ID resolution (SIDR) has said of each peer,
// and asks again when that is in doubt. Writes drive it: a peer that is not
// written to costs nothing but its entry.
package datagram

import (
	"container/list"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Config configures a Table. It has no defaults beyond those of Options.
type Config struct {
	verbs.Options
	// Network is what the table's addresses call theirs.
	Network string
	// Only, if valid, is the one peer that is listened to. Such a table ends
	// with its socket.
	Only     netip.AddrPort
	MaxPeers int
	// Notify, if not nil, gets the events in order, with no lock held.
	Notify func(Event)

	// The rest is for connected mode.
	Policy                    Policy
	MaxConnections, MaxWindow int
	MaxBackoff, HoldDown      time.Duration
}

// A Policy says whether to connect to peers, and what to do in a shortage.
type Policy uint8

// The policies.
const (
	NeverConnect Policy = iota
	Fail
	Stay
	Recover
)

// A Table is a set of sockets on one port, and what is known of their peers.
type Table struct {
	cfg    Config
	timing timing

	// ctx ends when the table does, with the reason as its cause.
	ctx     context.Context
	end     context.CancelCauseFunc
	running sync.WaitGroup

	inbox          chan *message
	sent, received atomic.Int64
	gate

	// Back ends take mu under their own locks, so its holder never calls them.
	mu      sync.Mutex
	closed  bool
	unbound chan struct{} // made by Close, and closed once the port is free
	sockets []*Socket
	// peers has an entry for each socket through which a peer is spoken to.
	peers   map[netip.AddrPort][]*peer
	senders map[sender]*peer
	hosts   map[netip.Addr]*host
	// strangers have only introduced themselves. Both lists hold peers, the most
	// recently used first. A peer that is not probed is in neither.
	strangers, regulars list.List
	links               map[*link]struct{}
	counters            Counters
	events              []Event
	notifying           bool
}

// timing divides the failure timeout.
type timing struct {
	// quiet is how long writes go unanswered before a probe, or negative for
	// ever, and patience how long a probe goes unanswered before the peer is lost.
	quiet, patience time.Duration
	// step is the first wait between requests, and how long a write is held back
	// for an answer that is expected. The wait doubles, up to longStep.
	step, longStep time.Duration
}

func newTiming(o verbs.Options) timing {
	timeout := o.Timeout()
	t := timing{quiet: min(o.Timers.Derive(timeout).Keepalive, timeout/2), step: timeout / 32, longStep: timeout / 8}
	// The margin is for the gaps between writes.
	t.patience = o.Timers.Patience(timeout) - timeout/16
	if set := o.Timers.CM.ResponseTimeout; set > 0 {
		t.step, t.longStep = set, max(set, t.longStep)
	}
	return t
}

// New returns a table with no sockets.
func New(cfg Config) *Table {
	t := &Table{
		cfg: cfg, timing: newTiming(cfg.Options), inbox: make(chan *message, inboxDepth),
		peers: make(map[netip.AddrPort][]*peer), senders: make(map[sender]*peer),
		hosts: make(map[netip.Addr]*host), links: make(map[*link]struct{}),
	}
	t.ctx, t.end = context.WithCancelCause(context.Background())
	t.initGate()
	return t
}

// Err returns why the table has ended, or nil.
func (t *Table) Err() error {
	if t.ctx.Err() == nil {
		return nil
	}
	return context.Cause(t.ctx)
}

// Close ends pending calls, sees what connections have taken to their peers, and
// then calls unbind, which must close the sockets and wait for their Serve. A second
// Close waits for that too.
func (t *Table) Close(unbind func()) error {
	t.mu.Lock()
	if t.closed {
		t.mu.Unlock()
		<-t.unbound
		return net.ErrClosed
	}
	t.closed, t.unbound = true, make(chan struct{})
	t.end(net.ErrClosed)
	for _, entries := range t.peers {
		for _, p := range entries {
			p.stopRecovery()
		}
	}
	links := make([]*link, 0, len(t.links))
	for l := range t.links {
		links = append(links, l)
	}
	t.mu.Unlock()
	t.shutGate()

	errs := make([]error, len(links))
	var closing sync.WaitGroup
	for i, l := range links {
		closing.Go(func() { errs[i] = l.closeWithin(t.cfg.Timeout()) })
	}
	closing.Wait()
	unbind()
	close(t.unbound)
	t.running.Wait()
	return errors.Join(errs...)
}

// A task is work in the background that a peer's writers may be waiting for.
type task struct {
	cancel context.CancelFunc
	done   chan struct{}
}

// start runs a task. The table is locked, and has not been closed.
func (t *Table) start(run func(context.Context, *task)) *task {
	ctx, cancel := context.WithCancel(t.ctx)
	k := &task{cancel: cancel, done: make(chan struct{})}
	t.running.Go(func() {
		defer close(k.done)
		defer cancel()
		run(ctx, k)
	})
	return k
}

// abandon cancels the task at *k, if there is one. It then changes nothing more.
func abandon(k **task) {
	if *k != nil {
		(*k).cancel()
		*k = nil
	}
}
