package softiwarp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
	"github.com/rdmaconn/rdmaconn/qos"
)

// readHandshake reads a Request or a Reply, and nothing that follows it.
func readHandshake(r io.Reader, reply bool) (mpa.Handshake, error) {
	b := make([]byte, 0, 96)
	for {
		size, err := mpa.HandshakeLen(b, reply)
		if err != nil {
			return mpa.Handshake{}, err
		}
		if len(b) == size {
			return mpa.ParseHandshake(b, reply)
		}
		b = slices.Grow(b, size-len(b))
		n, err := r.Read(b[len(b):size])
		if b = b[:len(b)+n]; n == 0 && err != nil {
			return mpa.Handshake{}, err
		}
	}
}

// paramsOf returns what the peer says in h. A handshake without read depths
// sets no limit of its own.
func paramsOf(h mpa.Handshake) verbs.Params {
	p := verbs.Params{PrivateData: h.PrivateData, InitiatorDepth: maxReadDepth, ResponderDepth: maxReadDepth}
	if h.Enhanced {
		p.InitiatorDepth, p.ResponderDepth = min(int(h.ORD), maxReadDepth), min(int(h.IRD), maxReadDepth)
	}
	return p
}

func clampDepth(n int) int { return min(max(n, 0), maxReadDepth) }

// during runs a handshake under a context that also ends with the failure
// timeout and with q. Whatever it returns, other than nil, is q's failure.
func (q *qp) during(ctx context.Context, handshake func(context.Context) error) error {
	timeout := q.options.Timeout()
	bounded, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	q.mu.Lock()
	err := q.cause
	if err == nil && q.abort != nil {
		q.mu.Unlock()
		return errors.New("the queue pair has been used for a handshake already")
	}
	q.abort = cancel
	q.mu.Unlock()
	if err == nil {
		err = handshake(bounded)
	}
	if err == nil {
		return nil
	}
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded) {
		// The dialer's own timer may be just ahead of the context's.
		<-bounded.Done()
	}
	switch {
	case q.failed.Load():
		err = q.failure()
	case ctx.Err() != nil:
		err = ctx.Err()
	case bounded.Err() != nil:
		err = fmt.Errorf("%w: no answer %s within %v", verbs.ErrUnreachable, q.awaited, timeout)
	}
	q.fail(err)
	q.release()
	return err
}

// interruptible runs f, and ends its reads and writes on c when ctx ends.
func interruptible(ctx context.Context, c socket, f func() error) error {
	// Setting a deadline fails only once c is closed, which ends them too.
	stop := context.AfterFunc(ctx, func() { _ = c.SetDeadline(time.Unix(1, 0)) })
	if err := f(); stop() {
		return err
	}
	return ctx.Err()
}

// A halfCloser is a socket or a *net.TCPConn.
type halfCloser interface {
	io.ReadWriteCloser
	CloseWrite() error
	SetDeadline(time.Time) error
}

// hangUp sends a last message, and closes c once the peer has or wait is over:
// unread input would draw a reset, which may overtake the message.
func hangUp(c halfCloser, message []byte, wait time.Duration) error {
	defer c.Close()
	if err := c.SetDeadline(time.Now().Add(wait)); err != nil {
		return err
	}
	if _, err := c.Write(message); err != nil {
		return err
	}
	if err := c.CloseWrite(); err != nil {
		return err
	}
	_, _ = io.Copy(io.Discard, c) // however it ends, the message has had its time
	return nil
}

// terms are what a handshake has settled.
type terms struct {
	useCRC bool
	// ord and ird are this end's initiator and responder depths.
	ord, ird int
	// assumed means that the peer has not said how many Reads it serves.
	assumed bool
	// maybeSIW means that nothing in the handshake rules out Linux's siw.
	maybeSIW  bool
	peerClass qos.Class
}

// A link is a TCP connection that has been made ready for a queue pair.
type link struct {
	socket
	schedule schedule
	info     verbs.Info
}

// newLink takes over c and sets its timers. Each end calls it while the other is
// busy with its message.
func (q *qp) newLink(c *net.TCPConn) (l link, err error) {
	defer func() {
		if err != nil {
			c.Close()
		}
	}()
	raw, err := c.SyscallConn()
	if err != nil {
		return l, err
	}
	s := newSchedule(q.options, q.provider.config.inspects())
	if s.interval > 0 {
		err = c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: s.keepalive, Interval: s.interval, Count: s.count})
	}
	if err != nil {
		return l, fmt.Errorf("set TCP's keepalive: %w", bare(err))
	}
	l.schedule, l.info = s, verbs.Info{
		Local: addrOf(c.LocalAddr()), Remote: addrOf(c.RemoteAddr()), Path: q.path,
		Timers: qos.Timers{Keepalive: s.keepalive}, DetectionTime: s.limit,
		ClassApplied: canSetClass || q.options.Class.DSCP() == 0,
		Unapplied:    unapplied(q.options, q.path.FlowLabel != 0 && !labelled(q.path)),
	}
	if s.keepalive == 0 {
		l.info.Timers.Keepalive, l.info.DetectionTime = q.options.Timers.Keepalive, 0
	}
	if err := withFD(raw, func(fd uintptr) error { return limitRetransmission(fd, s) }); err != nil && !canInspect {
		l.info.Unapplied = append(l.info.Unapplied, fmt.Sprintf("FailureTimeout does not bound TCP's retransmissions: %v.", err))
		l.info.DetectionTime = 0
	}
	if q.provider.config.portable {
		l.socket = newPortableSocket(c, raw)
		return l, nil
	}
	l.socket, err = newSocket(c, raw)
	return l, err
}

// open starts the queue pair on l, which it takes over. start runs under tx.mu
// before anything can be posted.
func (q *qp) open(l link, t terms, start func()) error {
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	if q.tx.stopped {
		l.Close()
		return q.tx.cause
	}
	q.sock, q.info, q.terms = l.socket, l.info, t
	q.info.InitiatorDepth, q.info.ResponderDepth, q.info.PeerClass = t.ord, t.ird, t.peerClass
	// siw may leave its first frames unread, and holds its own until it has one.
	q.info.Lingers, q.info.PeerMaySendFirst = !t.maybeSIW, !t.maybeSIW
	if t.useCRC && t.maybeSIW {
		q.layout.align(l.keepRecords())
	}
	if !q.flushesByRead() && !canCountUnacknowledged {
		q.info.DetectionTime = 0 // as verbs.OpFlush asks
	}
	q.watch.schedule = l.schedule
	q.startWatchdog()
	start()
	q.isOpen.Store(true)
	signal(q.opening)
	return nil
}

// unapplied lists the settings that TCP has no use for.
func unapplied(o verbs.Options, flowLabel bool) (list []string) {
	const cm, qp = "iWARP's handshake is sent once, over TCP", "TCP does iWARP's acknowledging and resending"
	const rnr = "iWARP cannot tell a sender to wait"
	for _, s := range [...]struct {
		set       bool
		name, why string
	}{
		{o.Timers.CM.ResolveTimeout != 0, "Timers.CM.ResolveTimeout", "TCP resolves addresses by itself"},
		{o.Timers.CM.ResponseTimeout != 0, "Timers.CM.ResponseTimeout", cm},
		{o.Timers.CM.Retries != 0, "Timers.CM.Retries", cm},
		{o.Timers.QP.AckTimeout != 0, "Timers.QP.AckTimeout", qp},
		{o.Timers.QP.Retries != 0, "Timers.QP.Retries", qp},
		{o.Timers.QP.RNRDelay != 0, "Timers.QP.RNRDelay", rnr},
		{o.Timers.QP.RNRRetries != 0, "Timers.QP.RNRRetries", rnr},
		{o.Class.DSCP() != 0 && !canSetClass, "Class", "this system does not let a program set the DSCP"},
		{flowLabel, "Path.FlowLabel", "TCP carries a chosen one only over IPv6 on Linux"},
	} {
		if s.set {
			list = append(list, s.name+" is not in force: "+s.why+".")
		}
	}
	return list
}

func addrOf(a net.Addr) netip.AddrPort {
	tcp, _ := a.(*net.TCPAddr)
	ap := tcp.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

func withFD(raw syscall.RawConn, f func(fd uintptr) error) error {
	var err error
	if controlErr := raw.Control(func(fd uintptr) { err = f(fd) }); controlErr != nil {
		return controlErr
	}
	return err
}

// configure applies the options that a socket needs before its first packet.
func (c Config) configure(fd uintptr, ipv6 bool, class qos.Class) error {
	if class.DSCP() != 0 {
		if err := setClass(fd, ipv6, class); err != nil {
			return fmt.Errorf("set the traffic class: %w", err)
		}
	}
	if c.CongestionControl != "" {
		return setCongestionControl(fd, c.CongestionControl)
	}
	return nil
}

// badHandshake returns the error for a Reply that cannot be accepted.
func badHandshake(format string, args ...any) *terminateError {
	return violation(rdmap.BadHandshake, format, args...)
}
