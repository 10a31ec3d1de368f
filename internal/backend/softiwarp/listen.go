package softiwarp

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
)

const (
	// maxHalfOpen bounds the half-open connections: those that a listener has
	// accepted from TCP and has not yet queued as requests. Any more wait in the
	// system's backlog.
	maxHalfOpen = 512
	// evictAfter is how long a connection may go without sending a Request before
	// it can be closed to make room for a new one.
	evictAfter = 500 * time.Millisecond
	// firstAcceptBackoff is the first wait after accept has failed.
	firstAcceptBackoff = 5 * time.Millisecond
)

// A listener accepts TCP connections and reads their MPA Requests. It implements
// verbs.Listener.
type listener struct {
	provider  Provider
	config    verbs.ListenConfig
	tcp       *net.TCPListener
	requests  chan *request
	slots     chan struct{} // holds one value for each half-open connection
	closed    chan struct{}
	workers   sync.WaitGroup
	closeOnce sync.Once

	mu sync.Mutex
	// silent lists the half-open connections that have not sent an acceptable
	// Request, oldest first. Its values have the type silentConn.
	silent   list.List
	stopping bool
}

type silentConn struct {
	conn     *net.TCPConn
	accepted time.Time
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
			return p.config.applyToSocket(fd, network == "tcp6", cfg.Class)
		})
	}}
	lc.SetMultipathTCP(false)
	tcp, err := lc.Listen(context.Background(), network, addr.String())
	if err != nil {
		return nil, verbs.AtStage(verbs.StageBind, bindError(addr, err))
	}
	backlog := verbs.DefaultBacklog
	if cfg.Backlog > 0 {
		backlog = cfg.Backlog
	}
	l := &listener{
		provider: p,
		config:   cfg,
		tcp:      tcp.(*net.TCPListener),
		requests: make(chan *request, min(backlog, maxQueueDepth)),
		slots:    make(chan struct{}, halfOpenLimit),
		closed:   make(chan struct{}),
	}
	l.workers.Go(l.acceptLoop)
	return l, nil
}

func bindError(addr netip.AddrPort, err error) error {
	switch {
	case errors.Is(err, errAddrInUse):
		return fmt.Errorf("%w: iWARP needs TCP port %d, which another listener holds", syscall.EADDRINUSE, addr.Port())
	case errors.Is(err, errAddrNotAvailable):
		return fmt.Errorf("%w: this host has no address %v (%w)", verbs.ErrNoDevice, addr.Addr(), syscall.EADDRNOTAVAIL)
	}
	return stripOp(err)
}

// acceptLoop accepts TCP connections until the listener is closed.
func (l *listener) acceptLoop() {
	var delay time.Duration
	for {
		c, err := l.tcp.AcceptTCP()
		if err == nil {
			delay = 0
			l.startHandshake(c)
			continue
		}
		// Either the listener is closed, or descriptors or memory have run out.
		l.evictOldest()
		delay = backoff.Next(delay, firstAcceptBackoff, evictAfter)
		select {
		case <-l.closed:
			return
		case <-time.After(delay):
		}
	}
}

// startHandshake waits for a free slot, and then starts to read c's Request.
func (l *listener) startHandshake(c *net.TCPConn) {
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
	entry := l.silent.PushBack(silentConn{conn: c, accepted: time.Now()})
	l.workers.Go(func() {
		l.readRequest(c, entry)
		<-l.slots
	})
}

// takeSlot waits for room for another half-open connection. It returns false if
// the listener is closed first.
func (l *listener) takeSlot() bool {
	select {
	case l.slots <- struct{}{}:
		return true
	default:
	}
	for {
		l.evictOldest()
		select {
		case l.slots <- struct{}{}:
			return true
		case <-l.closed:
			return false
		case <-time.After(evictAfter / 10):
		}
	}
}

// evictOldest closes the oldest silent connection, if it is older than evictAfter.
func (l *listener) evictOldest() {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry := l.silent.Front()
	if entry == nil {
		return
	}
	oldest := entry.Value.(silentConn)
	if time.Since(oldest.accepted) >= evictAfter {
		l.silent.Remove(entry)
		oldest.conn.Close()
	}
}

// readRequest reads c's Request and queues it, or else closes c. entry is c's
// place in l.silent.
func (l *listener) readRequest(c *net.TCPConn, entry *list.Element) {
	r := &request{provider: l.provider, conn: c, listenerClass: l.config.Class}
	timeout := l.config.Timeout()
	err := c.SetReadDeadline(time.Now().Add(timeout))
	if err == nil {
		r.handshake, err = readHandshake(c, false)
	}
	if err == nil && !isSupported(r.handshake) {
		_ = sendAndClose(c, r.encodeReject(nil), timeout) // the request is dropped either way
		err = errors.ErrUnsupported
	}
	l.mu.Lock()
	l.silent.Remove(entry)
	l.mu.Unlock()
	if err == nil {
		err = c.SetReadDeadline(time.Time{}) // this fails if c was evicted meanwhile
	}
	if err != nil {
		c.Close()
		return
	}
	l.queue(r, timeout)
}

// isSupported reports whether this package speaks the kind of MPA that req asks for.
func isSupported(req mpa.Handshake) bool {
	return !req.Markers && req.Revision >= 1 && req.Revision <= 2
}

// queue passes r to Next. If the backlog stays full for timeout, it drops r.
func (l *listener) queue(r *request, timeout time.Duration) {
	select {
	case l.requests <- r:
		return
	default:
	}
	select {
	case l.requests <- r:
	case <-l.closed:
		_ = r.Reject(nil) // Reject fails only for too much private data
	case <-time.After(timeout):
		r.conn.Close()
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
	l.closeOnce.Do(l.shutDown)
	return nil
}

// shutDown ends the listener's goroutines, and rejects the requests in its queue.
func (l *listener) shutDown() {
	close(l.closed)
	l.tcp.Close()
	l.mu.Lock()
	l.stopping = true
	for e := l.silent.Front(); e != nil; e = e.Next() {
		e.Value.(silentConn).conn.Close()
	}
	l.mu.Unlock()
	l.workers.Wait()
	for {
		select {
		case r := <-l.requests:
			_ = r.Reject(nil) // Reject fails only for too much private data
		default:
			return
		}
	}
}
