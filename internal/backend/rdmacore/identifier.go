//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An identifier is an rdma_cm_id. Its owner keeps the device open, and makes
// sure that no call overlaps destroy.
type identifier struct {
	*handshake
	dev *device
	c   *rdmaCMID
	// onRequest takes a listener's requests, and must not block.
	onRequest func(*identifier, event)
	// holdRoute has the event that resolves the route kept in held, and not
	// acknowledged. Until it is, rdma_destroy_id cannot free the identifier.
	holdRoute bool
	held      atomic.Pointer[rdmaCMEvent]
}

func (d *device) newIdentifier(space uintptr) (*identifier, error) {
	created := new(*rdmaCMID)
	if errno := c.createID.try(addressOf(d.channel), uintptr(unsafe.Pointer(created)), 0, space); errno != 0 {
		return nil, d.failure("rdma_create_id", errno)
	}
	return d.adopt(*created), nil
}

func (d *device) adopt(raw *rdmaCMID) *identifier {
	id := &identifier{handshake: newHandshake(d.iwarp), dev: d, c: raw}
	d.mu.Lock()
	d.ids[raw] = id
	d.mu.Unlock()
	if d.removed() {
		id.end(verbs.ErrDeviceRemoved)
	}
	return id
}

// destroy frees the identifier. The kernel rejects a request that is open, and
// on InfiniBand and RoCE sends or answers a disconnection.
func (id *identifier) destroy() {
	id.releaseHeld()
	id.destroyThrough(brief)
}

func (id *identifier) destroyThrough(t turnstile) {
	id.dev.mu.Lock()
	delete(id.dev.ids, id.c)
	id.dev.mu.Unlock()
	t.enter()
	defer t.leave()
	c.destroyID.direct(addressOf(id.c))
}

// releaseHeld acknowledges the held event, and has none held from now on.
func (id *identifier) releaseHeld() {
	id.dev.mu.Lock()
	id.holdRoute = false
	id.dev.mu.Unlock()
	if e := id.held.Swap(nil); e != nil {
		c.ackCMEvent.direct(addressOf(e))
	}
}

// drainEvents hands each event of the channel to its identifier.
func (d *device) drainEvents() {
	d.eventsMu.Lock()
	defer d.eventsMu.Unlock()
	next := new(*rdmaCMEvent)
	for {
		contextsMu.RLock()
		failed := c.getCMEvent.direct(addressOf(d.channel), uintptr(unsafe.Pointer(next))) != 0
		contextsMu.RUnlock()
		if failed {
			return
		}
		d.dispatch(*next)
	}
}

func (d *device) dispatch(raw *rdmaCMEvent) {
	e := event{
		kind: raw.kind, status: raw.status, data: bytes.Clone(unsafe.Slice(raw.data, raw.dataLen)),
		initiatorDepth: int(raw.initiatorDepth), responderDepth: int(raw.responderDepth),
		ah: raw.ah, qpn: raw.qpn, qkey: raw.qkey,
	}
	subject, owner := raw.id, raw.id
	if e.kind == eventConnectRequest {
		owner = raw.listener
	}
	// Until the event is acknowledged, its identifier cannot be destroyed and
	// its address used again.
	d.mu.Lock()
	id := d.ids[owner]
	var onRequest func(*identifier, event)
	if id != nil {
		onRequest = id.onRequest
	}
	hold := id != nil && id.holdRoute && e.kind == eventRouteResolved && id.held.CompareAndSwap(nil, raw)
	d.mu.Unlock()
	if !hold {
		c.ackCMEvent.direct(addressOf(raw))
	}

	switch {
	case e.kind == eventDeviceRemoval:
		d.remove()
	case e.kind != eventConnectRequest:
		if id != nil {
			id.handle(e)
		}
	case onRequest != nil:
		onRequest(d.adopt(subject), e)
	default: // the listener has just closed
		d.adopt(subject).destroy()
	}
}

func (id *identifier) addrs() (local, remote netip.AddrPort) {
	return id.c.local.addrPort(), id.c.remote.addrPort()
}

// path returns the route that was resolved, or that a request came by.
func (id *identifier) path() *ibvSAPathRec {
	if id.c.pathsLen == 0 {
		return new(ibvSAPathRec)
	}
	return id.c.path
}

func setOption[T uint8 | ibvPathData](id *identifier, level, name uintptr, value *T) error {
	if errno := c.setOption.try(addressOf(id.c), level, name, uintptr(unsafe.Pointer(value)), unsafe.Sizeof(*value)); errno != 0 {
		return id.dev.failure("rdma_set_option", errno)
	}
	return nil
}

// checkDevice makes sure that the kernel chose the device that we did.
func (id *identifier) checkDevice() error {
	if id.c.verbs != nil && id.c.verbs.device == id.dev.ctx.device {
		return nil
	}
	other := "none"
	if id.c.verbs != nil {
		other = unix.ByteSliceToString(id.c.verbs.device.name[:])
	}
	return fmt.Errorf("%w: the kernel gives %v to another device than %s: %s",
		verbs.ErrNoDevice, id.c.local.addrPort().Addr(), id.dev.name, other)
}

// A new address reaches the GID table a moment after its interface has it.
const (
	gidWait  = 10 * time.Millisecond
	gidTries = 20
)

func (id *identifier) bind(addr netip.AddrPort) error {
	sa := newSockaddr(addr)
	for try := 1; ; try++ {
		contextsMu.RLock()
		errno := c.bindAddr.try(addressOf(id.c), uintptr(unsafe.Pointer(sa)))
		contextsMu.RUnlock()
		switch {
		case errno == 0:
			return id.checkDevice()
		case errno == syscall.EAGAIN: // from librdmacm's own context or domain
			return id.dev.shortage("protection domain", errno, 0)
		case errno != syscall.ENODEV && errno != syscall.EADDRNOTAVAIL || id.dev.removed():
			return id.dev.failure("rdma_bind_addr", errno)
		case try == gidTries:
			return fmt.Errorf("%w: %s has no GID for %v; is its link up?", verbs.ErrNoDevice, id.dev.name, addr.Addr())
		}
		time.Sleep(gidWait)
	}
}

// listen passes the requests for a bound identifier to onRequest, which owns them.
func (id *identifier) listen(onRequest func(*identifier, event)) syscall.Errno {
	id.dev.mu.Lock()
	id.onRequest = onRequest
	id.dev.mu.Unlock()
	contextsMu.RLock()
	defer contextsMu.RUnlock()
	// The kernel's backlog is only for events that have not been read.
	return c.listen.try(addressOf(id.c), verbs.DefaultBacklog)
}

// resolve runs one step of resolution, for which call asks the kernel.
func (id *identifier) resolve(ctx context.Context, p phase, timeout time.Duration, call func(ms uintptr) syscall.Errno) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	id.expect(p)
	if errno := call(uintptr(max(timeout.Milliseconds(), 1))); errno != 0 {
		if id.dev.removed() {
			return verbs.ErrDeviceRemoved
		}
		return resolutionError(errno)
	}
	// The kernel keeps the time, but may stretch it for a busy subnet manager.
	ctx, cancel := context.WithTimeoutCause(ctx, 2*timeout+time.Second, resolutionError(syscall.ETIMEDOUT))
	defer cancel()
	_, err := id.await(ctx)
	return err
}

func (id *identifier) resolveAddr(ctx context.Context, local netip.Addr, remote netip.AddrPort, timeout time.Duration) error {
	from, to := newSockaddr(netip.AddrPortFrom(local, 0)), newSockaddr(remote)
	err := id.resolve(ctx, resolvingAddr, timeout, func(ms uintptr) syscall.Errno {
		return c.resolveAddr.try(addressOf(id.c), uintptr(unsafe.Pointer(from)), uintptr(unsafe.Pointer(to)), ms)
	})
	if err != nil {
		return err
	}
	return id.checkDevice()
}

func (id *identifier) resolveRoute(ctx context.Context, timeout time.Duration) error {
	return id.resolve(ctx, resolvingRoute, timeout, func(ms uintptr) syscall.Errno {
		return c.resolveRoute.try(addressOf(id.c), ms)
	})
}

// setPath takes the place of resolveRoute.
func (id *identifier) setPath(ctx context.Context, path *ibvPathData) error {
	id.expect(resolvingRoute)
	if err := setOption(id, levelIB, optionPath, path); err != nil {
		return err
	}
	_, err := id.await(ctx)
	return err
}

// A connParam is an rdma_conn_param with room for its private data.
type connParam struct {
	rdmaConnParam
	buf [255]byte
}

// newConnParam is not inlined so that its result, which points into itself, is
// on the heap.
//
//go:noinline
func newConnParam(qpn uint32, p verbs.Params) *connParam {
	cp := &connParam{rdmaConnParam: rdmaConnParam{
		qpn: qpn, initiatorDepth: uint8(p.InitiatorDepth), responderDepth: uint8(p.ResponderDepth), flowControl: 1,
	}}
	cp.data, cp.dataLen = addressOf(&cp.buf), uint8(copy(cp.buf[:], p.PrivateData))
	return cp
}

// reject refuses a request and destroys its identifier. Nothing is lost if the
// peer has gone.
func (id *identifier) reject(data []byte) {
	cp := newConnParam(0, verbs.Params{PrivateData: data})
	_ = c.reject.do(addressOf(id.c), uintptr(unsafe.Pointer(&cp.buf)), uintptr(cp.dataLen))
	id.destroy()
}

func newSockaddr(addr netip.AddrPort) *sockaddr {
	sa, ip := new(sockaddr), addr.Addr()
	binary.BigEndian.PutUint16(sa[2:], addr.Port())
	if ip.Is4() {
		binary.NativeEndian.PutUint16(sa[:], unix.AF_INET)
		copy(sa[4:], ip.AsSlice())
		return sa
	}
	binary.NativeEndian.PutUint16(sa[:], unix.AF_INET6)
	copy(sa[8:], ip.AsSlice())
	if zone := ip.Zone(); zone != "" {
		index, _ := strconv.Atoi(zone)
		if iface, err := net.InterfaceByName(zone); err == nil {
			index = iface.Index
		}
		binary.NativeEndian.PutUint32(sa[24:], uint32(index))
	}
	return sa
}

// addrPort returns the address without a zone.
func (sa *sockaddr) addrPort() netip.AddrPort {
	ip := netip.AddrFrom4([4]byte(sa[4:]))
	if binary.NativeEndian.Uint16(sa[:]) == unix.AF_INET6 {
		ip = netip.AddrFrom16([16]byte(sa[8:])).Unmap()
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(sa[2:]))
}

// inZone gives a link-local address the interface that it needs.
func inZone(addr netip.AddrPort, iface string) netip.AddrPort {
	if ip := addr.Addr(); ip.Is6() && ip.IsLinkLocalUnicast() {
		return netip.AddrPortFrom(ip.WithZone(iface), addr.Port())
	}
	return addr
}
