package softib

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	// datagramDepth is how many datagrams may wait for Receive.
	datagramDepth = 1024
	// The MTUs of the routes back to senders are cached. The cache is cleared after
	// returnMTUMaxAge, or when it has maxReturnMTUs entries.
	returnMTUMaxAge = time.Second
	maxReturnMTUs   = 1024
)

// A datagramQP implements verbs.DatagramQP. It holds a reference to its port until it is
// closed. The fields that change are guarded by port.mu.
type datagramQP struct {
	provider *Provider
	port     *port
	qpn      uint32
	options  verbs.Options
	service  *cm.Service
	done     chan struct{} // closed by Close
	closed   bool

	// receiving is a semaphore, held by the one call to Receive that may use waiter.
	receiving chan struct{}
	waiter    waiter
	deadline  time.Time
	alarm     alarm

	// The datagrams that wait for Receive are a linked list from head to tail.
	head, tail *datagram
	free       *datagram // a list of items whose buffers can be reused
	queued     int

	// returnMTUs is a plain map, so that Receive takes no second lock and reads no clock.
	returnMTUs         map[Route]int
	returnMTUsExpireAt time.Duration
}

// A datagram is an item in the receive queue.
type datagram struct {
	verbs.Datagram
	route   Route
	payload []byte
	next    *datagram
}

// ListenDatagram implements verbs.DatagramProvider. cfg.Answer runs under the
// lock of the address, so it must not call the provider or any object of the provider's.
func (pr *Provider) ListenDatagram(addr netip.AddrPort, cfg verbs.DatagramConfig) (verbs.DatagramQP, error) {
	d := &datagramQP{
		provider:   pr,
		options:    cfg.Options,
		done:       make(chan struct{}),
		receiving:  make(chan struct{}, 1),
		returnMTUs: make(map[Route]int),
	}
	d.alarm.Owner = d
	answer := func(q cm.Query) (a cm.Answer, accept bool) {
		a = cm.Answer{QPN: d.qpn, QKey: cm.DatagramQKey}
		accept = true
		if cfg.Answer != nil {
			a.Data, accept = cfg.Answer(q.Remote, q.Data)
		}
		return a, accept
	}
	err := pr.bind(addr, cfg.Options, func(p *port) (err error) {
		d.qpn, err = p.newQPNLocked()
		if err != nil {
			return err
		}
		d.service, err = p.cm.Serve(addr, answer)
		if err != nil {
			p.link.Release()
			return err
		}
		d.port = p
		p.datagrams[d.qpn] = d
		return nil
	})
	if err != nil {
		return nil, err
	}
	return d, nil
}

func (d *datagramQP) Addr() netip.AddrPort { return d.service.Addr() }
func (d *datagramQP) QPN() uint32          { return d.qpn }
func (d *datagramQP) MTU() int             { return d.port.info.MTU }

func (d *datagramQP) LID() uint16 {
	if link, ok := d.port.link.(InfiniBandPort); ok {
		return link.LID()
	}
	return 0
}

func (d *datagramQP) errLocked() error {
	if d.closed {
		return net.ErrClosed
	}
	return d.port.err
}

func (d *datagramQP) Resolve(
	ctx context.Context, remote netip.AddrPort, privateData []byte,
) (verbs.Destination, []byte, error) {
	p := d.port
	p.mu.Lock()
	err := cmp.Or(d.errLocked(), ctx.Err(), verbs.CheckSize("private data", len(privateData), verbs.MaxResolveData))
	p.mu.Unlock()
	if err != nil {
		return verbs.Destination{}, nil, err
	}
	path, err := d.provider.network.Route(ctx, verbs.Query{Local: p.addr, Remote: remote, Class: d.options.Class})
	if err != nil {
		return verbs.Destination{}, nil, err
	}
	p.invalidateRoute(path, d.options.Class)
	route, mtu, err := p.resolve(ctx, path, d.options)
	if err != nil {
		return verbs.Destination{}, nil, err
	}
	query := cm.Query{Local: d.Addr(), Remote: remote, Route: p.toCMRoute(route, 0), Data: privateData}
	began := time.Now()
	answer, err := d.lookUp(ctx, query)
	if err != nil {
		return verbs.Destination{}, nil, p.diagnoseHandshake(ctx, route, err, time.Since(began))
	}
	to := p.destination(route, answer.QPN, answer.QKey)
	to.Addr = remote.Addr()
	to.MTU = mtu
	return to, answer.Data, nil
}

// lookUp sends a SIDR request and waits for the reply.
func (d *datagramQP) lookUp(ctx context.Context, query cm.Query) (cm.Answer, error) {
	type result struct {
		answer cm.Answer
		err    error
	}
	t, err := newTimers(d.options)
	if err != nil {
		return cm.Answer{}, err
	}
	p := d.port
	answered := make(chan result, 1)
	p.lock()
	lookup, err := p.cm.Resolve(p.timeLocked(), query, t.effective.CM, func(a cm.Answer, err error) {
		answered <- result{a, err}
	})
	p.markContendedLocked() // This goroutine does not read, so another must.
	p.unlock()
	if err != nil {
		return cm.Answer{}, err
	}

	timer := time.NewTimer(t.handshake)
	defer timer.Stop()
	select {
	case r := <-answered:
		return r.answer, r.err
	case <-timer.C:
	case <-ctx.Done():
	case <-d.done:
	case <-p.done:
	}
	p.lock()
	defer p.unlock()
	lookup.Cancel()
	timedOut := fmt.Errorf("%w: no answer in %v", verbs.ErrUnreachable, t.handshake)
	return cm.Answer{}, cmp.Or(d.errLocked(), ctx.Err(), timedOut)
}

func (p *port) destination(r Route, qpn, qkey uint32) verbs.Destination {
	if p.isInfiniBand() {
		return verbs.Destination{GID: r.Addr, LID: r.RemoteLID, ServiceLevel: r.ServiceLevel, QPN: qpn, QKey: qkey}
	}
	return verbs.Destination{Addr: r.Addr, QPN: qpn, QKey: qkey}
}

func (d *datagramQP) Send(to verbs.Destination, payload []byte, imm uint32, hasImm bool) error {
	p := d.port
	p.lock()
	defer p.unlock()
	if err := cmp.Or(d.errLocked(), verbs.CheckSize("datagram", len(payload), min(to.MTU, p.info.MTU))); err != nil {
		return err
	}
	route := Route{Addr: to.Addr, TrafficClass: d.options.Class.TrafficClass()}
	if p.isInfiniBand() {
		route.Addr = to.GID
		route.RemoteLID = to.LID
		route.ServiceLevel = to.ServiceLevel
	} else if to.Addr.BitLen() != p.addr.BitLen() {
		return fmt.Errorf("%w: %v cannot send to %v", verbs.ErrUnreachable, p.addr, to.Addr)
	}
	packet := ib.Packet{
		Opcode:   ib.UDSend,
		Migrated: true,
		PKey:     ib.DefaultPKey,
		DestQP:   to.QPN,
		PSN:      p.nextDatagramPSNLocked(),
		QKey:     to.QKey,
		SourceQP: d.qpn,
		Imm:      imm,
		Payload:  payload,
	}
	if hasImm {
		packet.Opcode = ib.UDSendImm
	}
	p.emitLocked(route, &packet)
	return p.flushLocked()
}

// inputLocked queues a datagram if there is room, and reports whether it had the right
// Q_Key.
func (d *datagramQP) inputLocked(from Route, packet *ib.Packet) bool {
	p := d.port
	if packet.QKey != cm.DatagramQKey {
		return false
	}
	if d.queued == datagramDepth {
		p.counters.Overflowed++
		return true
	}
	item := d.free
	if item == nil {
		item = new(datagram)
	}
	d.free = item.next
	*item = datagram{
		route:   from,
		payload: append(item.payload[:0], packet.Payload...),
		Datagram: verbs.Datagram{
			Len:    len(packet.Payload),
			From:   p.destination(from, packet.SourceQP, packet.QKey),
			Imm:    packet.Imm,
			HasImm: packet.Opcode == ib.UDSendImm,
		},
	}
	d.queued++
	if d.queued == 1 {
		d.head = item
	} else {
		d.tail.next = item
	}
	d.tail = item
	p.deliverLocked(&d.waiter)
	return true
}

// Receive releases port.mu while it waits.
func (d *datagramQP) Receive(buf []byte) (verbs.Datagram, error) {
	// This wait needs no deadline of its own. A deadline or Close ends the call that
	// holds the semaphore, and then each of the others in turn.
	d.receiving <- struct{}{}
	defer func() { <-d.receiving }()
	p := d.port
	w := &d.waiter
	p.lock()
	defer p.unlock()
	w.waiting = true
	w.yielded = false
	defer func() { w.waiting = false }()
	for {
		if err := d.errLocked(); err != nil {
			return verbs.Datagram{}, err
		}
		if !d.deadline.IsZero() {
			left := d.deadline.Sub(p.timeLocked())
			if left <= 0 {
				return verbs.Datagram{}, os.ErrDeadlineExceeded
			}
			// The limit of an hour keeps a distant deadline from overflowing.
			p.clock.schedule(&d.alarm, p.now+min(left, time.Hour))
		}
		if d.queued > 0 {
			break
		}
		p.awaitLocked(w)
	}
	item := d.head
	d.head = item.next
	item.next = d.free
	d.free = item
	d.queued--
	copy(buf, item.payload)
	item.From.MTU = d.returnMTULocked(item.route)
	return item.Datagram, nil
}

// returnMTULocked returns the MTU for a reply by the route r.
func (d *datagramQP) returnMTULocked(r Route) int {
	p := d.port
	if p.now >= d.returnMTUsExpireAt || len(d.returnMTUs) >= maxReturnMTUs {
		clear(d.returnMTUs)
		d.returnMTUsExpireAt = p.now + returnMTUMaxAge
	}
	mtu, ok := d.returnMTUs[r]
	if !ok {
		mtu = cmp.Or(p.routeMTU(r), p.info.MTU)
		d.returnMTUs[r] = mtu
	}
	return mtu
}

func (d *datagramQP) onAlarmLocked() { d.port.wakeLocked(&d.waiter) }

func (d *datagramQP) SetReadDeadline(t time.Time) error {
	p := d.port
	p.mu.Lock()
	defer p.mu.Unlock()
	d.deadline = t
	p.wakeLocked(&d.waiter)
	return d.errLocked()
}

func (d *datagramQP) Close() error {
	p := d.port
	p.lock()
	defer p.unlock()
	if d.closed {
		return nil
	}
	d.closed = true
	close(d.done)
	d.service.Close()
	d.head, d.tail, d.free = nil, nil, nil
	delete(p.datagrams, d.qpn)
	p.clock.cancel(&d.alarm)
	p.wakeLocked(&d.waiter)
	p.link.Release()
	p.refs--
	return nil
}
