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
	// The MTUs of the routes back to senders are remembered, up to a point.
	returnMTULife = time.Second
	maxReturnMTUs = 1024
)

// A datagramQP implements verbs.DatagramQP. What may change is under its port's
// lock.
type datagramQP struct {
	provider *Provider
	port     *port
	qpn      uint32
	options  verbs.Options
	service  *cm.Service
	done     chan struct{}
	closed   bool

	// turn is held by the one call to Receive that may use waiter.
	turn     chan struct{}
	waiter   waiter
	deadline time.Time
	alarm    alarm

	head, tail, free *datagram
	queued           int

	returnMTUs map[Route]int
	forgetAt   time.Duration
}

type datagram struct {
	verbs.Datagram
	route   Route
	payload []byte
	next    *datagram
}

// ListenDatagram implements verbs.DatagramProvider. cfg.Answer runs under the
// lock of the address, so it must not call the provider or what came from it.
func (pr *Provider) ListenDatagram(addr netip.AddrPort, cfg verbs.DatagramConfig) (verbs.DatagramQP, error) {
	d := &datagramQP{
		provider: pr, options: cfg.Options, done: make(chan struct{}), turn: make(chan struct{}, 1),
		returnMTUs: make(map[Route]int),
	}
	d.alarm.Owner = d
	answer := func(q cm.Query) (a cm.Answer, accept bool) {
		a, accept = cm.Answer{QPN: d.qpn, QKey: cm.DatagramQKey}, true
		if cfg.Answer != nil {
			a.Data, accept = cfg.Answer(q.Remote, q.Data)
		}
		return a, accept
	}
	err := pr.bind(addr, cfg.Options, func(p *port) (err error) {
		if d.qpn, err = p.newQPN(); err != nil {
			return err
		}
		if d.service, err = p.cm.Serve(addr, answer); err != nil {
			p.link.Release()
			return err
		}
		d.port, p.datagrams[d.qpn] = p, d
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

func (d *datagramQP) err() error {
	if d.closed {
		return net.ErrClosed
	}
	return d.port.err
}

func (d *datagramQP) Resolve(ctx context.Context, remote netip.AddrPort, privateData []byte) (verbs.Destination, []byte, error) {
	p := d.port
	p.mu.Lock()
	err := cmp.Or(d.err(), ctx.Err(), verbs.CheckSize("private data", len(privateData), verbs.MaxResolveData))
	p.mu.Unlock()
	if err != nil {
		return verbs.Destination{}, nil, err
	}
	path, err := d.provider.network.Route(ctx, verbs.Query{Local: p.addr, Remote: remote, Class: d.options.Class})
	if err != nil {
		return verbs.Destination{}, nil, err
	}
	p.recheck(path, d.options.Class)
	route, mtu, err := p.resolve(ctx, path, d.options)
	if err != nil {
		return verbs.Destination{}, nil, err
	}
	answer, err := d.ask(ctx, cm.Query{Local: d.Addr(), Remote: remote, Route: p.toCM(route, 0), Data: privateData})
	if err != nil {
		return verbs.Destination{}, nil, err
	}
	to := p.destination(route, answer.QPN, answer.QKey)
	to.Addr, to.MTU = remote.Addr(), mtu
	return to, answer.Data, nil
}

// ask sends a SIDR request and waits for the reply.
func (d *datagramQP) ask(ctx context.Context, query cm.Query) (cm.Answer, error) {
	type result struct {
		answer cm.Answer
		err    error
	}
	t, err := newTimers(d.options)
	if err != nil {
		return cm.Answer{}, err
	}
	p, answered := d.port, make(chan result, 1)
	p.lock()
	lookup, err := p.cm.Resolve(p.time(), query, t.inForce.CM, func(a cm.Answer, err error) { answered <- result{a, err} })
	p.crowd()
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
	return cm.Answer{}, cmp.Or(d.err(), ctx.Err(), fmt.Errorf("%w: no answer in %v", verbs.ErrUnreachable, t.handshake))
}

func (p *port) destination(r Route, qpn, qkey uint32) verbs.Destination {
	if p.infiniBand() {
		return verbs.Destination{GID: r.Addr, LID: r.RemoteLID, ServiceLevel: r.ServiceLevel, QPN: qpn, QKey: qkey}
	}
	return verbs.Destination{Addr: r.Addr, QPN: qpn, QKey: qkey}
}

func (d *datagramQP) Send(to verbs.Destination, payload []byte, imm uint32, hasImm bool) error {
	p := d.port
	p.lock()
	defer p.unlock()
	if err := cmp.Or(d.err(), verbs.CheckSize("datagram", len(payload), min(to.MTU, p.info.MTU))); err != nil {
		return err
	}
	route := Route{Addr: to.Addr, TrafficClass: d.options.Class.TrafficClass()}
	if p.infiniBand() {
		route.Addr, route.RemoteLID, route.ServiceLevel = to.GID, to.LID, to.ServiceLevel
	} else if to.Addr.BitLen() != p.addr.BitLen() {
		return fmt.Errorf("%w: %v cannot send to %v", verbs.ErrUnreachable, p.addr, to.Addr)
	}
	packet := ib.Packet{
		Opcode: ib.UDSend, Migrated: true, PKey: ib.DefaultPKey, DestQP: to.QPN, PSN: p.nextPSN(),
		QKey: to.QKey, SourceQP: d.qpn, Imm: imm, Payload: payload,
	}
	if hasImm {
		packet.Opcode = ib.UDSendImm
	}
	p.emit(route, &packet)
	return p.flush()
}

// input queues a datagram, and reports whether it had the right key.
func (d *datagramQP) input(from Route, packet *ib.Packet) bool {
	p := d.port
	if packet.QKey != cm.DatagramQKey {
		return false
	}
	if d.queued == datagramDepth {
		p.counters.Overflowed++
		return true
	}
	g := d.free
	if g == nil {
		g = new(datagram)
	}
	d.free = g.next
	*g = datagram{route: from, payload: append(g.payload[:0], packet.Payload...), Datagram: verbs.Datagram{
		Len: len(packet.Payload), From: p.destination(from, packet.SourceQP, packet.QKey),
		Imm: packet.Imm, HasImm: packet.Opcode == ib.UDSendImm,
	}}
	if d.queued++; d.queued == 1 {
		d.head = g
	} else {
		d.tail.next = g
	}
	d.tail = g
	p.deliver(&d.waiter)
	return true
}

func (d *datagramQP) Receive(buf []byte) (verbs.Datagram, error) {
	// Whatever ends the wait of the call that has the turn ends the others' too.
	d.turn <- struct{}{}
	defer func() { <-d.turn }()
	p, w := d.port, &d.waiter
	p.lock()
	defer p.unlock()
	w.waiting, w.resigned = true, false
	defer func() { w.waiting = false }()
	for {
		if err := d.err(); err != nil {
			return verbs.Datagram{}, err
		}
		if !d.deadline.IsZero() {
			left := d.deadline.Sub(p.time())
			if left <= 0 {
				return verbs.Datagram{}, os.ErrDeadlineExceeded
			}
			p.schedule(&d.alarm, p.now+min(left, time.Hour))
		}
		if d.queued > 0 {
			break
		}
		p.await(w)
	}
	g := d.head
	d.head, g.next, d.free = g.next, d.free, g
	d.queued--
	copy(buf, g.payload)
	g.From.MTU = d.returnMTU(g.route)
	return g.Datagram, nil
}

func (d *datagramQP) returnMTU(r Route) int {
	p := d.port
	if p.now >= d.forgetAt || len(d.returnMTUs) >= maxReturnMTUs {
		clear(d.returnMTUs)
		d.forgetAt = p.now + returnMTULife
	}
	mtu, ok := d.returnMTUs[r]
	if !ok {
		mtu = cmp.Or(p.mtu(r), p.info.MTU)
		d.returnMTUs[r] = mtu
	}
	return mtu
}

func (d *datagramQP) ring() { d.port.wake(&d.waiter) }

func (d *datagramQP) SetReadDeadline(t time.Time) error {
	p := d.port
	p.mu.Lock()
	defer p.mu.Unlock()
	d.deadline = t
	p.wake(&d.waiter)
	return d.err()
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
	p.cancel(&d.alarm)
	p.wake(&d.waiter)
	p.link.Release()
	p.users--
	return nil
}
