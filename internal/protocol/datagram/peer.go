package datagram

import (
	"cmp"
	"container/list"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A peer is an entry of the table, and is under its lock.
type peer struct {
	addr *Addr
	host *host
	// routed means that we spoke first, and so may choose the socket again.
	routed bool
	// order is the list that holds place, or nil.
	order    *list.List
	place    *list.Element
	usedAt   time.Time
	unprobed bool

	// waiters wait for changed to be closed, and keep the entry from eviction.
	waiters int
	changed chan struct{}

	id     advert
	sender sender
	// to is good if resolved. It comes from a SIDR reply or from a datagram.
	to       verbs.Destination
	resolved bool

	doubt
	connection
}

// A host is what the peers at one IP address share.
type host struct {
	peers int
	moves uint32
}

func (p *peer) wake() {
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}

func (p *peer) state() State {
	s := State{Addr: p.addr, Connected: p.connected(), QPN: p.id.qpn, Err: p.lost}
	if s.Err == nil && !p.fallen {
		s.Err = p.shortage
	}
	switch {
	case s.Err != nil:
	case s.Connected:
		s.MaxSize = MaxMessage
	case p.resolved:
		s.MaxSize = p.to.MTU
	case p.addr.via != nil:
		s.MaxSize = int(min(p.id.mtu, p.addr.via.own.mtu))
	}
	return s
}

// setDestination notes where the peer's datagrams go.
func (p *peer) setDestination(to verbs.Destination) {
	if p.id.mtu != 0 {
		to.MTU = min(to.MTU, int(p.id.mtu))
	}
	p.to, p.resolved = to, true
	p.wake()
}

// find returns the entry for remote through via, or any for it if via is nil.
func (t *Table) find(remote netip.AddrPort, via *Socket) *peer {
	for _, p := range t.peers[remote] {
		if via == nil || p.addr.via == via {
			return p
		}
	}
	return nil
}

// lookup returns the entry for a, or nil, and the socket that it must have.
func (t *Table) lookup(a *Addr) (*peer, *Socket) {
	via := a.via
	if via != nil && (via.table != t || via.closed) {
		via = nil
	}
	return t.find(a.remote, via), via
}

// use returns the entry for a peer that the application names, and makes one if
// there is none.
func (t *Table) use(a *Addr, now time.Time) (*peer, error) {
	p, via := t.lookup(a)
	if p == nil {
		if ip := a.remote.Addr(); !ip.IsValid() || ip.IsUnspecified() || ip.IsMulticast() || a.remote.Port() == 0 {
			return nil, fmt.Errorf("%w: a datagram needs a unicast address and a port", syscall.EINVAL)
		}
		if !t.makeRoom(now) {
			return nil, fmt.Errorf("%w: none of the %d peers can be evicted (see MaxPeers)", syscall.ENOBUFS, t.cfg.MaxPeers)
		}
		p = t.add(a.remote, via)
	}
	t.touch(p, now)
	return p, nil
}

// meet returns the entry for a peer that has spoken to s, or nil if there is no
// room. Only the long idle make way for it, so that requests cannot flush the table.
func (t *Table) meet(s *Socket, remote netip.AddrPort) *peer {
	if t.closed || s.closed {
		return nil
	}
	if p := t.find(remote, s); p != nil {
		return p
	}
	if p := t.find(remote, nil); p != nil && p.addr.via == nil {
		t.move(p, s)
		return p
	}
	if !t.makeRoom(time.Now().Add(-t.cfg.Timeout())) {
		return nil
	}
	p := t.add(remote, s)
	t.file(p, &t.strangers)
	return p
}

func (t *Table) add(remote netip.AddrPort, via *Socket) *peer {
	ip := remote.Addr().WithZone("")
	if t.hosts[ip] == nil {
		t.hosts[ip] = new(host)
	}
	p := &peer{addr: &Addr{network: t.cfg.Network, remote: remote, via: via}, host: t.hosts[ip], routed: via == nil}
	p.host.peers++
	p.seen = p.epoch()
	t.peers[remote] = append(t.peers[remote], p)
	t.counters.Peers++
	return p
}

// file puts p at the front of order, or in no list if that is nil.
func (t *Table) file(p *peer, order *list.List) {
	if p.order != nil && p.order == order {
		order.MoveToFront(p.place)
		return
	}
	if p.order != nil {
		p.order.Remove(p.place)
	}
	if p.order = order; order != nil {
		p.place = order.PushFront(p)
	}
}

func (t *Table) touch(p *peer, now time.Time) {
	if p.usedAt = now; !p.unprobed {
		t.file(p, &t.regulars)
	}
}

// makeRoom evicts, if it must, a stranger or a peer unused since idleSince.
func (t *Table) makeRoom(idleSince time.Time) bool {
	if t.counters.Peers < t.cfg.MaxPeers {
		return true
	}
	for _, order := range []*list.List{&t.strangers, &t.regulars} {
		for e := order.Back(); e != nil; e = e.Prev() {
			if p := e.Value.(*peer); p.usedAt.After(idleSince) {
				break
			} else if p.waiters == 0 {
				t.emit(Evicted, p, nil)
				t.remove(p)
				return true
			}
		}
	}
	return false
}

var errForgotten = errors.New("the peer was forgotten")

func (t *Table) remove(p *peer) {
	t.disconnect(p, errForgotten, false)
	abandon(&p.probe)
	p.stopRecovery()
	t.setSender(p, sender{})
	t.file(p, nil)
	remote := p.addr.remote
	if t.peers[remote] = slices.DeleteFunc(t.peers[remote], func(other *peer) bool { return other == p }); len(t.peers[remote]) == 0 {
		delete(t.peers, remote)
	}
	if p.host.peers--; p.host.peers == 0 {
		delete(t.hosts, remote.Addr().WithZone(""))
	}
	t.counters.Peers--
	p.wake()
}

// holds reports whether p is still in the table.
func (t *Table) holds(p *peer) bool { return slices.Contains(t.peers[p.addr.remote], p) }

// setSender says whose datagrams are p's. A peer that they used to be from has
// lost its queue pair.
func (t *Table) setSender(p *peer, from sender) {
	if p.sender == from {
		return
	}
	delete(t.senders, p.sender)
	if p.sender = from; from == (sender{}) {
		return
	}
	if former := t.senders[from]; former != nil {
		former.sender = sender{}
		// A C program may answer for several ports with one queue pair.
		former.resolved = former.resolved && p.id.instance == 0 && former.id.instance == 0
	}
	t.senders[from] = p
}

// move has p spoken to through another socket, or none.
func (t *Table) move(p *peer, via *Socket) {
	t.disconnect(p, errRerouted, false)
	t.setSender(p, sender{})
	p.addr = &Addr{network: t.cfg.Network, remote: p.addr.remote, via: via}
	p.resolved, p.seen = false, p.epoch()
}

var errRerouted = errors.New("the local address has changed")

// evacuate takes the peers off a socket that is closing.
func (t *Table) evacuate(s *Socket) {
	if t.closed {
		return
	}
	for remote, entries := range t.peers {
		switch p := t.find(remote, s); {
		case p == nil:
		case len(entries) > 1:
			t.remove(p)
		default:
			abandon(&p.probe)
			p.routed = true
			t.move(p, nil)
		}
	}
}

// identify notes what the peer is now, and reports whether that is news.
func (t *Table) identify(p *peer, id advert) bool {
	was := p.id
	// A connection tells only the instance.
	changed := was.instance != id.instance && was != (advert{}) || was.qpn != 0 && (was.qpn != id.qpn || was.lid != id.lid)
	p.id = id
	if id.qpn == 0 {
		t.setSender(p, sender{})
	} else {
		t.setSender(p, p.addr.via.sender(p.addr.remote.Addr(), id.lid, id.qpn))
	}
	if changed {
		p.resolved = false
		p.redialBackoff, p.redialAt = 0, p.heldUntil // its shortage may have gone with it
		t.disconnect(p, errChanged, true)
	}
	return changed
}

var errChanged = errors.New("the peer has restarted or moved")

// introduce notes what a peer says of itself in a SIDR request. A datagram has
// no source port, so that is how later ones get their sender's.
func (t *Table) introduce(s *Socket, remote netip.AddrPort, id advert) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.meet(s, remote); p != nil {
		t.recognise(p, id)
	}
}

// recognise notes that p has been heard from as id.
func (t *Table) recognise(p *peer, id advert) {
	changed := t.identify(p, id)
	if t.confirm(p); changed {
		t.emit(Changed, p, nil)
	}
}

// visit calls do for each entry of a, and reports whether there was one.
func (t *Table) visit(a *Addr, do func(*peer)) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return false
	}
	entries := slices.Clone(t.peers[a.remote])
	for _, p := range entries {
		do(p)
	}
	return len(entries) > 0
}

// Forget removes a peer, and ends its connection in good order.
func (t *Table) Forget(a *Addr) { t.visit(a, t.remove) }

// Confirm notes that the application knows a peer to be well.
func (t *Table) Confirm(a *Addr) { t.visit(a, t.confirm) }

// SetProbing says whether a peer may be asked again once it has answered. One
// that may not is never evicted.
func (t *Table) SetProbing(a *Addr, on bool) error {
	if a.Nameless() {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.Err(); err != nil {
		return err
	}
	now := time.Now()
	if _, err := t.use(a, now); err != nil {
		return err
	}
	for _, p := range t.peers[a.remote] {
		t.file(p, nil)
		p.unprobed = !on
		t.touch(p, now)
		if !on && p.resolved && p.lost == nil {
			abandon(&p.probe)
			p.wake()
		}
	}
	return nil
}

// State returns what is known of a peer, without asking it.
func (t *Table) State(a *Addr) (State, bool) {
	if a.Nameless() {
		return a.namelessState(), true
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	p, _ := t.lookup(a)
	if p == nil || t.closed {
		return State{}, false
	}
	return p.state(), true
}

func (a *Addr) namelessState() State {
	own := *a
	return State{Addr: &own, MaxSize: cmp.Or(a.back.MTU, int(a.via.own.mtu)), QPN: a.back.QPN}
}
