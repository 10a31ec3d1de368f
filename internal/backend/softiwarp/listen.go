package softiwarp

import (
	"container/list"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// maxHalfOpen bounds the half-open connections: those that a listener has
	// accepted from TCP and has not yet queued as requests, or passed on as plain. Any
	// more wait in the system's backlog.
	maxHalfOpen = 512
	// evictInterval is how often a listener without room looks for a connection to evict.
	evictInterval = 10 * time.Millisecond
)

// A listener accepts TCP connections and reads their MPA Requests. It implements
// verbs.Listener and verbs.TCPListener.
type listener struct {
	provider Provider
	config   verbs.ListenConfig
	tcp      net.Listener
	requests chan *request
	slots    chan struct{} // holds one value for each half-open connection
	// ctx ends when the listener is closed or fails. Its cause is Next's error.
	ctx       context.Context
	cancel    context.CancelCauseFunc
	workers   sync.WaitGroup
	closeOnce sync.Once
	tcpClosed atomic.Bool
	// flushed is signaled when Next takes a nil request, which marks a place in the queue.
	flushed chan struct{}
	// caughtUp is signaled when acceptLoop has met the deadline of awaitBacklog.
	caughtUp chan struct{}
	// withdraw, if not nil, stops the port mapper from answering for the listener.
	withdraw func()

	mu sync.Mutex
	// halfOpen lists the half-open connections, oldest first. Its values have the type *halfOpen.
	halfOpen list.List
}

// Listen implements verbs.Provider.
func (p Provider) Listen(addr netip.AddrPort, cfg verbs.ListenConfig) (verbs.Listener, error) {
	return p.listen(addr, cfg, maxHalfOpen)
}

func (p Provider) listen(addr netip.AddrPort, cfg verbs.ListenConfig, halfOpenLimit int) (verbs.Listener, error) {
	if err := p.config.validate(); err != nil {
		return nil, err
	}
	tcp, err := p.listenTCP(addr, cfg)
	if err != nil {
		return nil, verbs.AtStage(verbs.StageBind, listenError(addr, err))
	}
	backlog := verbs.DefaultBacklog
	if cfg.Backlog > 0 {
		backlog = cfg.Backlog
	}
	l := &listener{
		provider: p,
		config:   cfg,
		tcp:      tcp,
		requests: make(chan *request, min(backlog, maxQueueDepth)),
		slots:    make(chan struct{}, halfOpenLimit),
		flushed:  make(chan struct{}, 1),
		caughtUp: make(chan struct{}, 1),
	}
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	if mapper := p.config.mapperFor(addr.Addr()); mapper != nil {
		l.withdraw = mapper.responder.Announce(l.Addr())
	}
	l.workers.Go(l.acceptLoop)
	return l, nil
}

// listenTCP opens the listening socket, unless there is one to adopt.
func (p Provider) listenTCP(addr netip.AddrPort, cfg verbs.ListenConfig) (net.Listener, error) {
	if cfg.TCP.Adopted != nil {
		prepareAdopted(cfg.TCP.Adopted)
		return cfg.TCP.Adopted, nil
	}
	network := "tcp6"
	if addr.Addr().Is4() {
		network = "tcp4"
	} else if addr.Addr().IsUnspecified() && cfg.Family != verbs.IPv6 {
		network = "tcp"
	}
	lc := net.ListenConfig{KeepAlive: -1, Control: func(network, _ string, raw syscall.RawConn) error {
		if err := cfg.Control.Apply(context.Background(), network, addr.String(), raw); err != nil {
			return err
		}
		return withFD(raw, func(fd uintptr) error {
			saveSYNs(fd)
			if err := applyClass(fd, network == "tcp6", cfg.Class); err != nil {
				return err
			}
			return p.config.applyToSocket(fd)
		})
	}}
	lc.SetMultipathTCP(false)
	numbered := netip.AddrPortFrom(netinfo.NumberZone(addr.Addr()), addr.Port())
	return lc.Listen(context.Background(), network, numbered.String())
}

// prepareAdopted makes an adopted socket keep its SYNs, if it can be reached. The other
// options are set on each connection.
func prepareAdopted(tcp net.Listener) {
	socket, ok := tcp.(syscall.Conn)
	if !ok {
		return
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(saveSYNs) // if the socket is closed, Accept says so
	}
}

// acceptLoop accepts TCP connections until the listener is closed or fails.
func (l *listener) acceptLoop() {
	var delay time.Duration
	for {
		c, err := l.tcp.Accept()
		if err == nil {
			delay = 0
			l.startHandshake(c)
			continue
		}
		if l.tcpClosed.Load() {
			return
		}
		if l.config.TCP.Adopted != nil && !isTemporary(err) {
			l.cancel(err)
			return
		}
		if l.config.TCP.Adopted == nil && errors.Is(err, os.ErrDeadlineExceeded) {
			l.reportCaughtUp()
			continue
		}
		// Descriptors or memory have run out.
		l.evictOverdue()
		delay = verbs.NextShortageDelay(delay)
		if errno := verbs.DescriptorShortage(err); errno != nil && l.config.Shortage != nil {
			l.config.Shortage(os.NewSyscallError("accept", errno), delay)
		}
		if backoff.Sleep(l.ctx, delay) != nil {
			return
		}
	}
}

// isTemporary reports whether an http.Server would go on accepting after err.
func isTemporary(err error) bool {
	var temporary interface{ Temporary() bool }
	return errors.As(err, &temporary) && temporary.Temporary()
}

// startHandshake waits for a free slot, and then starts to read from c.
func (l *listener) startHandshake(c net.Conn) {
	if !l.takeSlot() {
		c.Close()
		return
	}
	h := newHalfOpen(c)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() != nil {
		c.Close()
		return
	}
	if l.tcpClosed.Load() {
		h.shortenKeyWait()
	}
	entry := l.halfOpen.PushBack(h)
	l.workers.Go(func() {
		l.serve(h)
		l.mu.Lock()
		l.halfOpen.Remove(entry)
		l.mu.Unlock()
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
		l.evictOverdue()
		select {
		case l.slots <- struct{}{}:
			return true
		case <-l.ctx.Done():
			return false
		case <-time.After(evictInterval):
		}
	}
}

// evictOverdue evicts the connections that have had time to send their Requests.
func (l *listener) evictOverdue() {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	for entry := l.halfOpen.Front(); entry != nil; entry = entry.Next() {
		entry.Value.(*halfOpen).evictIfOverdue(now)
	}
}

func (l *listener) reportDropped(remote netip.AddrPort, err error) {
	if l.config.Dropped != nil {
		l.config.Dropped(remote, err)
	}
}

// queue passes r to Next. If the backlog is full, it tells the peer that it is busy.
func (l *listener) queue(r *request) {
	select {
	case l.requests <- r:
	default:
		_ = r.Reject([]byte(verbs.BusyData)) // Reject fails only for too much private data
		_, remote := r.Addrs()
		l.reportDropped(remote, verbs.ErrBusy)
	}
}

// Next implements verbs.Listener.
func (l *listener) Next(ctx context.Context) (verbs.Request, error) {
	if l.ctx.Err() != nil {
		return nil, context.Cause(l.ctx)
	}
	for {
		select {
		case r := <-l.requests:
			if r != nil {
				return r, nil
			}
			wakeup.Send(l.flushed)
		case <-l.ctx.Done():
			return nil, context.Cause(l.ctx)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// TCP implements verbs.TCPListener.
func (l *listener) TCP() net.Listener { return l.tcp }

// CloseTCP implements verbs.TCPListener.
func (l *listener) CloseTCP() {
	l.closeSocket()
	l.shortenKeyWaits()
	l.workers.Wait()
	select {
	case l.requests <- nil:
	case <-l.ctx.Done():
	}
	select {
	case <-l.flushed:
	case <-l.ctx.Done():
	}
}

func (l *listener) closeSocket() {
	if !l.tcpClosed.Swap(true) {
		l.tcp.Close()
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
	if l.withdraw != nil {
		l.withdraw()
	}
	l.cancel(net.ErrClosed)
	l.closeSocket()
	l.mu.Lock()
	for e := l.halfOpen.Front(); e != nil; e = e.Next() {
		e.Value.(*halfOpen).close()
	}
	l.mu.Unlock()
	l.workers.Wait()
	for {
		select {
		case r := <-l.requests:
			if r != nil {
				_ = r.Reject(nil) // Reject fails only for too much private data
			}
		default:
			return
		}
	}
}
