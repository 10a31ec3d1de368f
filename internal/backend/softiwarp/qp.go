package softiwarp

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A qp is a queue pair on one TCP connection. The package comment gives the order
// of its locks.
type qp struct {
	provider Provider
	options  verbs.Options
	caps     verbs.Caps
	domain   *softmem.Domain
	path     provider.Path
	// handshakeStep says what the handshake sent last, for the text of a timeout.
	handshakeStep string

	// These fields are fixed once isOpen is set.
	sock       socket
	info       verbs.Info
	negotiated negotiated
	isOpen     atomic.Bool

	rx receiver
	tx sender

	// tx.mu guards this group of fields.
	layout       layout
	peer         peerState
	watchdog     watchdog
	acks         ackPoller
	startupTimer *time.Timer // see startup.go

	mu sync.Mutex
	// recvs holds the posted receives, and sinks the buffers of the posted Reads.
	recvs, sinks    softmem.BufferQueue
	completions     ring.Queue[verbs.Completion]
	cause           error // why the queue pair failed
	cancelHandshake func()

	// These flags can be read without a lock.
	hasCompletions atomic.Bool
	failed         atomic.Bool // cause is set
	receivedFPDU   atomic.Bool // at least one FPDU has arrived
	// responseSegments counts the segments of Read Responses that have arrived.
	responseSegments atomic.Uint64
	// received counts the bytes that have been read since the MPA handshake.
	received atomic.Uint64
	// seesPastProxies means that the peer takes part in notices.
	seesPastProxies atomic.Bool

	waiter  waiter
	awaitMu sync.Mutex // held around sock.await and sock.mute
}

func (p Provider) newQP(cfg verbs.QPConfig) (*qp, error) {
	if err := p.config.validate(); err != nil {
		return nil, err
	}
	domain, err := softmem.Use(cfg.Domain)
	if err != nil {
		return nil, err
	}
	q := &qp{
		provider: p,
		options:  cfg.Options,
		domain:   domain,
		layout:   newLayout(p.config),
		rx:       receiver{first: firstAwaited},
		caps: verbs.Caps{
			Limits: verbs.Limits{
				SendDepth:       min(max(cfg.SendDepth, 1), maxQueueDepth),
				RecvDepth:       min(max(cfg.RecvDepth, 1), maxQueueDepth),
				MaxSegments:     maxSegments,
				MaxReadSegments: maxSegments,
				MaxInline:       maxInline,
				MaxMessage:      maxMessage,
			},
			Features: verbs.Features{Invalidate: true, Unregistered: true, RealTime: true},
			Quirks:   verbs.Quirks{EarlyCompletion: true},
		},
	}
	q.waiter.wakeUnopened = make(chan struct{}, 1)
	q.waiter.tryReceive = q.tryReceive
	q.waiter.policy.Fixed = cfg.BusyPoll
	q.tx.writer = q.writeInBackground
	return q, nil
}

// Caps implements verbs.QP.
func (q *qp) Caps() verbs.Caps { return q.caps }

// Domain implements verbs.QP.
func (q *qp) Domain() verbs.Domain { return q.domain }

// Info implements verbs.QP.
func (q *qp) Info() verbs.Info {
	if !q.isOpen.Load() {
		return verbs.Info{}
	}
	info := q.info
	if !q.seesPastProxies.Load() {
		info.DetectionTime = 0 // a proxy would answer for a dead peer
	}
	return info
}

// PostRecv implements verbs.QP.
func (q *qp) PostRecv(wrs []verbs.RecvWR) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.cause != nil {
		return q.cause
	}
	return q.recvs.PushReceives(wrs, q.caps.RecvDepth)
}

// failure returns the reason why the queue pair failed, or nil.
func (q *qp) failure() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.cause
}
