package shm

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The limits are software iWARP's, so that a program need not care which of the two it gets.
const (
	maxQueueDepth  = 1 << 16
	maxSegments    = 32
	maxInline      = 4 << 20
	maxMessage     = math.MaxInt32
	maxReadDepth   = 128
	maxPrivateData = 251
)

const (
	// receiveLimit keeps a stream's window well within the ring, so that writes need not wait
	// on the heap, and within a processor's cache.
	receiveLimit = ringSize / 2
	// nominalRoundTrip stands in for a measurement. It is about what waking each end takes.
	nominalRoundTrip = 50 * time.Microsecond
)

// A qp is a queue pair on one segment. The package comment gives the order of its locks.
type qp struct {
	options verbs.Options
	caps    verbs.Caps
	domain  *softmem.Domain

	// These fields are fixed once isOpen is set.
	sock      *socket
	memory    segment
	own, peer *control
	info      verbs.Info
	isOpen    atomic.Bool
	// released means that sock and memory are gone. It is set under rx.mu and tx.mu.
	released bool

	rx     receiver
	tx     sender
	waiter waiter

	mu sync.Mutex
	// recvs holds the posted receives, and sinks the buffers of the posted Reads and flushes.
	recvs, sinks    softmem.BufferQueue
	cause           error // why the queue pair failed
	cancelHandshake func()
	failed          atomic.Bool // cause is set
}

func newQP(cfg verbs.QPConfig) (*qp, error) {
	domain, err := softmem.Use(cfg.Domain)
	if err != nil {
		return nil, err
	}
	q := &qp{options: cfg.Options, domain: domain}
	q.caps.Limits = verbs.Limits{
		SendDepth:       min(max(cfg.SendDepth, 1), maxQueueDepth),
		RecvDepth:       min(max(cfg.RecvDepth, 1), maxQueueDepth),
		MaxSegments:     maxSegments,
		MaxReadSegments: maxSegments,
		MaxInline:       maxInline,
		MaxMessage:      maxMessage,
	}
	q.caps.Features = verbs.Features{Immediate: true, Unregistered: true, RealTime: true}
	q.caps.Quirks.EarlyCompletion = true
	q.waiter.init(q)
	return q, nil
}

// open gives q a connection's socket and memory, unless q has been closed.
func (q *qp) open(sock *socket, memory segment, s side, info verbs.Info) error {
	q.rx.mu.Lock()
	defer q.rx.mu.Unlock()
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	if q.failed.Load() {
		return q.failure()
	}
	q.sock, q.memory = sock, memory
	q.own, q.peer = memory.control(s), memory.control(s.peer())
	q.tx.ring.init(memory, s)
	q.tx.clock.Start()
	q.rx.ring.init(memory, s.peer())

	q.info = info
	q.info.DetectionTime = q.options.Timeout()
	q.info.Lingers = true
	q.info.PeerMaySendFirst = true
	q.info.Unapplied = unappliedSettings(q.options)
	q.isOpen.Store(true)
	q.waiter.wakeUnopened()
	return nil
}

func unappliedSettings(o verbs.Options) (notes []string) {
	if o.Timers != (qos.Timers{}) {
		notes = append(notes, "Timers is not in force: shared memory loses nothing, and sees at once that a peer has gone.")
	}
	if o.Class != qos.DefaultClass {
		notes = append(notes, "Class is not in force: shared memory sends no packets.")
	}
	return notes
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
	return q.info
}

// Delivery implements verbs.QP. What is in the ring counts as acknowledged, as what the
// peer's system holds does over TCP.
func (q *qp) Delivery() verbs.Delivery {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	d := verbs.Delivery{
		RoundTrip:    nominalRoundTrip,
		MinRoundTrip: nominalRoundTrip,
		Pending:      t.requests.Len() > 0,
		ReceiveLimit: receiveLimit,
	}
	t.clock.Sample(&d, t.progress, 0)
	return d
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

// SetPlacement implements verbs.DirectPlacer.
func (q *qp) SetPlacement(p *verbs.Placement) { q.rx.placement = p }

// failure returns the reason why the queue pair failed, or nil.
func (q *qp) failure() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.cause
}
