package datagram

import (
	"container/list"
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var (
	errPeerChanged  = errors.New("the peer has restarted or moved")
	errLocalChanged = errors.New("the local address has changed")
)

// A peer is an entry of the table. Table.mu guards it.
type peer struct {
	addr *Addr
	host *host
	// anySocket means that each probe may choose the socket again. It is false for a
	// peer that contacted this end first, which expects replies from the same address.
	anySocket bool
	// lru is the eviction list that holds lruElement, or nil.
	lru        *list.List
	lruElement *list.Element
	usedAt     time.Time
	probingOff bool

	// waiters counts the goroutines that wait for changed to be closed. An entry with
	// waiters is not evicted.
	waiters int
	changed chan struct{}

	// id is what the peer last said about itself, and is zero until it has.
	id advert
	// sender is the peer's key in Table.senders, or zero.
	sender senderKey
	// dest is where datagrams go, and is valid only if resolved is set. It comes from
	// a SIDR reply or from a datagram of the peer's.
	dest     verbs.Destination
	resolved bool

	probeState
	linkState
}

// A host is what the peers at one IP address share.
type host struct {
	peers int
	// moves counts the changes of the host's hardware address.
	moves uint32
}

// State is what is known of a peer. conn.PeerInfo explains the fields.
type State struct {
	Addr      *Addr
	Connected bool
	MaxSize   int
	QPN       uint32
	Err       error
}

func (p *peer) state() State {
	s := State{Addr: p.addr, Connected: p.connected(), QPN: p.id.qpn, Err: p.lostErr}
	if s.Err == nil && !p.fellBack {
		s.Err = p.shortage
	}
	switch {
	case s.Err != nil: // no message can be sent
	case s.Connected:
		s.MaxSize = MaxMessage
	case p.resolved:
		s.MaxSize = p.dest.MTU
	case p.addr.via != nil:
		s.MaxSize = int(min(p.id.mtu, p.addr.via.own.mtu))
	}
	return s
}

// identified reports whether the peer has ever answered or sent a request.
func (p *peer) identified() bool { return p.id != advert{} }

// hasPath reports whether there is a destination or a link to send messages to.
func (p *peer) hasPath() bool { return p.resolved || p.connected() }

// wake makes the goroutines that are waiting for the peer look at it again.
func (p *peer) wake() {
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}

// setDestination records where the peer's datagrams go.
func (p *peer) setDestination(dest verbs.Destination) {
	if p.id.mtu != 0 {
		dest.MTU = min(dest.MTU, int(p.id.mtu))
	}
	p.dest = dest
	p.resolved = true
	p.wake()
}

// setSenderLocked attributes the datagrams with the given key to p, or none if the
// key is zero. A peer that had that key has lost its queue pair to p.
func (t *Table) setSenderLocked(p *peer, key senderKey) {
	if p.sender == key {
		return
	}
	delete(t.senders, p.sender)
	p.sender = key
	if key == (senderKey{}) {
		return
	}
	if former := t.senders[key]; former != nil {
		former.sender = senderKey{}
		// A C program may serve several ports with one queue pair. Peers that use
		// this library, which are those with an instance, never share one.
		if p.id.instance != 0 || former.id.instance != 0 {
			former.resolved = false
		}
	}
	t.senders[key] = p
}

// setSocketLocked changes the socket through which p is reached. via may be nil.
func (t *Table) setSocketLocked(p *peer, via *Socket) {
	t.disconnectLocked(p, errLocalChanged, afterWriter)
	t.setSenderLocked(p, senderKey{})
	p.addr = &Addr{network: t.cfg.Network, remote: p.addr.remote, via: via}
	p.resolved = false
	p.checked = p.networkChanges()
}

// setIdentityLocked records what the peer says about itself, and reports whether
// that shows it to have restarted or moved.
func (t *Table) setIdentityLocked(p *peer, id advert) (changed bool) {
	restarted := p.identified() && p.id.instance != id.instance
	// The handshake of a link gives the instance, but no queue pair to compare with.
	moved := p.id.qpn != 0 && (p.id.qpn != id.qpn || p.id.lid != id.lid)
	p.id = id

	var key senderKey
	if id.qpn != 0 {
		key = p.addr.via.senderKey(p.addr.remote.Addr(), id.lid, id.qpn)
	}
	t.setSenderLocked(p, key)
	if !restarted && !moved {
		return false
	}
	p.resolved = false
	// A shortage at the peer may have ended with the change, so the backoff starts again.
	p.redialBackoff = 0
	p.redialAt = p.holdDownUntil
	t.disconnectLocked(p, errPeerChanged, interruptWriter)
	return true
}

// requestedByLocked records that p has sent a SIDR or connection request as id.
func (t *Table) requestedByLocked(p *peer, id advert) {
	changed := t.setIdentityLocked(p, id)
	t.confirmLocked(p)
	if changed {
		t.emitLocked(Changed, p, nil)
	}
}
