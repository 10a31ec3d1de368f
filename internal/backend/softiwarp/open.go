package softiwarp

import (
	"fmt"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A preparedConn is a TCP connection that is ready for a queue pair to use.
type preparedConn struct {
	socket
	timeouts timeouts
	info     verbs.Info
	// at is when the connection was prepared, and clock is TCP's clock at that time.
	at    time.Time
	clock tcpClock
}

// prepareConn sets c's timers and wraps it in a socket. It closes c if it fails.
// Each end calls it right after sending its handshake, while the peer is busy
// with that.
func (q *qp) prepareConn(c tcpConn) (conn preparedConn, err error) {
	defer func() {
		if err != nil {
			c.Close()
		}
	}()
	raw := c.raw()
	hasInfo := !q.provider.config.portable && c.socket != nil && tcpInfoWorks(raw)
	t := chooseTimeouts(q.options, hasInfo, c.setKeepAlive)
	conn.timeouts = t
	conn.at, conn.clock = time.Now(), tcpState{raw}.clock()
	conn.info = verbs.Info{
		Local:         addrOf(c.LocalAddr()),
		Remote:        addrOf(c.RemoteAddr()),
		Path:          q.path,
		Timers:        qos.Timers{Keepalive: t.keepalive},
		DetectionTime: t.limit,
		ClassApplied:  (canSetClass && c.socket != nil) || q.options.Class.DSCP() == 0,
		Unapplied:     unappliedSettings(q.options, q.path),
	}
	if !q.path.Local.IsValid() {
		conn.info.Path.Local = conn.info.Local.Addr()
	}
	if t.keepalive == 0 {
		conn.info.Timers.Keepalive = q.options.Timers.Keepalive
		conn.info.DetectionTime = 0
	}
	limitErr := withFD(raw, func(fd uintptr) error { return limitRetransmission(fd, t.openingLimit()) })
	if limitErr != nil && !t.useTCPInfo {
		note := fmt.Sprintf("FailureTimeout does not bound TCP's retransmissions: %v.", limitErr)
		conn.info.Unapplied = append(conn.info.Unapplied, note)
		conn.info.DetectionTime = 0
	}
	if q.provider.config.portable || c.isWrapped() {
		conn.socket = newPortableSocket(c)
		return conn, nil
	}
	conn.socket, err = newSocket(c.Conn.(*net.TCPConn), raw)
	return conn, err
}

// open starts the queue pair on conn, which it then owns. It calls start under
// tx.mu, before anything can be posted.
func (q *qp) open(conn preparedConn, n negotiated, start func()) error {
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	if q.tx.stopped() {
		conn.Close()
		return q.tx.cause
	}
	q.sock = conn.socket
	q.negotiated = n
	q.info = conn.info
	q.info.InitiatorDepth, q.info.ResponderDepth = n.ord, n.ird
	q.info.PeerClass = n.peerClass
	// siw may leave the first FPDUs unread, and sends none until it has read one.
	q.info.Lingers = !n.maybeSIW
	q.info.PeerMaySendFirst = !n.maybeSIW
	q.layout.keepTrailersWhole = n.useCRC && n.maybeSIW
	if !q.flushesByRead() {
		q.checkAckCount()
	}
	if n.initiator {
		q.peer.clock = conn.clock
	}
	q.peer.askedAt = conn.at
	q.seesPastProxies.Store(n.answersNotices)
	q.startWatchdog(conn.timeouts)
	q.tx.ackClock.Start()
	start()
	q.isOpen.Store(true)
	wakeup.Send(q.waiter.wakeUnopened)
	return nil
}

// unappliedSettings returns a sentence for each setting that TCP cannot apply.
func unappliedSettings(o verbs.Options, path provider.Path) (notes []string) {
	const (
		whyCM  = "iWARP's handshake is sent once, over TCP"
		whyQP  = "TCP does iWARP's acknowledging and resending"
		whyRNR = "iWARP cannot tell a sender to wait"
	)
	labelIgnored := path.FlowLabel != 0 && !usesFlowLabel(path)
	settings := [...]struct {
		set       bool
		name, why string
	}{
		{o.Timers.CM.ResolveTimeout != 0, "Timers.CM.ResolveTimeout", "TCP resolves addresses by itself"},
		{o.Timers.CM.ResponseTimeout != 0, "Timers.CM.ResponseTimeout", whyCM},
		{o.Timers.CM.Retries != 0, "Timers.CM.Retries", whyCM},
		{o.Timers.QP.AckTimeout != 0, "Timers.QP.AckTimeout", whyQP},
		{o.Timers.QP.Retries != 0, "Timers.QP.Retries", whyQP},
		{o.Timers.QP.RNRDelay != 0, "Timers.QP.RNRDelay", whyRNR},
		{o.Timers.QP.RNRRetries != 0, "Timers.QP.RNRRetries", whyRNR},
		{o.Class.DSCP() != 0 && !canSetClass, "Class", "this system does not let a program set the DSCP"},
		{labelIgnored, "Path.FlowLabel", "TCP carries a chosen one only over IPv6 on Linux"},
	}
	for _, s := range settings {
		if s.set {
			notes = append(notes, s.name+" is not in force: "+s.why+".")
		}
	}
	return notes
}
