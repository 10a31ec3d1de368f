package datagram

import (
	"container/list"
	"context"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/base/eventqueue"
)

// A Table is a set of sockets on one port, and what is known of their peers. It is
// safe for concurrent use.
type Table struct {
	cfg    Config
	timing timing

	// ctx ends when the table does, with the reason as its cause.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// running counts the goroutines of tasks and links, for which Close waits.
	running sync.WaitGroup

	// inbox holds the messages that goroutines other than a reader have received.
	inbox          chan message
	sent, received atomic.Int64
	// reading and writing count the calls of Read and Write in progress.
	reading, writing atomic.Int32
	gate             gate

	// mu guards the fields below, and all peers.
	mu      sync.Mutex
	closed  bool
	unbound chan struct{} // made by Close, and closed once the port is free
	// Probes use copies of the sockets slice without mu, so its elements never change.
	sockets []*Socket
	// peers has one entry for each socket through which an address is reached.
	peers   map[netip.AddrPort][]*peer
	senders map[senderKey]*peer
	hosts   map[netip.Addr]*host
	// These lists give the order of eviction, with the most recently used peer first.
	// The peers in unused have only sent requests, and those in used are the rest. A
	// peer with probing turned off is in neither, so it is never evicted.
	unused, used list.List
	links        map[*link]struct{}
	counters     Counters
	events       *eventqueue.Queue[Event] // nil without Config.Notify
}

// New returns a table with no sockets.
func New(cfg Config) *Table {
	t := &Table{
		cfg:     cfg,
		timing:  newTiming(cfg.Options),
		inbox:   make(chan message, inboxDepth),
		peers:   make(map[netip.AddrPort][]*peer),
		senders: make(map[senderKey]*peer),
		hosts:   make(map[netip.Addr]*host),
		links:   make(map[*link]struct{}),
		events:  newEventQueue(cfg),
	}
	t.ctx, t.cancel = context.WithCancelCause(context.Background())
	t.gate.init()
	return t
}

// Admits reports whether the table exchanges messages with remote.
func (t *Table) Admits(remote netip.AddrPort) bool {
	return !t.cfg.Only.IsValid() || remote == t.cfg.Only
}

// Err returns why the table has ended, or nil.
func (t *Table) Err() error {
	if t.ctx.Err() == nil {
		return nil
	}
	return context.Cause(t.ctx)
}

// deadlineErr returns the error of a call whose deadline has expired. Close ends
// calls by expiring their deadlines, and that must not be reported as a timeout.
func (t *Table) deadlineErr() error {
	if err := t.Err(); err != nil {
		return err
	}
	return os.ErrDeadlineExceeded
}

// A task is a probe or a handshake that runs in the background. When it finishes,
// it applies its result only if its peer still points to it.
type task struct {
	cancel context.CancelFunc
	done   chan struct{}
}

// startTaskLocked calls run on a new goroutine. The table must not have been closed.
func (t *Table) startTaskLocked(run func(context.Context, *task)) *task {
	ctx, cancel := context.WithCancel(t.ctx)
	started := &task{cancel: cancel, done: make(chan struct{})}
	t.running.Go(func() {
		defer close(started.done)
		defer cancel()
		run(ctx, started)
	})
	return started
}
