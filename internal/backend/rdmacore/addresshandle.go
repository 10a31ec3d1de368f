//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"cmp"
	"container/list"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// maxHandles bounds the address handles of one datagram queue pair. Sending to
// more peers in turn costs a new handle for each datagram.
const maxHandles = 1024

// hopLimit is for RoCE, and for a global route header (GRH) that only the port asks for.
const hopLimit = 64

// A handleKey is what an address handle stands for.
type handleKey struct {
	addr     netip.Addr // the IP address on RoCE, the GID on InfiniBand
	lid      uint16
	sl, rate uint8
	grh      verbs.GRH // its HopLimit is zero if there is none
}

// An addressHandle is the device's record of how to reach a peer.
type addressHandle struct {
	key handleKey
	ah  uintptr
}

// A handleCache keeps the most recently used address handles.
type handleCache struct {
	// createMu is held while handles are created and destroyed. That can take a second
	// on RoCE, where the kernel looks for the neighbour, so sendMu is not held meanwhile.
	createMu sync.Mutex

	// The queue pair's sendMu guards this group.
	byKey map[handleKey]*list.Element
	order list.List // of addressHandle, the most recently used first
	// retired holds handles that have left the cache, and that sends may still be using.
	// They are destroyed before another is created.
	retired    []uintptr
	generation uint32 // the device's addressGeneration
	sweeps     uint32 // counts the calls of retireStale

	staleMu sync.Mutex
	// stale holds the addresses whose handles must be retired before the next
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

// retireStale retires the handles that were invalidated. It needs sendMu.
func (h *handleCache) retireStale() {
	h.staleMu.Lock()
	stale := h.stale
	h.stale = nil
	h.hasStale.Store(false)
	h.staleMu.Unlock()
	h.sweeps++
	for key, e := range h.byKey {
		if stale[key.addr] || stale[netip.Addr{}] {
			h.retire(e)
		}
	}
}

// retire needs sendMu.
func (h *handleCache) retire(e *list.Element) {
	handle := h.order.Remove(e).(addressHandle)
	delete(h.byKey, handle.key)
	h.retired = append(h.retired, handle.ah)
}

// find returns the handle for key, or zero. It needs sendMu.
func (h *handleCache) find(key handleKey, generation uint32) uintptr {
	if generation != h.generation {
		h.generation = generation
		h.invalidateAll()
	}
	if h.hasStale.Load() {
		h.retireStale()
	}
	e := h.byKey[key]
	if e == nil {
		return 0
	}
	h.order.MoveToFront(e)
	return e.Value.(addressHandle).ah
}

// add needs sendMu.
func (h *handleCache) add(key handleKey, ah uintptr) {
	if h.byKey == nil {
		h.byKey = make(map[handleKey]*list.Element)
	}
	h.byKey[key] = h.order.PushFront(addressHandle{key, ah})
}

// destroyAll needs createMu, and the queue pair must have ended.
func (h *handleCache) destroyAll() {
	for h.order.Len() > 0 {
		h.retire(h.order.Back())
	}
	destroyHandles(h.retired)
	h.retired = nil
}

func destroyHandles(handles []uintptr) {
	for _, ah := range handles {
		ffi.DestroyAH(ah)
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
	if q.provider.network == RoCE {
		m := q.marking.Load()
		grh := verbs.GRH{HopLimit: hopLimit, TrafficClass: m.trafficClass}
		return handleKey{addr: to.Addr.WithZone(""), sl: m.priority, grh: grh}
	}
	key := handleKey{addr: to.GID, lid: to.LID, sl: to.ServiceLevel, rate: to.Rate, grh: to.GRH}
	if key.grh.HopLimit == 0 && q.requiresGRH {
		key.grh.HopLimit = hopLimit
	}
	return key
}

// handleForMayUnlock returns the address handle for a destination. It needs q.sendMu,
// and releases it while it creates a handle.
func (q *datagramQP) handleForMayUnlock(to verbs.Destination) (uintptr, error) {
	h, key := &q.handles, q.handleKeyOf(to)
	if ah := h.find(key, q.dev.addressGeneration.Load()); ah != 0 {
		return ah, nil
	}
	q.sendMu.Unlock()
	h.createMu.Lock()
	defer h.createMu.Unlock()
	q.sendMu.Lock()
	if err := q.err(); err != nil {
		return 0, err
	}
	if ah := h.find(key, q.dev.addressGeneration.Load()); ah != 0 {
		return ah, nil
	}

	if h.order.Len() == maxHandles {
		h.retire(h.order.Back())
	}
	ah, err := q.createHandleMayUnlock(key)
	if errors.Is(err, verbs.ErrNoQueuePairs) && h.order.Len() > 0 { // as at the rdma cgroup's limit
		h.retire(h.order.Back())
		ah, err = q.createHandleMayUnlock(key)
	}
	return ah, cmp.Or(q.err(), err)
}

// createHandleMayUnlock destroys the retired handles, and adds a new one to the cache.
// It needs createMu and q.sendMu, and releases q.sendMu while it calls the device.
func (q *datagramQP) createHandleMayUnlock(key handleKey) (uintptr, error) {
	h := &q.handles
	if len(h.retired) > 0 {
		if err := q.awaitSendsLocked(0); err != nil {
			return 0, err
		}
	}
	retired, sweeps := h.retired, h.sweeps
	h.retired = nil
	q.sendMu.Unlock()
	destroyHandles(retired)
	ah, err := q.newHandle(key)
	q.sendMu.Lock()
	if err != nil {
		return 0, err
	}
	h.add(key, ah)
	if h.sweeps != sweeps { // another send has taken a change that may concern this handle
		h.invalidate(key.addr)
	}
	return ah, nil
}

func (q *datagramQP) newHandle(key handleKey) (uintptr, error) {
	attr, err := q.handleAttr(key)
	if err != nil {
		return 0, err
	}
	ah, errno := ffi.CreateAH(q.domain.pd, attr)
	switch errno {
	case 0:
		return ah, nil
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH:
		return 0, unreachable(errno)
	}
	return 0, q.dev.creationError("address handle", errno, 0)
}

// handleAttr returns the attributes for a new handle. On InfiniBand it sends from the
// port's first LID, because that is the one by which peers know this queue pair.
func (q *datagramQP) handleAttr(key handleKey) (*ffi.AHAttr, error) {
	attr := &ffi.AHAttr{Port: uint8(q.path.Port), DLID: key.lid, SL: key.sl, Rate: key.rate}
	if key.grh.HopLimit == 0 {
		return attr, nil
	}
	attr.Global = 1
	attr.DGID = key.addr.As16()
	attr.HopLimit, attr.TrafficClass, attr.FlowLabel = key.grh.HopLimit, key.grh.TrafficClass, key.grh.FlowLabel
	if q.provider.network == InfiniBand {
		if !key.addr.IsValid() {
			return nil, fmt.Errorf("%w: the GID of LID %d is unknown, and %s sends nothing without one",
				verbs.ErrUnreachable, key.lid, q.path.Device)
		}
		return attr, nil
	}
	if !key.addr.IsValid() || key.addr.Is4() != q.addr.Addr().Is4() {
		return nil, fmt.Errorf("%w: %v cannot be reached from %v", verbs.ErrUnreachable, key.addr, q.addr.Addr())
	}
	var err error
	attr.SGIDIndex, err = q.gidIndex()
	return attr, err
}

// gidIndex finds the bound address in the GID table, where its index can change.
func (q *datagramQP) gidIndex() (uint8, error) {
	if !ffi.HasGIDTable() {
		return 0, fmt.Errorf("%w: RoCE datagrams need rdma-core 32 or later", verbs.ErrNoDevice)
	}
	entries, errno := ffi.GIDTable(q.dev.ctx)
	if errno != 0 {
		return 0, q.dev.callError("ibv_query_gid_table", errno)
	}
	addr := q.addr.Addr()
	entries = slices.DeleteFunc(entries, func(e ffi.GIDEntry) bool {
		return int(e.Port) != q.path.Port || e.GID != addr.As16()
	})
	if len(entries) == 0 {
		return 0, fmt.Errorf("%w: %s has no GID for %v", verbs.ErrNoDevice, q.path.Device, addr)
	}
	entries = slices.DeleteFunc(entries, func(e ffi.GIDEntry) bool { return e.Type != ffi.GIDRoCEv2 })
	if len(entries) > 1 { // several interfaces have the address, as VLANs do a link-local one
		index, err := netinfo.Index(q.path.Interface)
		if err != nil {
			return 0, err
		}
		entries = slices.DeleteFunc(entries, func(e ffi.GIDEntry) bool { return int(e.IfIndex) != index })
	}
	if len(entries) == 0 || entries[0].Index > math.MaxUint8 {
		return 0, fmt.Errorf("%w: datagrams need RoCEv2, and %s has no such GID for %v among its first 256",
			verbs.ErrNoDevice, q.path.Device, addr)
	}
	return uint8(entries[0].Index), nil
}
