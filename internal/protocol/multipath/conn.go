package multipath

import (
	"cmp"
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/eventqueue"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Config configures one end of a connection.
type Config struct {
	// Timeout is the failure timeout: how long the connection lasts while no path works.
	Timeout time.Duration
	// MaxWindow bounds the send buffer, and separately the receive buffer. Zero
	// means stream.DefaultMaxWindow.
	MaxWindow int
	// Notify, if not nil, is called for each change of a path's state, in order and
	// with no lock held.
	Notify func(Event)
	// Local and Remote, if valid, are the connection's addresses in its events. Otherwise
	// those of the first path are.
	Local, Remote netip.AddrPort
}

// A Conn is a stream over several paths. It is safe for concurrent use.
type Conn struct {
	config    Config
	secret    secret
	stripe    bool // data is spread over all the subflows that work
	maxWindow int64
	redialer  Redialer                 // nil at the listener's end
	table     *Table                   // nil at the dialer's end
	events    *eventqueue.Queue[Event] // nil without Config.Notify

	ctx     context.Context // ends with the connection
	cancel  context.CancelFunc
	workers sync.WaitGroup

	mu      sync.Mutex // guards all that follows
	changed sync.Cond
	polled  *subflow // the subflow that a blocked call is polling, or nil

	slots  []slot
	active *subflow // the best subflow that works, or nil
	source *subflow // the subflow on which data last came, for as long as it works

	in      receiver
	out     sender
	closing closeState
	ticker  ticker
	outage  outage

	// firstInfo has the connection's addresses. The rest of it describes the first subflow.
	firstInfo  verbs.Info
	lastWorked time.Time // when any subflow last showed that it works
	// started means that the dialer has confirmed the connection with its first frame.
	started bool
	// err says why the connection has ended. It is set once, by fail.
	err error
}

func newConn(t terms, s secret, cfg Config) *Conn {
	c := &Conn{
		config:    cfg,
		secret:    s,
		stripe:    t.stripe,
		maxWindow: int64(max(cmp.Or(cfg.MaxWindow, stream.DefaultMaxWindow), initialWindow)),
		slots:     make([]slot, t.paths),
		in:        receiver{window: initialWindow, limit: initialWindow, end: noEnd},
		out:       sender{window: initialWindow, limit: initialWindow},
	}
	if cfg.Notify != nil {
		c.events = eventqueue.New(cfg.Notify, maxEvents, eventqueue.DropOldest)
	}
	c.changed.L = &c.mu
	c.ctx, c.cancel = context.WithCancel(context.Background())
	for i := range c.slots {
		c.slots[i].index = i
	}
	return c
}

// start begins the exchange of frames.
func (c *Conn) start() {
	c.started = true
	c.lastWorked = time.Now()
	for sf := range c.subflows {
		c.updateMembership(sf)
	}
	c.probeAll()
	c.tickSoon() // probeAll does not set the timer if every subflow has been lost
}

// SetReadDeadline is as for net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.in.turn.SetDeadline((*waker)(c), t) }

// SetWriteDeadline is as for net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.out.turn.SetDeadline((*waker)(c), t) }
