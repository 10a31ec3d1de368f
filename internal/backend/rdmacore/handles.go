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
	"unsafe"

	"github.com/ebitengine/purego"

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

type handle struct {
	key handleKey
	ah  uintptr
}

// A handleCache keeps the most recently used address handles, under sendMu.
type handleCache struct {
	byKey map[handleKey]*list.Element
	order list.List // of handle, the most recent first
	era   uint32    // the device's addressGeneration

	// suspects are the addresses whose handles must go, the zero Addr for all.
	suspectMu   sync.Mutex
	suspects    map[netip.Addr]bool
	hasSuspects atomic.Bool
}

// suspect has the handles for addr made anew. It needs no sendMu.
func (h *handleCache) suspect(addr netip.Addr) {
	h.suspectMu.Lock()
	defer h.suspectMu.Unlock()
	if h.suspects == nil {
		h.suspects = make(map[netip.Addr]bool)
	}
	if len(h.suspects) >= maxHandles {
		addr = netip.Addr{}
	}
	h.suspects[addr.WithZone("")] = true
	h.hasSuspects.Store(true)
}

func (h *handleCache) takeSuspects() map[netip.Addr]bool {
	h.suspectMu.Lock()
	defer h.suspectMu.Unlock()
	suspects := h.suspects
	h.suspects = nil
	h.hasSuspects.Store(false)
	return suspects
}

func (h *handleCache) drop(e *list.Element) {
	dropped := h.order.Remove(e).(handle)
	delete(h.byKey, dropped.key)
	_ = c.destroyAH.do(dropped.ah)
}

func (h *handleCache) clear() {
	for h.order.Len() > 0 {
		h.drop(h.order.Back())
	}
}

// changed drops every handle, even for one neighbour: it may be a gateway.
func (q *datagramQP) changed(change verbs.Change) {
	if change.Interface == "" || change.Interface == q.path.Interface {
		q.handles.suspect(netip.Addr{})
	}
}

func (q *datagramQP) keyOf(to verbs.Destination) handleKey {
	if q.provider.network == InfiniBand {
		return handleKey{addr: to.GID, lid: to.LID, sl: to.ServiceLevel}
	}
	return handleKey{addr: to.Addr.WithZone("")}
}

// handleFor returns the address handle that leads to a destination.
func (q *datagramQP) handleFor(to verbs.Destination) (uintptr, error) {
	h, key := &q.handles, q.keyOf(to)
	if era := q.dev.addressGeneration.Load(); era != h.era {
		h.era = era
		h.suspect(netip.Addr{})
	}
	if h.hasSuspects.Load() {
		if err := q.dropSuspects(); err != nil {
			return 0, err
		}
	}
	if e := h.byKey[key]; e != nil {
		h.order.MoveToFront(e)
		return e.Value.(handle).ah, nil
	}
	// With more handles than sends, the oldest handle is in use by none.
	if h.order.Len() == maxHandles {
		h.drop(h.order.Back())
	}
	attr, err := q.attributesOf(key)
	if err != nil {
		return 0, err
	}
	ah, errno := c.createAH.create(q.domain.pd, uintptr(unsafe.Pointer(attr)))
	if errno == syscall.EAGAIN && h.order.Len() > 0 { // the cgroup counts them
		if err := q.awaitSends(0); err != nil {
			return 0, err
		}
		h.drop(h.order.Back())
		ah, errno = c.createAH.create(q.domain.pd, uintptr(unsafe.Pointer(attr)))
	}
	switch errno {
	case 0:
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH:
		return 0, unreachable(errno)
	default:
		return 0, q.dev.shortage("address handle", errno, 0)
	}
	if h.byKey == nil {
		h.byKey = make(map[handleKey]*list.Element)
	}
	h.byKey[key] = h.order.PushFront(handle{key, ah})
	return ah, nil
}

func (q *datagramQP) dropSuspects() error {
	if err := q.awaitSends(0); err != nil {
		return err
	}
	h := &q.handles
	suspects := h.takeSuspects()
	for key, e := range h.byKey {
		if suspects[key.addr] || suspects[netip.Addr{}] {
			h.drop(e)
		}
	}
	return nil
}

// attributesOf returns the attributes of a handle.
func (q *datagramQP) attributesOf(key handleKey) (*ibvAHAttr, error) {
	attr := &ibvAHAttr{
		port: uint8(q.path.Port), dlid: key.lid, sl: key.sl,
		dgid: key.addr.As16(), hopLimit: hopLimit, trafficClass: q.cfg.Class.TrafficClass(),
	}
	if q.provider.network == InfiniBand {
		// Only a peer in another subnet needs a network header.
		if key.addr.IsValid() && [8]byte(attr.dgid[:]) != [8]byte(q.gid[:]) {
			attr.global = 1
		}
		return attr, nil
	}
	if !key.addr.IsValid() || key.addr.Is4() != q.addr.Addr().Is4() {
		return nil, fmt.Errorf("%w: %v cannot be reached from %v", verbs.ErrUnreachable, key.addr, q.addr.Addr())
	}
	index, err := q.gidIndex()
	attr.global, attr.sgidIndex = 1, index
	return attr, err
}

// gidIndex finds the bound address in the GID table, where it may have moved.
func (q *datagramQP) gidIndex() (uint8, error) {
	if c.queryGIDTable == 0 {
		return 0, fmt.Errorf("%w: RoCE datagrams need rdma-core 32 or later", verbs.ErrNoDevice)
	}
	iface, err := net.InterfaceByName(q.path.Interface)
	if err != nil {
		return 0, q.errNoGID()
	}
	// The call fails if the entries in use, of all ports, do not fit.
	for size := 32; size <= 1<<15; size *= 4 {
		entries := make([]ibvGIDEntry, size)
		n, _, _ := purego.SyscallN(uintptr(c.queryGIDTable), addressOf(q.dev.ctx),
			uintptr(unsafe.Pointer(&entries[0])), uintptr(size), 0, unsafe.Sizeof(entries[0]))
		if int(n) < 0 {
			continue
		}
		for _, e := range entries[:n] {
			if int(e.port) == q.path.Port && e.kind == gidRoCEv2 && int(e.ifindex) == iface.Index &&
				e.gid == q.addr.Addr().As16() && e.index <= 0xff {
				return uint8(e.index), nil
			}
		}
		break
	}
	return 0, q.errNoGID()
}
