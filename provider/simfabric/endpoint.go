package simfabric

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	// capacity is what an endpoint tells its connections to share, in bytes.
	capacity = 1 << 20
	// maxInbox is in packets, and holds capacity at the least MTU several times.
	maxInbox = 4 * capacity / ib.MinMTU
	// resolveTime is how long a resolution waits for an answer that never comes.
	resolveTime = 100 * time.Millisecond
)

// An endpoint is one address of a port, while its host is using it.
type endpoint struct {
	f    *Fabric
	port *Port
	addr netip.Addr
	info softib.PortInfo
	wake chan struct{}
	// closed is closed once the host has let go of the endpoint.
	closed chan struct{}
	once   sync.Once

	// Fabric.mu guards these.
	inbox, lent []*packet
	arrivals    []softib.Arrival
	interrupted bool
	queuePairs  int
	err         error
}

func (p *Port) endpoint(addr netip.Addr) *endpoint {
	for _, e := range p.open {
		if e.addr == addr {
			return e
		}
	}
	return nil
}

func (p *Port) failEndpoints() {
	for len(p.open) > 0 {
		p.open[0].remove()
	}
}

// remove fails the endpoint. The change that does so waits for the host to
// notice, so that whoever acts on the news finds nothing half dead.
func (e *endpoint) remove() {
	e.fail(verbs.ErrDeviceRemoved)
	e.f.news = slices.Insert(e.f.news, 0, func() { <-e.closed })
}

// fail ends the endpoint, and its queue pairs with it.
func (e *endpoint) fail(err error) {
	if e.err == nil {
		e.err, e.inbox = err, nil
		e.port.open = slices.DeleteFunc(e.port.open, func(other *endpoint) bool { return other == e })
		e.port.device.used -= e.queuePairs
		e.signal()
	}
}

func (e *endpoint) signal() {
	select {
	case e.wake <- struct{}{}:
	default:
	}
}

func (e *endpoint) Info() softib.PortInfo { return e.info }

func (e *endpoint) Close() error {
	e.f.locked(func() { e.fail(net.ErrClosed) })
	e.once.Do(func() { close(e.closed) })
	return nil
}

func (e *endpoint) Acquire() error {
	e.f.mu.Lock()
	defer e.f.mu.Unlock()
	d := e.port.device
	switch {
	case e.err != nil:
		return e.err
	case d.limit >= 0 && d.used >= d.limit:
		return fmt.Errorf("%w: %s allows %d", verbs.ErrNoQueuePairs, d.name, d.limit)
	}
	d.used++
	e.queuePairs++
	return nil
}

func (e *endpoint) Release() {
	e.f.locked(func() {
		if e.err == nil {
			e.port.device.used--
			e.queuePairs--
		}
	})
}

func (e *endpoint) Send(to softib.Route, packets [][]byte) error {
	f := e.f
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.cfg.Kind == InfiniBand { // As in an adapter, the port supplies all but the path bits.
		to.LocalLID = e.port.lid + f.pathBits(to.LocalLID)
	}
	now, filtered := f.now(), f.filter.Load() != nil
	for i := 0; i < len(packets) && e.err == nil; i++ {
		f.send(&packet{data: packets[i], src: e.port, source: e.addr, route: to}, now)
		if filtered { // The filter's next call may cut the link, but not under this packet.
			f.advance(now)
		}
	}
	f.advance(now)
	return nil
}

// send puts a copy of p to the filter and on its way. It may release the lock.
func (f *Fabric) send(p *packet, now time.Duration) {
	typ, payload := classify(p.data)
	switch typ {
	case REQ:
		f.counters.ConnectRequests++
	case SIDRReq:
		f.counters.SIDRRequests++
	}
	var v Verdict
	if filter, to := f.filter.Load(), p.route; filter != nil {
		v = f.consult(filter, Packet{
			Type: typ, From: p.src, To: f.destination(to), Source: p.source, Payload: payload,
			SourceLID: to.LocalLID, DestinationLID: to.RemoteLID, ServiceLevel: to.ServiceLevel,
			TrafficClass: to.TrafficClass, FlowLabel: to.FlowLabel,
		})
	}
	if v.Drop || f.closed {
		return
	}
	if v.Duplicate {
		f.launch(p, now)
	}
	f.launch(p, now+max(v.Delay, 0))
}

// consult releases the lock while the user's code runs.
func (f *Fabric) consult(x *filter, p Packet) Verdict {
	f.mu.Unlock()
	defer f.mu.Lock()
	return x.judge(p)
}

// take receives a packet, and reports whether it is still in use.
func (p *Port) take(pkt *packet) bool {
	e := p.endpoint(pkt.route.Addr)
	if p.f.cfg.Kind == InfiniBand && len(p.open) > 0 {
		e = p.open[0]
	}
	if e == nil && p.refuse(pkt) {
		return false
	}
	if e == nil || len(e.inbox) >= maxInbox {
		p.f.counters.Undeliverable++
		return false
	}
	if e.inbox = append(e.inbox, pkt); len(e.inbox) == 1 {
		e.signal()
	}
	return true
}

// back returns the route from a packet's receiver to its sender.
func (p *packet) back() softib.Route {
	r := p.route
	if r.RemoteLID != 0 { // There is no GRH.
		return softib.Route{LocalLID: r.RemoteLID, RemoteLID: r.LocalLID, ServiceLevel: r.ServiceLevel}
	}
	r.Addr = p.source
	return r
}

// refuse answers a management datagram for an address that is not in use, and
// reports whether pkt was one. It may release the lock.
func (p *Port) refuse(pkt *packet) bool {
	typ, payload := classify(pkt.data)
	if typ == Data || typ == Ack || typ == Datagram || pkt.corrupt {
		return false
	}
	if p.refuser == nil {
		p.refuser = cm.New(cm.Config{InfiniBand: p.f.cfg.Kind == InfiniBand, Send: func(r cm.Route, b []byte) {
			to := softib.Route{Addr: r.Remote, LocalLID: r.LocalLID, RemoteLID: r.RemoteLID, ServiceLevel: r.ServiceLevel, FlowLabel: r.FlowLabel}
			p.refusal = &packet{data: wrapMAD(b), src: p, source: r.Local, route: to}
		}})
	}
	r := pkt.back()
	p.refuser.Receive(time.Now(), cm.Route{
		Local: pkt.route.Addr, Remote: r.Addr, LocalLID: r.LocalLID, RemoteLID: r.RemoteLID,
		ServiceLevel: r.ServiceLevel, FlowLabel: r.FlowLabel,
	}, payload)
	if answer := p.refusal; answer != nil {
		p.refusal = nil
		p.f.send(answer, p.f.now())
	}
	return true
}

func wrapMAD(b []byte) []byte {
	p := ib.Packet{Opcode: ib.UDSend, PKey: ib.DefaultPKey, DestQP: mad.QPN, SourceQP: mad.QPN, QKey: mad.QKey, Payload: b}
	return p.Append(nil)
}

func (e *endpoint) Receive(wait bool) ([]softib.Arrival, error) {
	f := e.f
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, p := range e.lent {
		f.free(p)
	}
	clear(e.lent)
	e.lent, e.arrivals = e.lent[:0], e.arrivals[:0]
	for wait && e.err == nil && len(e.inbox) == 0 {
		if e.interrupted {
			e.interrupted = false
			break
		}
		f.mu.Unlock()
		<-e.wake
		f.mu.Lock()
	}
	e.inbox, e.lent = e.lent, e.inbox
	for _, p := range e.lent {
		a := softib.Arrival{From: p.back(), Packet: p.data}
		if p.corrupt {
			a.Err = softib.ErrChecksum
		}
		e.arrivals = append(e.arrivals, a)
	}
	return e.arrivals, e.err
}

func (e *endpoint) Interrupt() {
	e.f.locked(func() { e.interrupted = true })
	e.signal()
}

func (e *endpoint) Resolve(ctx context.Context, path provider.Path, class qos.Class) (softib.Route, error) {
	p := e.port
	if path.Interface != "" && path.Interface != p.iface {
		return softib.Route{}, fmt.Errorf("%w: %v is no longer on %q", verbs.ErrStalePath, e.addr, path.Interface)
	}
	if e.f.cfg.Kind == InfiniBand && path.InfiniBand != nil {
		if err := p.checkPath(path); err != nil {
			return softib.Route{}, err
		}
	} else {
		dst, err := p.lookUp(ctx, path.Remote.Addr())
		if err != nil {
			return softib.Route{}, verbs.AtStage(verbs.StageAddress, err)
		}
		if e.f.cfg.Kind == Ethernet {
			return softib.Route{Addr: path.Remote.Addr(), TrafficClass: class.TrafficClass(), FlowLabel: path.FlowLabel}, nil
		}
		client, err := p.administrator()
		if err == nil {
			path.Interface = p.iface
			path, err = client.Route(ctx, path, p.query(dst, path.Remote, class))
		}
		if err != nil {
			return softib.Route{}, err
		}
	}
	r := path.InfiniBand
	return softib.Route{Addr: r.DestinationGID, LocalLID: r.SourceLID, RemoteLID: r.DestinationLID, ServiceLevel: r.ServiceLevel}, nil
}

// lookUp finds the port that has addr, as ARP does. It fails while links that are
// down part the two, but takes no notice of cuts.
func (p *Port) lookUp(ctx context.Context, addr netip.Addr) (dst *Port, err error) {
	f, h := p.f, p.device.host
	f.locked(func() {
		dst = f.byAddr[addr]
		if dst != p && !p.link.lit {
			dst, err = nil, p.errDown()
			return
		}
		if dst != nil {
			if _, ok := trace(p, dst, 0); !ok {
				dst = nil
			}
		}
		if dst != nil && p.neighbours[addr] {
			return
		}
		f.counters.AddressLookups++
		if h.lose > 0 {
			h.lose--
			dst = nil
		} else if dst != nil {
			p.neighbours[addr] = true
		}
	})
	if dst != nil || err != nil {
		return dst, err
	}
	select {
	case <-time.After(resolveTime):
		return nil, verbs.Transient(fmt.Errorf("%w: %v did not answer on %s", verbs.ErrUnreachable, addr, p.iface))
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (p *Port) errDown() error {
	return verbs.Transient(fmt.Errorf("%w: the link of %s is down", verbs.ErrUnreachable, p.iface))
}

func (e *endpoint) LID() uint16 { return e.port.LID() }

func (e *endpoint) Recheck(path provider.Path, class qos.Class) {
	var (
		dst    *Port
		client *sa.Client
	)
	e.f.locked(func() { dst, client = e.f.byAddr[path.Remote.Addr()], e.port.client })
	if dst != nil && client != nil {
		client.Recheck(e.port.query(dst, path.Remote, class))
	}
}

func (e *endpoint) Describe(r softib.Route) provider.Path {
	e.f.mu.Lock()
	defer e.f.mu.Unlock()
	return e.port.describe(e.addr, r)
}
