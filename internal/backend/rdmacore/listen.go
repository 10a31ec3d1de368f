//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A listener implements verbs.Listener.
type listener struct {
	provider *Provider
	dev      *device
	id       *identifier
	addr     netip.AddrPort
	iface    string
	class    qos.Class
	backlog  int

	arrived chan struct{} // holds a token while queue may not be empty
	ended   chan struct{}
	once    sync.Once

	mu    sync.Mutex
	queue []*request
	err   error
}

// portTries bounds the search for a port that TCP has free too.
const portTries = 32

// Listen implements verbs.Provider.
func (p *Provider) Listen(addr netip.AddrPort, cfg verbs.ListenConfig) (verbs.Listener, error) {
	l, err := p.listen(addr, cfg)
	if err != nil {
		return nil, verbs.AtStage(verbs.StageBind, err)
	}
	return l, nil
}

func (p *Provider) listen(addr netip.AddrPort, cfg verbs.ListenConfig) (*listener, error) {
	if err := cfg.Timers.Validate(); err != nil {
		return nil, err
	}
	port, iface, err := p.binding(addr.Addr())
	if err != nil {
		return nil, err
	}
	d, err := acquire(port, addr.Addr())
	if err != nil {
		return nil, err
	}
	defer d.release()
	l := &listener{
		provider: p, dev: d, iface: iface, class: cfg.Class, backlog: cfg.Backlog,
		arrived: make(chan struct{}, 1), ended: make(chan struct{}),
	}
	if l.backlog <= 0 {
		l.backlog = verbs.DefaultBacklog
	}
	for try := 1; ; try++ {
		err = l.bind(addr)
		if addr.Port() != 0 || !errors.Is(err, syscall.EADDRINUSE) || try == portTries {
			break
		}
	}
	if err != nil {
		return nil, err
	}
	if err := d.join(l); err != nil {
		l.end(err)
		return nil, err
	}
	return l, nil
}

func (l *listener) bind(addr netip.AddrPort) (err error) {
	d := l.dev
	if l.id, err = d.newIdentifier(spaceTCP); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			l.id.destroy()
		}
	}()
	// Only on iWARP do connections take their class from the listener.
	if tos, whyNot := serviceType(l.class, IWARP, d.limits.vendor, true); d.iwarp && tos != 0 && whyNot == "" {
		if err := setOption(l.id, levelID, optionTOS, &tos); err != nil {
			return err
		}
	}
	if err := l.id.bind(addr); err != nil {
		return err
	}
	local, _ := l.id.addrs()
	l.addr = netip.AddrPortFrom(addr.Addr(), local.Port())
	switch errno := l.id.listen(l.arrive); {
	case errno == syscall.EADDRINUSE && d.iwarp:
		return fmt.Errorf("%s needs TCP port %d for iWARP, and a TCP socket holds it: %w", d.name, local.Port(), errno)
	case errno != 0:
		return d.failure("rdma_listen", errno)
	}
	return nil
}

func (l *listener) arrive(id *identifier, e event) {
	r := &request{listener: l, id: id, params: verbs.Params{
		// The event has the depths from our point of view.
		PrivateData: e.data, InitiatorDepth: e.responderDepth, ResponderDepth: e.initiatorDepth,
	}}
	local, remote := id.addrs()
	r.local, r.remote = inZone(local, l.iface), inZone(remote, l.iface)
	if id.checkDevice() != nil || l.dev.join(r) != nil {
		id.reject(nil)
		return
	}
	l.mu.Lock()
	room := l.err == nil && len(l.queue) < l.backlog
	if room {
		l.queue = append(l.queue, r)
		l.signal()
	}
	l.mu.Unlock()
	if !room {
		_ = r.Reject(nil)
	}
}

func (l *listener) signal() {
	select {
	case l.arrived <- struct{}{}:
	default:
	}
}

func (l *listener) Next(ctx context.Context) (verbs.Request, error) {
	for {
		if r, err := l.take(); r != nil {
			return r, nil
		} else if err != nil {
			return nil, err
		}
		select {
		case <-l.arrived:
		case <-l.ended:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (l *listener) take() (*request, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.queue) == 0 {
		return nil, l.err
	}
	r := l.queue[0]
	l.queue[0] = nil
	if l.queue = l.queue[1:]; len(l.queue) > 0 {
		l.signal()
	}
	return r, nil
}

func (l *listener) Addr() netip.AddrPort { return l.addr }
func (l *listener) evict()               { l.end(verbs.ErrDeviceRemoved) }

func (l *listener) Close() error {
	l.end(net.ErrClosed)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.err = net.ErrClosed
	return nil
}

func (l *listener) end(err error) {
	l.once.Do(func() {
		l.mu.Lock()
		queue := l.queue
		l.queue, l.err = nil, err
		l.mu.Unlock()
		close(l.ended)
		for _, r := range queue {
			_ = r.Reject(nil)
		}
		l.id.destroy()
		l.dev.leave(l)
	})
}

// A request implements verbs.Request.
type request struct {
	listener      *listener
	local, remote netip.AddrPort
	params        verbs.Params

	mu sync.Mutex
	id *identifier // nil once answered
	qp *queuePair
}

func (r *request) Addrs() (local, remote netip.AddrPort) { return r.local, r.remote }
func (r *request) Params() verbs.Params                  { return r.params }
func (r *request) evict()                                { _ = r.Reject(nil) }

// answered says why a request has no identifier.
func (r *request) answered() error {
	if r.listener.dev.removed() {
		return verbs.ErrDeviceRemoved
	}
	return errors.New("the request has already been answered")
}

func (r *request) NewQP(cfg verbs.QPConfig) (verbs.QP, error) {
	if err := cfg.Timers.Validate(); err != nil {
		return nil, err
	}
	var q *queuePair
	err := cfg.Trace.Run(verbs.StageQP, func() (err error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		switch {
		case r.id == nil:
			return r.answered()
		case r.qp != nil:
			return errors.New("the request already has a queue pair")
		}
		q, err = r.listener.provider.newQueuePair(r.id, cfg)
		r.qp = q
		return err
	})
	if err != nil {
		return nil, err
	}
	return q, nil
}

func (r *request) Reject(privateData []byte) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.id == nil {
		return nil
	}
	// Too much to say is no reason to leave the peer waiting.
	err := verbs.CheckSize("private data", len(privateData), r.listener.provider.Traits().MaxRejectData)
	if err != nil {
		privateData = nil
	}
	r.id.reject(privateData)
	r.id = nil
	r.listener.dev.leave(r)
	return err
}

// handOver gives the identifier to the queue pair.
func (r *request) handOver(p verbs.Params) (*queuePair, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.id == nil:
		return nil, r.answered()
	case r.qp == nil:
		return nil, errors.New("the request has no queue pair")
	}
	if err := verbs.CheckSize("private data", len(p.PrivateData), r.qp.traits.MaxAcceptData); err != nil {
		return nil, err
	}
	if err := r.qp.own(r.id); err != nil {
		return nil, err
	}
	r.id = nil
	r.listener.dev.leave(r)
	return r.qp, nil
}

func (r *request) Accept(ctx context.Context, p verbs.Params) error {
	q, err := r.handOver(p)
	if err != nil {
		_ = r.Reject(nil)
		return verbs.AtStage(verbs.StageAccept, err)
	}
	p = fitDepths(p, &q.dev.limits, q.dev.iwarp)
	p.InitiatorDepth = min(p.InitiatorDepth, r.params.ResponderDepth)
	p.ResponderDepth = min(p.ResponderDepth, r.params.InitiatorDepth)
	if q.dev.isSIW() { // it grants what was asked, whatever it is told
		p.ResponderDepth = r.params.InitiatorDepth
	}
	return q.handshake(ctx, verbs.StageAccept, func(ctx context.Context) error {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if err := q.step(func() error { return r.reply(q, p) }); err != nil {
			return err
		}
		if _, err := q.id.await(ctx); err != nil {
			return err
		}
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.start != nil {
			q.start.Stop()
		}
		q.opening(false)
		return nil
	})
}

// reply readies the queue pair and sends the acceptance.
func (r *request) reply(q *queuePair, p verbs.Params) (err error) {
	id := q.id
	steer := r.describe(q)
	q.info.InitiatorDepth, q.info.ResponderDepth = p.InitiatorDepth, p.ResponderDepth
	if !q.dev.iwarp {
		if q.info.SuggestedAckTimeout, err = q.makeReady(steer); err != nil {
			return err
		}
		q.start = time.AfterFunc(confirmPeriod, q.confirmOnData)
	}
	id.expect(accepting)
	switch errno := c.accept.try(addressOf(id.c), uintptr(unsafe.Pointer(q.connParam(p)))); errno {
	case 0:
		q.begun = true
		return nil
	case syscall.EINVAL, syscall.ECONNRESET, syscall.EPIPE:
		return errGaveUp
	default:
		return q.dev.failure("rdma_accept", errno)
	}
}

// describe fills in what the request says of the connection, and returns the
// change that our own class makes to the way back, if any.
func (r *request) describe(q *queuePair) (steer func(*ibvAHAttr)) {
	l, info, class := r.listener, &q.info, q.options.Class
	info.Local, info.Remote = r.local, r.remote
	info.Path = provider.Path{
		Provider: l.provider, Device: q.dev.name, Port: int(q.id.c.port), Interface: l.iface,
		Local: r.local.Addr(), Remote: r.remote,
	}
	l.provider.describeRoute(&info.Path, q.id)
	var whyNot string
	switch l.provider.network {
	case InfiniBand:
		whyNot = "on InfiniBand the dialer's path sets the service level of both directions"
	case RoCE:
		info.Path.Ethernet, info.PeerClass = &provider.EthernetPath{}, classOf(q.id.path().trafficClass)
		if class != qos.DefaultClass {
			steer = func(ah *ibvAHAttr) { ah.trafficClass = class.TrafficClass() }
		}
	case IWARP:
		info.Path.Ethernet = &provider.EthernetPath{}
		if _, whyNot = serviceType(class, IWARP, q.dev.limits.vendor, true); whyNot == "" && class != l.class {
			whyNot = "an iWARP device uses the listener's class"
		}
	}
	q.reportClass(whyNot)
	return steer
}

// confirmPeriod is how often an acceptor whose handshake lacks its last message
// looks for data in its place. Adapters raise an event for that; rxe does not.
const confirmPeriod = 50 * time.Millisecond

func (q *queuePair) confirmOnData() {
	q.drain()
	q.pollMu.Lock()
	received := q.received
	q.pollMu.Unlock()
	if received {
		q.confirm()
		return
	}
	_ = q.step(func() error {
		if !q.opened.Load() {
			q.start.Reset(confirmPeriod)
		}
		return nil
	})
}

// confirm tells the connection manager that data has come, so the peer is ready.
func (q *queuePair) confirm() {
	_ = q.step(func() error {
		if q.begun && !q.opened.Load() {
			_ = c.notify.do(addressOf(q.id.c), asyncCommEstablish)
		}
		return nil
	})
}
