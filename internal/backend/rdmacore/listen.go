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

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A listener implements verbs.Listener.
type listener struct {
	provider *Provider
	dev      *device
	id       *cmID
	addr     netip.AddrPort
	iface    string
	class    qos.Class
	backlog  int
	dropped  func(netip.AddrPort, error) // may be nil

	arrived chan struct{} // holds a token while queue may have a request
	ended   chan struct{}
	endOnce sync.Once

	mu    sync.Mutex
	queue ring.Queue[*request]
	err   error // why the listener ended
}

// portTries bounds the search for a port that is free in TCP too.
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
	port, iface, err := p.listenPort(addr.Addr())
	if err != nil {
		return nil, err
	}
	d, err := acquireDevice(port, addr.Addr())
	if err != nil {
		return nil, err
	}
	defer d.release()
	l := &listener{
		provider: p,
		dev:      d,
		iface:    iface,
		class:    cfg.Class,
		backlog:  cfg.Backlog,
		dropped:  cfg.Dropped,
		arrived:  make(chan struct{}, 1),
		ended:    make(chan struct{}),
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
	if err := d.addResource(l); err != nil {
		l.end(err)
		return nil, err
	}
	return l, nil
}

// bind makes one attempt to listen on addr, with a new identifier.
func (l *listener) bind(addr netip.AddrPort) (err error) {
	d := l.dev
	l.id, err = d.newID(ffi.PortSpaceTCP)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			l.id.destroy()
		}
	}()
	// Only on iWARP do connections take their class from the listener.
	tos, whyNot := typeOfService(l.class, IWARP, &d.quirks, true)
	if d.iwarp && tos != 0 && whyNot == "" {
		if err := setOption(l.id, ffi.LevelID, ffi.OptionTOS, &tos); err != nil {
			return err
		}
	}
	if err := l.id.bind(addr); err != nil {
		return err
	}
	local, _ := l.id.addrs()
	l.addr = netip.AddrPortFrom(addr.Addr(), local.Port())
	if errno := l.id.listen(l.handleRequest); errno != 0 {
		return d.listenError(local, errno)
	}
	return nil
}

// listenError describes a failure of rdma_listen. On iWARP most come from the driver,
// and siw's are those of binding a TCP socket.
func (d *device) listenError(addr netip.AddrPort, errno syscall.Errno) error {
	switch {
	case errno == syscall.EADDRINUSE && d.iwarp:
		return fmt.Errorf("%s needs TCP port %d for iWARP, and a TCP socket holds it: %w", d.name, addr.Port(), errno)
	case errno == syscall.EADDRNOTAVAIL:
		return fmt.Errorf("%w: %s cannot bind %v, which has gone or is not yet usable", errno, d.name, addr.Addr())
	case errno == syscall.EINVAL && !d.iwarp: // ib_cm_insert_listen
		return fmt.Errorf("%w: a kernel service holds the service ID of port %d", syscall.EADDRINUSE, addr.Port())
	case errno == syscall.ENOSYS:
		return fmt.Errorf("%w: %s has no connection manager", verbs.ErrNoDevice, d.name)
	}
	return d.callError("rdma_listen", errno)
}

// handleRequest queues a connection request, or rejects it if the queue is full.
func (l *listener) handleRequest(id *cmID, e event) {
	local, remote := id.addrs()
	r := &request{
		listener:    l,
		id:          id,
		local:       withZone(local, l.iface),
		remote:      withZone(remote, l.iface),
		params:      requestParams(e, l.dev.quirks.cm, &l.dev.limits),
		flowControl: e.flowControl,
	}
	err := id.checkDevice()
	if err == nil {
		err = l.dev.addResource(r)
	}
	if err != nil {
		l.reportDropped(r, err)
		l.dev.answerSoon(func() { id.reject(nil) })
		return
	}
	switch err := l.enqueue(r); {
	case errors.Is(err, verbs.ErrBusy):
		l.reportDropped(r, err)
		l.dev.answerSoon(func() { _ = r.Reject([]byte(verbs.BusyData)) })
	case err != nil:
		l.dev.answerSoon(func() { _ = r.Reject(nil) })
	}
}

func (l *listener) reportDropped(r *request, err error) {
	if l.dropped != nil {
		l.dropped(r.remote, err)
	}
}

// enqueue fails if the listener has ended, or with verbs.ErrBusy if the queue is full.
func (l *listener) enqueue(r *request) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return l.err
	}
	if l.queue.Len() >= l.backlog {
		return verbs.ErrBusy
	}
	l.queue.Push(r)
	l.signal()
	return nil
}

// dequeue returns the oldest request. If there is none, it returns why the
// listener has ended, or nil.
func (l *listener) dequeue() (*request, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.queue.Len() == 0 {
		return nil, l.err
	}
	r := l.queue.Pop()
	if l.queue.Len() > 0 {
		l.signal()
	}
	return r, nil
}

func (l *listener) signal() {
	select {
	case l.arrived <- struct{}{}:
	default:
	}
}

func (l *listener) Next(ctx context.Context) (verbs.Request, error) {
	for {
		r, err := l.dequeue()
		if err != nil {
			return nil, err
		}
		if r != nil && r.refuseLargeMTU() {
			continue
		}
		if r != nil {
			return r, nil
		}
		select {
		case <-l.arrived:
		case <-l.ended:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (l *listener) Addr() netip.AddrPort { return l.addr }
func (l *listener) evict()               { l.end(verbs.ErrDeviceRemoved) }

func (l *listener) Close() error {
	l.end(net.ErrClosed)
	// This replaces any earlier reason.
	l.mu.Lock()
	defer l.mu.Unlock()
	l.err = net.ErrClosed
	return nil
}

// end rejects the queued requests and stops listening. Only the first call does anything.
func (l *listener) end(err error) {
	l.endOnce.Do(func() {
		l.mu.Lock()
		queue := l.queue
		l.queue = ring.Queue[*request]{}
		l.err = err
		l.mu.Unlock()
		close(l.ended)
		for queue.Len() > 0 {
			_ = queue.Pop().Reject(nil)
		}
		l.id.destroy()
		l.dev.dropResource(l)
	})
}
