package softiwarp

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// maxHalfOpen bounds the TCP connections that a listener has accepted and
	// has yet to queue as requests. More wait in the system's backlog.
	maxHalfOpen = 512
	// evictAfter is the age from which a silent one gives way to a newcomer.
	evictAfter = 500 * time.Millisecond
)

// A listener turns TCP connections into requests.
type listener struct {
	provider Provider
	config   verbs.ListenConfig
	tcp      *net.TCPListener
	requests chan *request
	slots    chan struct{} // one for each half-open connection
	closed   chan struct{}
	workers  sync.WaitGroup
	close    func()

	mu sync.Mutex
	// silent has the half-open connections that have sent no acceptable
	// Request, oldest first.
	silent   list.List
	stopping bool
}

type halfOpen struct {
	conn  *net.TCPConn
	since time.Time
}

// Listen implements verbs.Provider.
func (p Provider) Listen(addr netip.AddrPort, cfg verbs.ListenConfig) (verbs.Listener, error) {
	return p.listen(addr, cfg, maxHalfOpen)
}

func (p Provider) listen(addr netip.AddrPort, cfg verbs.ListenConfig, halfOpenLimit int) (verbs.Listener, error) {
	if err := p.config.validate(); err != nil {
		return nil, err
	}
	network := "tcp6"
	if addr.Addr().Is4() {
		network = "tcp4"
	} else if addr.Addr().IsUnspecified() {
		network = "tcp"
	}
	lc := net.ListenConfig{KeepAlive: -1, Control: func(network, _ string, raw syscall.RawConn) error {
		return withFD(raw, func(fd uintptr) error {
			saveSYNs(fd)
			return p.config.configure(fd, network == "tcp6", cfg.Class)
		})
	}}
	lc.SetMultipathTCP(false)
	tcp, err := lc.Listen(context.Background(), network, addr.String())
	if err != nil {
		return nil, verbs.AtStage(verbs.StageBind, bindError(addr, err))
	}
	l := &listener{
		provider: p, config: cfg, tcp: tcp.(*net.TCPListener),
		requests: make(chan *request, min(cmp.Or(max(cfg.Backlog, 0), verbs.DefaultBacklog), maxQueueDepth)),
		slots:    make(chan struct{}, halfOpenLimit), closed: make(chan struct{}),
	}
	l.close = sync.OnceFunc(l.shutDown)
	l.workers.Go(l.serve)
	return l, nil
}

func bindError(addr netip.AddrPort, err error) error {
	switch {
	case errors.Is(err, errAddrInUse):
		return fmt.Errorf("%w: iWARP needs TCP port %d, which another listener holds", syscall.EADDRINUSE, addr.Port())
	case errors.Is(err, errAddrNotAvailable):
		return fmt.Errorf("%w: this host has no address %v (%w)", verbs.ErrNoDevice, addr.Addr(), syscall.EADDRNOTAVAIL)
	}
	return bare(err)
}

func (l *listener) serve() {
	var pause time.Duration
	for {
		c, err := l.tcp.AcceptTCP()
		if err == nil {
			pause = 0
			l.admit(c)
			continue
		}
		// Unless the listener is closed, it has run out of descriptors or memory.
		l.evict()
		pause = min(max(2*pause, 5*time.Millisecond), evictAfter)
		select {
		case <-l.closed:
			return
		case <-time.After(pause):
		}
	}
}

// admit starts c's handshake once there is room for it.
func (l *listener) admit(c *net.TCPConn) {
	if !l.takeSlot() {
		c.Close()
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stopping {
		c.Close()
		return
	}
	e := l.silent.PushBack(halfOpen{c, time.Now()})
	l.workers.Go(func() {
		l.greet(c, e)
		<-l.slots
	})
}

func (l *listener) takeSlot() bool {
	select {
	case l.slots <- struct{}{}:
		return true
	default:
	}
	for {
		l.evict()
		select {
		case l.slots <- struct{}{}:
			return true
		case <-l.closed:
			return false
		case <-time.After(evictAfter / 10):
		}
	}
}

// evict closes the oldest silent connection, if that has had its chance.
func (l *listener) evict() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e := l.silent.Front(); e != nil && time.Since(e.Value.(halfOpen).since) >= evictAfter {
		l.silent.Remove(e).(halfOpen).conn.Close()
	}
}

// greet reads c's Request, and queues it or closes c.
func (l *listener) greet(c *net.TCPConn, e *list.Element) {
	r := &request{provider: l.provider, conn: c, class: l.config.Class}
	timeout := l.config.Timeout()
	err := c.SetReadDeadline(time.Now().Add(timeout))
	if err == nil {
		r.hello, err = readHandshake(c, false)
	}
	if err == nil && (r.hello.Markers || r.hello.Revision < 1 || r.hello.Revision > 2) {
		err = cmp.Or(hangUp(c, r.refusal(nil), timeout), errors.ErrUnsupported)
	}
	l.mu.Lock()
	l.silent.Remove(e)
	l.mu.Unlock()
	// Clearing the deadline fails if c was evicted meanwhile.
	if err != nil || c.SetReadDeadline(time.Time{}) != nil {
		c.Close()
		return
	}
	select {
	case l.requests <- r:
		return
	default:
	}
	select {
	case l.requests <- r:
	case <-l.closed:
		_ = r.Reject(nil) // which fails only for its data
	case <-time.After(timeout):
		c.Close()
	}
}

// Next implements verbs.Listener.
func (l *listener) Next(ctx context.Context) (verbs.Request, error) {
	select {
	case <-l.closed:
		return nil, net.ErrClosed
	default:
	}
	select {
	case r := <-l.requests:
		return r, nil
	case <-l.closed:
		return nil, net.ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Addr implements verbs.Listener.
func (l *listener) Addr() netip.AddrPort { return addrOf(l.tcp.Addr()) }

// Close implements verbs.Listener.
func (l *listener) Close() error {
	l.close()
	return nil
}

func (l *listener) shutDown() {
	close(l.closed)
	l.tcp.Close()
	l.mu.Lock()
	l.stopping = true
	for e := l.silent.Front(); e != nil; e = e.Next() {
		e.Value.(halfOpen).conn.Close()
	}
	l.mu.Unlock()
	l.workers.Wait()
	for {
		select {
		case r := <-l.requests:
			_ = r.Reject(nil) // which fails only for its data
		default:
			return
		}
	}
}
