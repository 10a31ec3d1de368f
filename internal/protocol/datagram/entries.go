package datagram

import (
	"container/list"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"
)

var errForgotten = errors.New("the peer was forgotten")

// findLocked returns the entry for remote through via, or any entry for remote if
// via is nil. It returns nil if there is none.
func (t *Table) findLocked(remote netip.AddrPort, via *Socket) *peer {
	for _, p := range t.peers[remote] {
		if via == nil || p.addr.via == via {
			return p
		}
	}
	return nil
}

// socketOfLocked returns the socket that a is tied to, or nil if any will do. A
// socket that is closed, or belongs to another table, is ignored.
func (t *Table) socketOfLocked(a *Addr) *Socket {
	if a.via == nil || a.via.table != t || a.via.closed {
		return nil
	}
	return a.via
}

// containsLocked reports whether p is still in the table.
func (t *Table) containsLocked(p *peer) bool { return slices.Contains(t.peers[p.addr.remote], p) }

// outboundEntryLocked returns the entry for a peer that the application names, and
// marks it as used. It adds the entry if there is none.
func (t *Table) outboundEntryLocked(a *Addr, now time.Time) (*peer, error) {
	via := t.socketOfLocked(a)
	p := t.findLocked(a.remote, via)
	if p == nil {
		ip := a.remote.Addr()
		if !ip.IsValid() || ip.IsUnspecified() || ip.IsMulticast() || a.remote.Port() == 0 {
			return nil, fmt.Errorf("%w: a datagram needs a unicast address and a port", syscall.EINVAL)
		}
		hasRoom := t.makeRoomLocked(now)
		if !hasRoom {
			return nil, fmt.Errorf("%w: none of the %d peers can be evicted (see MaxPeers)",
				syscall.ENOBUFS, t.cfg.MaxPeers)
		}
		p = t.addLocked(a.remote, via)
	}
	t.markUsedLocked(p, now)
	return p, nil
}

// inboundEntryLocked returns the entry for a peer that has sent a request to s, and
// adds it if there is none. It returns nil if there is no room or s is closed.
func (t *Table) inboundEntryLocked(s *Socket, remote netip.AddrPort) *peer {
	if t.closed || s.closed {
		return nil
	}
	if p := t.findLocked(remote, s); p != nil {
		return p
	}
	if p := t.findLocked(remote, nil); p != nil && p.addr.via == nil {
		t.setSocketLocked(p, s)
		return p
	}
	// A recently used peer is not evicted, so that requests cannot flush the table.
	hasRoom := t.makeRoomLocked(time.Now().Add(-t.cfg.Timeout()))
	if !hasRoom {
		return nil
	}
	p := t.addLocked(remote, s)
	p.moveToFront(&t.unused)
	return p
}

// addLocked adds an entry, which is in no eviction list yet.
func (t *Table) addLocked(remote netip.AddrPort, via *Socket) *peer {
	ip := remote.Addr().WithZone("")
	h := t.hosts[ip]
	if h == nil {
		h = new(host)
		t.hosts[ip] = h
	}
	h.peers++
	p := &peer{addr: &Addr{network: t.cfg.Network, remote: remote, via: via}, host: h, anySocket: via == nil}
	p.checked = p.networkChanges()
	t.peers[remote] = append(t.peers[remote], p)
	t.counters.Peers++
	return p
}

// moveToFront makes p the last peer of lru to be evicted.
func (p *peer) moveToFront(lru *list.List) {
	if p.lru == lru {
		lru.MoveToFront(p.lruElement)
		return
	}
	p.leaveLRU()
	p.lru = lru
	p.lruElement = lru.PushFront(p)
}

// leaveLRU takes p out of its eviction list, if it is in one.
func (p *peer) leaveLRU() {
	if p.lru != nil {
		p.lru.Remove(p.lruElement)
		p.lru = nil
	}
}

// markUsedLocked makes p the last peer to be evicted.
func (t *Table) markUsedLocked(p *peer, now time.Time) {
	p.usedAt = now
	if !p.probingOff {
		p.moveToFront(&t.used)
	}
}

// makeRoomLocked evicts a peer if the table is full, and reports whether there is
// room. It evicts no peer that has been used after idleSince.
func (t *Table) makeRoomLocked(idleSince time.Time) bool {
	if t.counters.Peers < t.cfg.MaxPeers {
		return true
	}
	for _, lru := range []*list.List{&t.unused, &t.used} {
		for e := lru.Back(); e != nil; e = e.Prev() {
			p := e.Value.(*peer)
			if p.usedAt.After(idleSince) {
				break
			}
			if p.waiters == 0 {
				t.emitLocked(Evicted, p, nil)
				t.removeLocked(p)
				return true
			}
		}
	}
	return false
}

// removeLocked deletes an entry, and shuts its link down in an orderly way.
func (t *Table) removeLocked(p *peer) {
	t.disconnectLocked(p, errForgotten, afterWriter)
	p.cancelProbe()
	p.stopRecovery()
	t.setSenderLocked(p, senderKey{})
	p.leaveLRU()

	remote := p.addr.remote
	t.peers[remote] = slices.DeleteFunc(t.peers[remote], func(other *peer) bool { return other == p })
	if len(t.peers[remote]) == 0 {
		delete(t.peers, remote)
	}
	p.host.peers--
	if p.host.peers == 0 {
		delete(t.hosts, remote.Addr().WithZone(""))
	}
	t.counters.Peers--
	p.wake()
}

// detachPeersLocked takes the peers off a socket that is closing.
func (t *Table) detachPeersLocked(s *Socket) {
	if t.closed {
		return
	}
	for remote, entries := range t.peers {
		p := t.findLocked(remote, s)
		if p == nil {
			continue
		}
		if len(entries) > 1 {
			t.removeLocked(p) // the address has an entry for another socket
			continue
		}
		p.cancelProbe()
		p.anySocket = true
		t.setSocketLocked(p, nil)
	}
}
