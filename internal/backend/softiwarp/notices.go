package softiwarp

import (
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/notice"
)

// Two software ends exchange notices when a connection opens. The initiator describes
// the TCP connection as it sees it, and the responder compares that with its own view.
// If a proxy stands between them, TCP's acks come from the proxy, so each end then
// sends heartbeats. Otherwise they send no more notices.

// maxClockLead is how far, in milliseconds, the initiator's TCP clock may be ahead of the
// timestamp in its SYN. It allows for retransmissions of the SYN and of its answer.
const maxClockLead = 1 << 16

// processNumber names this process to its peers.
var processNumber = sync.OnceValue(func() uint64 { return 1 + rand.Uint64N(notice.MaxValue) })

// A tcpClock is a reading of the clock behind TCP's timestamps. Linux starts it at a
// random value, which depends on the connection's addresses.
type tcpClock struct {
	value uint32
	known bool
}

// A peerState is what the notices have said. tx.mu guards it.
type peerState struct {
	// version is the version of notices in use, or zero until the peer's hello.
	version uint8
	process uint64
	proxied bool
	// source, target and clock are the initiator's view of the connection.
	source, target notice.Address
	clock          tcpClock

	// askedAt is when this end sent what the peer's hello answers, and roundTrip is how
	// long that took. It reaches past a proxy, as TCP's measurement does not.
	askedAt   time.Time
	roundTrip time.Duration

	// received is how much of this end's output the peer's heartbeats have acknowledged.
	received       uint64
	heartbeatTimer *time.Timer
}

// expectsHeartbeats reports whether only input shows that the peer is alive. The caller
// holds tx.mu.
func (q *qp) expectsHeartbeats() bool { return q.peer.proxied && q.watchdog.keepalive > 0 }

// queueNotice adds a notice to the output. The caller holds tx.mu.
func (q *qp) queueNotice(kind notice.Kind, value uint64) {
	q.tx.notices = append(q.tx.notices, notice.Notice{Kind: kind, Value: value})
}

// queueHello adds the notices with which both ends finish. The caller holds tx.mu.
func (q *qp) queueHello() {
	hello := notice.Hello{Version: notice.Version, Flags: notice.LongFrames, Heartbeat: q.watchdog.heartbeatInterval()}
	if q.peer.proxied {
		hello.Flags |= notice.Proxied
	}
	q.queueNotice(notice.KindProcess, processNumber())
	q.tx.notices = append(q.tx.notices, hello.Notice())
}

// queueIntroduction adds the initiator's first notices. With the ready-to-receive
// message they fit in what a responder reads before Accept returns. The caller holds tx.mu.
func (q *qp) queueIntroduction() {
	local, remote := q.info.Local, q.info.Remote
	q.peer.target = notice.AddressOf(remote)
	q.peer.askedAt = time.Now()
	q.queueNotice(notice.KindSource, uint64(notice.AddressOf(local)))
	q.queueNotice(notice.KindTarget, uint64(q.peer.target))
	// A proxy on this host may have the same clock, if the system adds no random value.
	onThisHost := remote.Addr().IsLoopback() || remote.Addr() == local.Addr()
	if q.peer.clock.known && !onThisHost {
		q.queueNotice(notice.KindClock, uint64(q.peer.clock.value))
	}
	q.queueHello()
}

// handleNotice acts on a notice from the peer. The caller holds rx.mu.
func (q *qp) handleNotice(n notice.Notice) {
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	p := &q.peer
	if q.tx.stopped() {
		return
	}
	if p.version > 0 {
		if n.Kind == notice.KindHeartbeat {
			p.received = min(p.received+(n.Value-p.received)&notice.MaxValue, q.tx.written)
		}
		return
	}
	switch n.Kind {
	case notice.KindProcess:
		p.process = n.Value
	case notice.KindSource:
		p.source = notice.Address(n.Value)
	case notice.KindTarget:
		p.target = notice.Address(n.Value)
	case notice.KindClock:
		p.clock = tcpClock{value: uint32(n.Value), known: true}
	case notice.KindHello:
		q.handleHello(notice.ParseHello(n.Value))
	case notice.KindHeartbeat: // it has no meaning before the hello
	}
}

// handleHello settles how the ends watch each other, and how long this end's FPDUs may
// be. The caller holds rx.mu and tx.mu.
func (q *qp) handleHello(hello notice.Hello) {
	if hello.Version == 0 {
		return
	}
	p := &q.peer
	now := time.Now()
	p.version = min(hello.Version, notice.Version)
	p.roundTrip = now.Sub(p.askedAt)
	if q.negotiated.initiator {
		p.proxied = hello.Flags&notice.Proxied != 0
	} else {
		p.proxied = q.negotiated.mayHideProxy || p.isProxied(q.info.Remote, q.info.Local, q.negotiated.synClock)
		q.queueHello()
		q.rx.forSender.due = true
	}
	if hello.Flags&notice.LongFrames != 0 {
		q.layout.allowLongFPDUs()
		q.sock.stopRecords()
	}
	q.seesPastProxies.Store(true)
	if p.proxied && hello.Heartbeat > 0 {
		p.heartbeatTimer = q.afterFunc(hello.Heartbeat, func() {
			p.heartbeatTimer.Reset(hello.Heartbeat)
			q.sendHeartbeat()
		})
	}
	if w := &q.watchdog; w.watch.Joined() || p.proxied {
		w.inputAt = now
		w.checkAfter(now, 0)
	}
}

// isProxied reports whether the initiator's TCP connection may be another than the
// responder's, which has the given addresses and began with a SYN at the given clock.
//
// A translator of addresses (NAT) changes them as a proxy does, but passes TCP's
// timestamps on. Those prove nothing if only a port differs, since a proxy on the
// initiator's host then uses the same addresses, and may get the same clock.
func (p *peerState) isProxied(source, target netip.AddrPort, syn tcpClock) bool {
	seenSource, seenTarget := notice.AddressOf(source), notice.AddressOf(target)
	switch {
	case p.source == seenSource && p.target == seenTarget:
		return false
	case p.source.SameHost(seenSource) && p.target.SameHost(seenTarget):
		return true
	}
	// Linux uses the lowest bit of the reading as a flag.
	lead := (p.clock.value | 1) - syn.value
	return !p.clock.known || !syn.known || lead > maxClockLead
}

// sendHeartbeat sends a heartbeat, unless a notice is still waiting. The caller holds tx.mu.
func (q *qp) sendHeartbeat() {
	if len(q.tx.notices) == 0 {
		q.queueNotice(notice.KindHeartbeat, q.received.Load())
		q.transmit()
	}
}

// frameNotices frames the queued notices, and reports whether all fitted in b. The
// caller holds tx.mu.
func (q *qp) frameNotices(b *batch) bool {
	t := &q.tx
	for len(t.notices) > 0 {
		if !q.frameRequest(b, &workRequest{op: verbs.OpWrite, key: emptySTag, addr: t.notices[0].Offset()}) {
			return false
		}
		t.notices = t.notices[1:]
	}
	t.notices = nil
	return true
}
