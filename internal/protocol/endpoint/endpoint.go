// Package endpoint is the engine behind conn.Endpoint. It runs Sends, receives,
// RDMA Writes and RDMA Reads on one reliable queue pair, and adds nothing of its
// own to the wire. Package conn documents what each call promises.
//
// Each [Work] becomes a task, which moves through up to three lists. It is
// waiting until the queue pair has room for it, and can be cancelled at no cost
// until then. It is posted while the queue pair holds it, and can then be stopped
// only by closing the queue pair. It is completed until Poll or Wait reports it.
//
// A message can arrive only if a receive has been posted for it. By default the
// endpoint keeps its own receives posted, which are called the inbox, and copies
// messages out of them. With direct receives it posts the caller's buffers.
//
// # Files
//
//   - endpoint.go creates and starts an endpoint, and close.go ends it.
//   - work.go has the types of the calls, and task.go their form inside the package.
//     taskpool.go reuses tasks, and frees those of a past burst.
//   - submit.go accepts work, queues.go posts it and handles its completions, and
//     wait.go reports them.
//   - inbox.go holds received messages, and pace.go caps the rate.
//   - revoke.go flushes Reads when memory is revoked, and stats.go counts work.
//   - snapshot.go reports the state, for the list of sockets.
//   - set.go waits on many endpoints, and member.go is one endpoint's part in that.
//
// # Locks
//
// The mutex of the endpoint's progress.Driver guards all of its state. Exported
// methods take it, and the others expect it to be held unless they say otherwise.
// The driver releases it while it polls or waits, so Do, Poll, Wait and Close do not
// hold it throughout. Package regions gives the order between this lock and its own.
// The lock of a set's queue is taken after it, and nothing is taken under that.
//
// A device can take long to register memory, deregister it or close a queue pair, so
// the lock is released for those too. The call that submits a task registers its
// memory, and the call that reports it deregisters that.
//
// # Goroutines
//
// A caller that waits polls the queue pair, and the driver polls in the background
// from Start until the endpoint ends. An idle member of a set has a goroutine that
// polls in place of the driver's, which is the only one that this package starts. The
// timers of the pacer and the task pool, and the end of a context, each run a short
// function that takes the lock. Package closing may finish a Close in the background.
package endpoint

import (
	"io"
	"net"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint/regions"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// Config holds what an Endpoint needs before the handshake.
type Config struct {
	// Network names the network in errors.
	Network string
	// Domain is the protection domain that the queue pair shares with others, or
	// nil if it has its own.
	Domain *regions.Domain
	// DirectReceives posts the caller's buffers for messages. Without it, the
	// caller must call OpenInbox.
	DirectReceives bool
	// ContextError converts the error of a context that ended a call to the error
	// that the call reports. It must not be nil.
	ContextError func(error) error
}

// Connection holds what an Endpoint needs once the handshake is over.
type Connection struct {
	Local, Remote net.Addr
	// PrivateData is what the peer sent in the handshake.
	PrivateData []byte
	// FailureTimeout is how long Close waits for a peer that makes no progress.
	FailureTimeout time.Duration
	// BytesPerSecond, if it is positive, caps the rate in each direction.
	BytesPerSecond float64
}

// Limits say what an endpoint can do. conn.EndpointLimits explains the fields.
type Limits struct {
	SendDepth, ReceiveDepth        int
	InitiatorDepth, ResponderDepth int
	MaxSegments, MaxReadSegments   int
	MaxMessage                     int
	Immediate                      bool
	Invalidate                     bool
	ReceiverNotReady               bool
}

// An Endpoint owns a queue pair and the work on it. It is safe for concurrent use.
type Endpoint struct {
	config Config
	qp     verbs.QP
	quirks verbs.Quirks
	memory *regions.Owner

	// The driver's mutex guards the fields below.
	driver progress.Driver
	mapper regions.Mapper
	limits Limits
	stats  Stats

	// open is set by Start, together with conn and pacer.
	open  bool
	conn  Connection
	pacer *pacer // nil if the rate is not capped

	tasks      taskPool
	spareBatch *taskList // an empty list for the next Post, or nil
	sends      sendQueue
	receives   receiveQueue
	completed  taskList // tasks for Poll and Wait to report
	inbox      inbox
	waiters    waiters

	member *member // nil unless the endpoint is in a set
	// unreported counts what has come since the set's last event. Only a member uses it.
	unreported counts

	// postFailed means that the queue pair has refused a post. The next poll will
	// say why.
	postFailed bool
	// closed means that Close or Abort has been called. The queue pair stays open
	// for as long as Close waits for the peer, also in the background.
	closed bool
	// stopping means that the queue pair is being closed, without the lock.
	stopping bool
	// err is why the queue pair was closed, or nil until it has been.
	err error
	// unused holds the endpoint's own registrations, once err is set.
	unused regions.Unused
}

// New returns an endpoint that owns qp, whose handshake has not begun. Until Start
// it can only register memory and post receives.
func New(qp verbs.QP, cfg Config) *Endpoint {
	domain := cfg.Domain
	if domain == nil {
		domain = regions.NewDomain(qp)
	}
	caps := qp.Caps()
	e := &Endpoint{
		config: cfg,
		qp:     qp,
		quirks: caps.Quirks,
		memory: regions.NewOwner(domain),
		limits: Limits{
			SendDepth:        caps.SendDepth,
			ReceiveDepth:     caps.RecvDepth,
			MaxSegments:      caps.MaxSegments,
			MaxReadSegments:  min(caps.MaxSegments, caps.MaxReadSegments),
			MaxMessage:       caps.MaxMessage,
			Immediate:        caps.Immediate,
			Invalidate:       caps.Invalidate,
			ReceiverNotReady: caps.ReceiverNotReady,
		},
	}
	if caps.Unregistered {
		// On an adapter the tasks are small beside the registered buffers, and package conn
		// promises that work which has been outstanding once never allocates again.
		e.tasks.onTimer = e.trimTasks
	}
	e.mapper = regions.NewMapper(domain, caps, &e.driver)
	e.driver.Init(qp, (*completionHandler)(e))
	return e
}

// Start allows all kinds of work. The caller calls it once, after the handshake.
func (e *Endpoint) Start(conn Connection) {
	e.driver.Lock()
	defer e.driver.Unlock()
	e.open = true
	e.conn = conn
	e.conn.PrivateData = slices.Clone(conn.PrivateData)

	info := e.qp.Info()
	e.limits.InitiatorDepth = info.InitiatorDepth
	e.limits.ResponderDepth = info.ResponderDepth
	if conn.BytesPerSecond > 0 {
		e.pacer = newPacer(conn.BytesPerSecond, e.resumePacedWork)
	}
	if e.revokeNeedsFlush() && e.err == nil {
		e.memory.Domain().AddFlusher((*readFlusher)(e))
	}
	e.driver.Start()
}

// Started reports whether Start has been called.
func (e *Endpoint) Started() bool {
	e.driver.Lock()
	defer e.driver.Unlock()
	return e.open
}

// Connection returns what Start was given, or the zero value before that. The
// caller must not change the private data.
func (e *Endpoint) Connection() Connection {
	e.driver.Lock()
	defer e.driver.Unlock()
	return e.conn
}

// Limits says what the endpoint can do.
func (e *Endpoint) Limits() Limits {
	e.driver.Lock()
	defer e.driver.Unlock()
	limits := e.limits
	limits.Invalidate = limits.Invalidate && !e.memory.Domain().Shared()
	return limits
}

// Info returns the queue pair's description of the connection.
func (e *Endpoint) Info() verbs.Info {
	e.driver.Lock()
	defer e.driver.Unlock()
	return e.qp.Info()
}

// Memory returns the owner of the memory that is freed with the endpoint.
func (e *Endpoint) Memory() *regions.Owner { return e.memory }

// Err returns why the endpoint has ended, or nil. Closing it does not hide a failure.
func (e *Endpoint) Err() error {
	e.driver.Lock()
	defer e.driver.Unlock()
	return e.reportedErr()
}

// reportedErr is Err for a caller that holds the lock.
func (e *Endpoint) reportedErr() error {
	if e.closed && e.err != nil && e.err != net.ErrClosed {
		return e.opError("endpoint", closedError{e.err})
	}
	return e.opError("endpoint", e.endedErr())
}

// endedErr returns why the endpoint has ended, or nil if it has not.
func (e *Endpoint) endedErr() error {
	if e.closed {
		return net.ErrClosed
	}
	return e.err
}

// opError wraps err as package net would.
func (e *Endpoint) opError(op string, err error) error {
	if err == nil || err == io.EOF {
		return err
	}
	return &net.OpError{Op: op, Net: e.config.Network, Source: e.conn.Local, Addr: e.conn.Remote, Err: err}
}
