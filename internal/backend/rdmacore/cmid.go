//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A cmID is an identifier of the connection manager, which is its equivalent of a
// socket. Its owner keeps the device open, and makes sure that no call overlaps
// destroy.
type cmID struct {
	*handshake
	dev *device
	raw *ffi.CMID

	// onRequest takes a listener's requests, and must not block. dev.mu guards it.
	onRequest func(*cmID, event)
	// holdRouteEvent means that the event that resolves the route is kept in
	// heldEvent, and not acknowledged. dev.mu guards it. rdma_destroy_id cannot
	// free the identifier until that event is acknowledged: see abortHandshake.
	holdRouteEvent bool
	heldEvent      atomic.Pointer[ffi.CMEvent]
}

func (d *device) newID(portSpace uintptr) (*cmID, error) {
	raw, errno := ffi.CreateID(d.channel, portSpace)
	if errno != 0 {
		return nil, d.callError("rdma_create_id", errno)
	}
	return d.registerID(raw), nil
}

// registerID returns a cmID that receives the events of raw.
func (d *device) registerID(raw *ffi.CMID) *cmID {
	id := &cmID{handshake: newHandshake(d.iwarp, d.quirks.cm), dev: d, raw: raw}
	d.mu.Lock()
	d.ids[raw] = id
	d.mu.Unlock()
	if d.removed() {
		id.end(verbs.ErrDeviceRemoved)
	}
	return id
}

func (id *cmID) unregister() {
	id.dev.mu.Lock()
	defer id.dev.mu.Unlock()
	delete(id.dev.ids, id.raw)
}

// destroy frees the identifier. The kernel rejects an unanswered request, and on
// InfiniBand and RoCE it sends or answers a disconnection.
func (id *cmID) destroy() {
	id.ackHeldEvent()
	id.unregister()
	ffi.DestroyID(id.raw)
}

// reject refuses a request and destroys its identifier.
func (id *cmID) reject(privateData []byte) {
	ffi.Reject(id.raw, privateData)
	id.destroy()
}

// ackHeldEvent acknowledges the held event, if any. No later event is held.
func (id *cmID) ackHeldEvent() {
	id.dev.mu.Lock()
	id.holdRouteEvent = false
	id.dev.mu.Unlock()
	if e := id.heldEvent.Swap(nil); e != nil {
		ffi.AckCMEvent(e)
	}
}

func (id *cmID) addrs() (local, remote netip.AddrPort) {
	return id.raw.Local.AddrPort(), id.raw.Remote.AddrPort()
}

// path returns the route that was resolved, or that a request came by.
func (id *cmID) path() *ffi.PathRec {
	if id.raw.NumPaths == 0 {
		return new(ffi.PathRec)
	}
	return id.raw.Path
}

func setOption[T uint8 | ffi.PathData](id *cmID, level, name uintptr, value *T) error {
	if errno := ffi.SetOption(id.raw, level, name, value); errno != 0 {
		return id.dev.callError("rdma_set_option", errno)
	}
	return nil
}

// checkDevice returns an error unless the kernel put the identifier on id.dev.
func (id *cmID) checkDevice() error {
	other := "none"
	if ctx := id.raw.Verbs; ctx != nil {
		if ctx.Device == id.dev.ctx.Device {
			return nil
		}
		other = unix.ByteSliceToString(ctx.Device.Name[:])
	}
	return fmt.Errorf("%w: the kernel gives %v to another device than %s: %s",
		verbs.ErrNoDevice, id.raw.Local.AddrPort().Addr(), id.dev.name, other)
}

// A new address reaches the GID table a moment after its interface has it, so
// bind tries several times.
const (
	gidRetryDelay = 10 * time.Millisecond
	gidTries      = 20
)

func (id *cmID) bind(addr netip.AddrPort) error {
	sa := ffi.NewSockaddr(addr)
	for try := 1; ; try++ {
		contextsMu.RLock()
		errno := ffi.BindAddr(id.raw, sa)
		contextsMu.RUnlock()
		noGID := errno == syscall.ENODEV || errno == syscall.EADDRNOTAVAIL
		switch {
		case errno == 0:
			return id.checkDevice()
		case errno == syscall.EAGAIN: // from librdmacm's own context or protection domain
			return id.dev.creationError("protection domain", errno, 0)
		case !noGID || id.dev.removed():
			return id.dev.callError("rdma_bind_addr", errno)
		case try == gidTries:
			return fmt.Errorf("%w: %s has no GID for %v; is its link up?", verbs.ErrNoDevice, id.dev.name, addr.Addr())
		}
		time.Sleep(gidRetryDelay)
	}
}

// listen passes the requests for a bound identifier to onRequest, which owns them.
func (id *cmID) listen(onRequest func(*cmID, event)) syscall.Errno {
	id.dev.mu.Lock()
	id.onRequest = onRequest
	id.dev.mu.Unlock()
	contextsMu.RLock()
	defer contextsMu.RUnlock()
	// The kernel's backlog counts only the events that have not been read.
	return ffi.Listen(id.raw, verbs.DefaultBacklog)
}

// withZone adds the zone that a link-local IPv6 address needs.
func withZone(addr netip.AddrPort, iface string) netip.AddrPort {
	if ip := addr.Addr(); ip.Is6() && ip.IsLinkLocalUnicast() {
		return netip.AddrPortFrom(ip.WithZone(iface), addr.Port())
	}
	return addr
}
