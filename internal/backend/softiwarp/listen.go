package softiwarp

import (
	"bytes"
	"container/list"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
)

const (
	// maxHalfOpen bounds the half-open connections: those that a listener has
	// accepted from TCP and has not yet queued as requests. Any more wait in the
	// system's backlog.
	maxHalfOpen = 512
	// A connection that has sent no Request can be closed to make room for a new one,
	// after evictAfter and evictRoundTrips. That lets TCP resend a lost Request twice.
	evictAfter      = 750 * time.Millisecond
	evictRoundTrips = 10
	// maxQuoted is the most bytes of another protocol's greeting that are reported.
	maxQuoted = 64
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
	// withdraw, if not nil, stops the port mapper from answering for the listener.
	withdraw func()

	mu sync.Mutex
	// silent lists the half-open connections that have not sent an acceptable
	// Request, oldest first. Its values have the type *request.
	silent   list.List
	stopping bool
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
	tcp, err := lc.Listen(context.Background(), network, numbered.String())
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
		tcp:      tcp.(*net.TCPListener),
		requests: make(chan *request, min(backlog, maxQueueDepth)),
		slots:    make(chan struct{}, halfOpenLimit),
		closed:   make(chan struct{}),
	}
	if mapper := p.config.mapperFor(addr.Addr()); mapper != nil {
		l.withdraw = mapper.responder.Announce(l.Addr())
	}
	l.workers.Go(l.acceptLoop)
	return l, nil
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
		delay = verbs.NextShortageDelay(delay)
		if errno := verbs.DescriptorShortage(err); errno != nil && l.config.Shortage != nil {
			l.config.Shortage(os.NewSyscallError("accept", errno), delay)
		}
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
	r := &request{provider: l.provider, conn: c, accepted: time.Now(), listenerClass: l.config.Class}
	entry := l.silent.PushBack(r)
	l.workers.Go(func() {
		l.readRequest(r, entry)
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

// evictOldest closes the oldest silent connection that has had time to send its Request.
func (l *listener) evictOldest() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for entry := l.silent.Front(); entry != nil; entry = entry.Next() {
		r := entry.Value.(*request)
		late := time.Since(r.accepted) - evictAfter
		if late < 0 {
			return
		}
		if late >= evictRoundTrips*roundTripOf(r.conn) {
			l.silent.Remove(entry)
			r.conn.Close()
			return
		}
	}
}

// roundTripOf returns TCP's measure of c's round trip, or zero if that is unknown.
func roundTripOf(c *net.TCPConn) time.Duration {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0
	}
	info, _ := tcpState{raw}.tcpInfo() // on an error, its figures are zero
	return info.roundTrip
}

// readRequest reads r's Request and queues r, or else closes its connection. entry is
// r's place in l.silent.
func (l *listener) readRequest(r *request, entry *list.Element) {
	c := r.conn
	_, remote := r.Addrs()
	timeout := l.config.Timeout()
	ctx, cancel := liveness.WithHandshakeDeadline(context.Background(), remote.Addr(), r.accepted, timeout)
	defer cancel()
	var received bytes.Buffer
	err := interruptible(ctx, c, func() (err error) {
		r.handshake, err = readHandshake(io.TeeReader(c, &received), false)
		return err
	})
	if err == nil && !isSupported(r.handshake) {
		_ = sendAndClose(c, r.encodeReject(nil), timeout-time.Since(r.accepted)) // the request is dropped either way
		err = errors.ErrUnsupported
	}
	l.mu.Lock()
	l.silent.Remove(entry)
	stopping := l.stopping
	l.mu.Unlock()
	if err == nil {
		err = c.SetReadDeadline(time.Time{}) // this fails if c was evicted meanwhile
	}
	if err == nil {
		l.queue(r)
		return
	}
	// A peer that connects and leaves without a word is only checking the port.
	checkedPort := received.Len() == 0 && (errors.Is(err, io.EOF) || isReset(err))
	checkedPort = checkedPort || isPortCheck(r.handshake)
	if !stopping && !checkedPort {
		l.reportDropped(r, r.explainBadRequest(err, received.Bytes()))
	}
	c.Close()
}

// explainBadRequest describes err, which ended the wait for a Request after received.
func (r *request) explainBadRequest(err error, received []byte) error {
	switch {
	case errors.Is(err, mpa.ErrMalformed):
		return fmt.Errorf("%w: the peer sent %q, which is no valid MPA Request; it may be a plain TCP client",
			verbs.ErrProtocol, firstLine(r.conn, received))
	case errors.Is(err, errors.ErrUnsupported):
		return fmt.Errorf("%w: the peer asks for MPA markers, or a revision other than 1 or 2", verbs.ErrProtocol)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, net.ErrClosed):
		return fmt.Errorf("%w: it sent no MPA Request within %v; it may be a plain TCP client",
			verbs.ErrPeerLost, time.Since(r.accepted).Round(time.Millisecond))
	}
	return socketError(err)
}

// firstLine returns the start of what a peer sent, of which received has been read from
// c. It leaves out later lines, since those may hold credentials.
func firstLine(c *net.TCPConn, received []byte) []byte {
	text := make([]byte, maxQuoted)
	n := copy(text, received)
	// The rest of a first message has normally arrived. Errors only shorten the text.
	_ = c.SetReadDeadline(time.Now().Add(20 * time.Millisecond))
	if !bytes.Contains(received, []byte("\n")) {
		more, _ := c.Read(text[n:])
		n += more
	}
	line, _, _ := bytes.Cut(text[:n], []byte("\n"))
	return bytes.TrimSuffix(line, []byte("\r"))
}

func (l *listener) reportDropped(r *request, err error) {
	if l.config.Dropped != nil {
		_, remote := r.Addrs()
		l.config.Dropped(remote, err)
	}
}

// isSupported reports whether this package speaks the kind of MPA that req asks for.
func isSupported(req mpa.Handshake) bool {
	return !req.Markers && req.Revision >= 1 && req.Revision <= 2
}

// queue passes r to Next. If the backlog is full, it tells the peer that it is busy.
func (l *listener) queue(r *request) {
	select {
	case l.requests <- r:
	default:
		_ = r.Reject([]byte(verbs.BusyData)) // Reject fails only for too much private data
		l.reportDropped(r, verbs.ErrBusy)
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
	if l.withdraw != nil {
		l.withdraw()
	}
	close(l.closed)
	l.tcp.Close()
	l.mu.Lock()
	l.stopping = true
	for e := l.silent.Front(); e != nil; e = e.Next() {
		e.Value.(*request).conn.Close()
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
