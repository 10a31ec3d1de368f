package portmap

import (
	"cmp"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

// retryInterval is how often a Responder tries to bind a socket that it could not, and
// looks for devices if the system does not report them.
const retryInterval = 2 * time.Second

// A host says whether iwpmd needs the port. Tests replace the system's.
type host interface {
	// needsIWPMD reports whether the host has a device for which udev starts iwpmd.
	needsIWPMD() (bool, error)
	// watch calls changed whenever that may have changed, until stop returns.
	watch(changed func()) (stop func(), err error)
}

// A Responder answers port mapper Requests for a process's listeners. It holds one UDP
// socket for each address that has any. The zero value is ready, and is safe for
// concurrent use.
//
// iwpmd exits if the port is taken when it starts. So a Responder holds no socket while
// the host has an iWARP device, even if iwpmd is not running.
type Responder struct {
	// Port replaces iwpm.Port. Tests set it, and the two fields below.
	Port      uint16
	host      host
	perSecond int

	mu           sync.Mutex
	sockets      map[netip.Addr]*socket
	stopWatching func() // nil unless the host reports its changes
	retry        *time.Timer

	listenersMu sync.Mutex
	// listeners counts the listeners on each port of each address. Changing it needs both locks.
	listeners map[netip.Addr]map[uint16]int
}

// Announce has Requests for addr accepted, until withdraw is called, once. The IPv6
// wildcard includes IPv4. It never fails, since the listener works without it.
func (r *Responder) Announce(addr netip.AddrPort) (withdraw func()) {
	r.change(addr, 1)
	return func() { r.change(addr, -1) }
}

// change adds delta to the listeners on addr.
func (r *Responder) change(addr netip.AddrPort, delta int) {
	r.mu.Lock()
	r.countLocked(addr, delta)
	if addr.Addr() == netip.IPv6Unspecified() {
		r.countLocked(netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()), delta)
	}
	r.updateLocked()
	var stop func()
	if len(r.listeners) == 0 {
		stop, r.stopWatching = r.stopWatching, nil
	}
	r.mu.Unlock()
	if stop != nil {
		stop() // it waits for a call of update, which needs mu
	}
}

func (r *Responder) countLocked(addr netip.AddrPort, delta int) {
	r.listenersMu.Lock()
	defer r.listenersMu.Unlock()
	if r.listeners == nil {
		r.listeners = map[netip.Addr]map[uint16]int{}
		r.sockets = map[netip.Addr]*socket{}
	}
	ports := r.listeners[addr.Addr()]
	if ports == nil {
		ports = map[uint16]int{}
		r.listeners[addr.Addr()] = ports
	}
	ports[addr.Port()] += delta
	if ports[addr.Port()] == 0 {
		delete(ports, addr.Port())
	}
	if len(ports) == 0 {
		delete(r.listeners, addr.Addr())
	}
}

// isListening reports whether a TCP connection to addr would reach a listener.
func (r *Responder) isListening(addr netip.AddrPort) bool {
	wildcard := netip.IPv6Unspecified()
	if addr.Addr().Is4() {
		wildcard = netip.IPv4Unspecified()
	}
	r.listenersMu.Lock()
	defer r.listenersMu.Unlock()
	return r.listeners[addr.Addr()][addr.Port()] > 0 || r.listeners[wildcard][addr.Port()] > 0
}

func (r *Responder) update() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.updateLocked()
}

// updateLocked opens and closes sockets to suit the listeners and the host. If something
// fails, it is called again later.
func (r *Responder) updateLocked() {
	if r.retry != nil {
		r.retry.Stop()
	}
	r.closeSocketsLocked(func(addr netip.Addr) bool { return r.listeners[addr] == nil })
	if len(r.listeners) == 0 {
		return
	}
	h := cmp.Or[host](r.host, systemHost{})
	if r.stopWatching == nil {
		r.stopWatching, _ = h.watch(r.update) // on an error it stays nil
	}
	settled := r.stopWatching != nil
	switch needed, err := h.needsIWPMD(); {
	case err != nil:
		settled = false // not knowing is no reason to take the port, or to give it up
	case needed:
		r.closeSocketsLocked(func(netip.Addr) bool { return true })
	default:
		r.openSocketsLocked()
		settled = settled && len(r.sockets) == len(r.listeners)
	}
	if !settled {
		r.retry = time.AfterFunc(retryInterval, r.update)
	}
}

func (r *Responder) openSocketsLocked() {
	for addr := range r.listeners {
		if r.sockets[addr] != nil {
			continue
		}
		local := netip.AddrPortFrom(addr, cmp.Or(r.Port, iwpm.Port))
		// The usual error is that iwpmd has the port, and it then answers in this socket's place.
		if s, err := openSocket(local, cmp.Or(r.perSecond, maxRate), r.isListening); err == nil {
			r.sockets[addr] = s
		}
	}
}

func (r *Responder) closeSocketsLocked(match func(netip.Addr) bool) {
	for addr, s := range r.sockets {
		if match(addr) {
			s.close()
			delete(r.sockets, addr)
		}
	}
}
