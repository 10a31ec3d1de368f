package softib

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// A port is all the state of one local address, under one lock.
//
// Code that holds the lock mostly records what needs doing. The unlock method then
// sends the packets, wakes the waiters and sets the timer, once for all of it. Code
// that needs none of this, and does not use now, may lock mu directly.
type port struct {
	link  Port
	info  PortInfo
	addr  netip.Addr
	cfg   Config
	epoch time.Time // the port's times are durations since this moment

	mu   sync.Mutex
	now  time.Duration // when lock was last called
	err  error         // why the port has shut down, or nil
	refs int           // counts queue pairs, listeners, requests and calls in progress
	done chan struct{} // closed when err is set

	cm         *cm.Manager
	qps        map[uint32]*qp
	datagrams  map[uint32]*datagramQP
	peers      map[peerKey]*peer
	paths      map[pathKey]*sharedPath
	keepalives map[keepaliveKey]*keepaliveGroup
	dirty      []*qp // the queue pairs that unlock must process
	delayed    []*qp // the queue pairs that are delaying an ACK or a partial batch
	postponed  []*qp // those that delay it until it is due, or until their owner waits again

	out       outbox
	readers   readerState
	in        ib.Packet // the packet that is being handled, kept here to save an allocation
	clock     clock
	senders   senderCount
	scheduler sendScheduler
	overflow  overflowState
	counters  Counters
	rcStats   rc.Stats
}

// newPort returns a port with one reference.
func newPort(link Port, addr netip.Addr, cfg Config) *port {
	p := &port{
		link:       link,
		info:       link.Info(),
		addr:       addr,
		cfg:        cfg,
		epoch:      time.Now(),
		refs:       1,
		done:       make(chan struct{}),
		qps:        make(map[uint32]*qp),
		datagrams:  make(map[uint32]*datagramQP),
		peers:      make(map[peerKey]*peer),
		paths:      make(map[pathKey]*sharedPath),
		keepalives: make(map[keepaliveKey]*keepaliveGroup),
	}
	p.cm = cm.New(cm.Config{
		InfiniBand: p.isInfiniBand(),
		GUID:       newGUID(cfg.Rand()),
		Rand:       cfg.Rand,
		Send:       p.sendMADLocked,
		MTU:        func(r cm.Route) int { return cmp.Or(p.routeMTU(fromCMRoute(r)), p.info.MTU) },
	})
	p.scheduler.port = p
	p.scheduler.alarm.Owner = &p.scheduler
	p.readers.background.wakeup = make(chan struct{}, 1)
	p.readers.handoverAt = rc.Never
	p.clock.firesAt = rc.Never
	p.clock.sendDelayedAt = rc.Never
	return p
}

func (p *port) isInfiniBand() bool { return p.info.GID.IsValid() }

// lock takes p.mu, and updates p.now.
func (p *port) lock() {
	p.mu.Lock()
	p.now = time.Since(p.epoch)
}

// unlock does the work that was recorded under the lock, shuts the port down if it is
// no longer used, and releases p.mu.
func (p *port) unlock() {
	p.processDirtyLocked()
	if p.refs == 0 && p.err == nil && (p.cfg.Exclusive || p.cm.Closing() == 0) {
		p.shutDownLocked(net.ErrClosed)
	}
	p.setTimerLocked()
	p.mu.Unlock()
}

// timeLocked returns p.now in the form that the connection manager takes.
func (p *port) timeLocked() time.Time { return p.epoch.Add(p.now) }

// release drops a reference. The caller must not hold p.mu.
func (p *port) release() {
	p.lock()
	p.refs--
	p.unlock()
}

// markDirtyLocked notes that the state of q has changed, so that unlock processes it.
func (p *port) markDirtyLocked(q *qp) {
	if !q.dirty {
		q.dirty = true
		p.dirty = append(p.dirty, q)
	}
}

// processDirtyLocked processes the dirty queue pairs and sends the outbox. Either step
// may mark more queue pairs, so it repeats until none is left.
func (p *port) processDirtyLocked() {
	for {
		for i := 0; i < len(p.dirty); i++ { // The slice may grow meanwhile.
			q := p.dirty[i]
			p.dirty[i] = nil
			q.dirty = false
			q.processLocked()
		}
		p.dirty = p.dirty[:0]
		_ = p.flushLocked() // It marks the queue pairs that its error concerns.
		if len(p.dirty) == 0 {
			return
		}
	}
}

// shutDownLocked fails everything on the port and closes its link. Nothing more is sent.
func (p *port) shutDownLocked(cause error) {
	if p.err != nil {
		return
	}
	p.err = cause
	close(p.done)
	for _, q := range p.qps {
		q.failLocked(cause)
	}
	for _, d := range p.datagrams {
		p.wakeLocked(&d.waiter)
	}
	p.wakeLocked(&p.readers.background)
	if p.clock.timer != nil {
		p.clock.timer.Stop()
	}
	_ = p.link.Close() // There is no caller to report an error to.
}

// newQPNLocked counts a new queue pair against the limits, and returns a random unused
// number for it. The caller must call p.link.Release when the queue pair is closed.
func (p *port) newQPNLocked() (uint32, error) {
	if p.err != nil {
		return 0, p.err
	}
	if len(p.qps)+len(p.datagrams) >= maxQueuePairs {
		return 0, fmt.Errorf("%w: %v has reached the limit of %d", verbs.ErrNoQueuePairs, p.addr, maxQueuePairs)
	}
	if err := p.link.Acquire(); err != nil {
		return 0, err
	}
	for {
		// The lowest numbers are reserved for management, and the highest for multicast.
		qpn := uint32(p.cfg.Rand()) & ib.Mask24
		if qpn >= 0x10 && qpn != ib.Mask24 && p.qps[qpn] == nil && p.datagrams[qpn] == nil {
			return qpn, nil
		}
	}
}

func (p *port) toCMRoute(r Route, pkey uint16) cm.Route {
	return cm.Route{
		Local:        cmp.Or(p.info.GID, p.addr),
		Remote:       r.Addr,
		LocalLID:     r.LocalLID,
		RemoteLID:    r.RemoteLID,
		ServiceLevel: r.ServiceLevel,
		TrafficClass: r.TrafficClass,
		FlowLabel:    r.FlowLabel,
		PKey:         pkey,
		Interface:    r.Interface,
	}
}

func fromCMRoute(r cm.Route) Route {
	// The ECN bits are cleared because this package does not react to congestion marks.
	const ecnBits = 3
	return Route{
		Addr:         r.Remote,
		LocalLID:     r.LocalLID,
		RemoteLID:    r.RemoteLID,
		ServiceLevel: r.ServiceLevel,
		TrafficClass: r.TrafficClass &^ ecnBits,
		FlowLabel:    r.FlowLabel,
		Interface:    r.Interface,
	}
}
