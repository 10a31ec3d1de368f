//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"container/list"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// maxHandles bounds the address handles of one datagram queue pair. Sending to
// more peers in turn costs a new handle for each datagram.
const maxHandles = 1024

// hopLimit is for packets with a network header.
const hopLimit = 64

// A handleKey is the part of a Destination that an address handle stands for.
type handleKey struct {
	addr netip.Addr // the IP address on RoCE, the GID on InfiniBand
	lid  uint16
	sl   uint8
}

// An addressHandle is the device's record of how to reach a peer.
type addressHandle struct {
	key handleKey
	ah  uintptr
}

// A handleCache keeps the most recently used address handles. The queue pair's
// sendMu guards the first group of fields.
type handleCache struct {
	byKey      map[handleKey]*list.Element
	order      list.List // of addressHandle, the most recently used first
	generation uint32    // the device's addressGeneration

	staleMu sync.Mutex
	// stale holds the addresses whose handles must be destroyed before the next
	// send. The zero Addr stands for all.
	stale    map[netip.Addr]bool
	hasStale atomic.Bool
}

// invalidate marks the handles for addr as stale. It does not need sendMu.
func (h *handleCache) invalidate(addr netip.Addr) {
	h.staleMu.Lock()
	defer h.staleMu.Unlock()
	if h.stale == nil {
		h.stale = make(map[netip.Addr]bool)
	}
	if len(h.stale) >= maxHandles {
		addr = netip.Addr{}
	}
	h.stale[addr.WithZone("")] = true
	h.hasStale.Store(true)
}

func (h *handleCache) invalidateAll() { h.invalidate(netip.Addr{}) }

// destroyStale destroys the handles that were invalidated. It needs sendMu, and no
// send may be outstanding.
func (h *handleCache) destroyStale() {
	h.staleMu.Lock()
	stale := h.stale
	h.stale = nil
	h.hasStale.Store(false)
	h.staleMu.Unlock()
	for key, e := range h.byKey {
		if stale[key.addr] || stale[netip.Addr{}] {
			h.destroy(e)
		}
	}
}

// destroy needs sendMu.
func (h *handleCache) destroy(e *list.Element) {
	handle := h.order.Remove(e).(addressHandle)
	delete(h.byKey, handle.key)
	ffi.DestroyAH(handle.ah)
}

// clear destroys every handle. It needs sendMu.
func (h *handleCache) clear() {
	for h.order.Len() > 0 {
		h.destroy(h.order.Back())
	}
}

// networkChanged invalidates every handle, even if the change is to one
// neighbour, because that neighbour may be a gateway.
func (q *datagramQP) networkChanged(change verbs.Change) {
	if change.Interface == "" || change.Interface == q.path.Interface {
		q.handles.invalidateAll()
	}
}

func (q *datagramQP) handleKeyOf(to verbs.Destination) handleKey {
	if q.provider.network == InfiniBand {
		return handleKey{addr: to.GID, lid: to.LID, sl: to.ServiceLevel}
	}
	return handleKey{addr: to.Addr.WithZone("")}
}

// handleForLocked returns the address handle for a destination. It needs q.sendMu.
func (q *datagramQP) handleForLocked(to verbs.Destination) (uintptr, error) {
	h := &q.handles
	if generation := q.dev.addressGeneration.Load(); generation != h.generation {
		h.generation = generation
		h.invalidateAll()
	}
	if h.hasStale.Load() {
		if err := q.awaitSendsLocked(0); err != nil {
			return 0, err
		}
		h.destroyStale()
	}
	key := q.handleKeyOf(to)
	if e := h.byKey[key]; e != nil {
		h.order.MoveToFront(e)
		return e.Value.(addressHandle).ah, nil
	}
	return q.createHandleLocked(key)
}

// createHandleLocked adds a handle to the cache. It needs q.sendMu.
func (q *datagramQP) createHandleLocked(key handleKey) (uintptr, error) {
	h := &q.handles
	// There are more handles than outstanding sends, so no send uses the oldest.
	if h.order.Len() == maxHandles {
		h.destroy(h.order.Back())
	}
	attr, err := q.handleAttr(key)
	if err != nil {
		return 0, err
	}
	ah, errno := ffi.CreateAH(q.domain.pd, attr)
	if errno == syscall.EAGAIN && h.order.Len() > 0 { // the rdma cgroup's limit has been reached
		if err := q.awaitSendsLocked(0); err != nil {
			return 0, err
		}
		h.destroy(h.order.Back())
		ah, errno = ffi.CreateAH(q.domain.pd, attr)
	}
	switch errno {
	case 0:
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH:
		return 0, unreachable(errno)
	default:
		return 0, q.dev.creationError("address handle", errno, 0)
	}
	if h.byKey == nil {
		h.byKey = make(map[handleKey]*list.Element)
	}
	h.byKey[key] = h.order.PushFront(addressHandle{key, ah})
	return ah, nil
}

// handleAttr returns the attributes for a new handle.
func (q *datagramQP) handleAttr(key handleKey) (*ffi.AHAttr, error) {
	attr := &ffi.AHAttr{
		Port:         uint8(q.path.Port),
		DLID:         key.lid,
		SL:           key.sl,
		DGID:         key.addr.As16(),
		HopLimit:     hopLimit,
		TrafficClass: q.cfg.Class.TrafficClass(),
	}
	if q.provider.network == InfiniBand {
		// Only a peer in another subnet needs a network header.
		if key.addr.IsValid() && [8]byte(attr.DGID[:]) != [8]byte(q.gid[:]) {
			attr.Global = 1
		}
		return attr, nil
	}
	if !key.addr.IsValid() || key.addr.Is4() != q.addr.Addr().Is4() {
		return nil, fmt.Errorf("%w: %v cannot be reached from %v", verbs.ErrUnreachable, key.addr, q.addr.Addr())
	}
	index, err := q.gidIndex()
	if err != nil {
		return nil, err
	}
	attr.Global = 1
	attr.SGIDIndex = index
	return attr, nil
}

// gidIndex finds the bound address in the GID table, where its index can change.
func (q *datagramQP) gidIndex() (uint8, error) {
	if !ffi.HasGIDTable() {
		return 0, fmt.Errorf("%w: RoCE datagrams need rdma-core 32 or later", verbs.ErrNoDevice)
	}
	if iface, err := net.InterfaceByName(q.path.Interface); err == nil {
		entries, _ := ffi.GIDTable(q.dev.ctx)
		for _, e := range entries {
			onInterface := int(e.Port) == q.path.Port && int(e.IfIndex) == iface.Index
			if onInterface && e.Type == ffi.GIDRoCEv2 && e.GID == q.addr.Addr().As16() && e.Index <= 0xff {
				return uint8(e.Index), nil
			}
		}
	}
	return 0, fmt.Errorf("%w: %s has no RoCEv2 GID for %v", verbs.ErrNoDevice, q.dev.name, q.addr.Addr())
}
