package softiwarp

import (
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
	"github.com/rdmaconn/rdmaconn/internal/wire/notice"
)

// paths holds the evidence that the process's connections share.
var paths liveness.Table[pathKey]

// A pathKey is the same for connections that reach the same peer in the same way.
type pathKey struct {
	local, remote netip.Addr
	// These fields choose among the routes between two addresses.
	iface     string
	flowLabel uint32
	// process is the peer's number for itself, or zero if it has not said. Several
	// processes, and even hosts, can stand behind one address.
	process uint64
	// target is the address that was dialed, if the connection is or may be proxied.
	target notice.Address
	// byHeartbeat means that TCP's acks are no evidence.
	byHeartbeat bool
	// unprobed means that keepalives are off. Such a connection cannot watch for others.
	unprobed bool
}

// A pathMember is a queue pair on one path. It implements liveness.Member.
type pathMember struct {
	q   *qp
	key pathKey
}

// currentPath returns the key of the connection's path. The caller holds tx.mu.
func (q *qp) currentPath() pathKey {
	key := pathKey{
		local:       q.info.Local.Addr(),
		remote:      q.info.Remote.Addr(),
		iface:       q.path.Interface,
		flowLabel:   q.path.FlowLabel,
		byHeartbeat: q.expectsHeartbeats(),
		unprobed:    q.watchdog.keepalive == 0,
	}
	p := &q.peer
	if p.version > 0 {
		key.process = p.process
	}
	if p.version == 0 || p.proxied {
		key.target = p.target
	}
	return key
}

// joinPath puts the watchdog on the connection's path, which changes once if the peer
// sends a hello. The caller holds tx.mu.
func (q *qp) joinPath() {
	w := &q.watchdog
	if key := q.currentPath(); w.member == nil || w.member.key != key {
		w.member = &pathMember{q, key}
		paths.Join(key, &w.watch, w.member)
	}
}

// leavePath passes on what an open connection has heard, as it ends. The caller holds tx.mu.
func (q *qp) leavePath() {
	key := q.currentPath()
	paths.Report(key, &pathMember{q, key})
	q.watchdog.watch.Leave()
}

// LastHeard implements liveness.Member. A proxied connection has nothing to add to what
// its frequent checks report.
func (m *pathMember) LastHeard() time.Time {
	if m.key.byHeartbeat {
		return time.Time{}
	}
	now := time.Now()
	info, err := m.q.sock.tcpInfo()
	if err != nil || info.segmentsIn == 0 {
		return time.Time{}
	}
	return now.Add(-info.silence)
}

// Wake implements liveness.Member.
func (m *pathMember) Wake() {
	q := m.q
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	if q.watchdog.paused {
		q.checkPeer()
	}
}
