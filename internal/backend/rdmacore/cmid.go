//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"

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
	d, ctx := id.dev, id.raw.Verbs
	if ctx == nil {
		// That is the one case in which librdmacm succeeds without naming a device.
		return fmt.Errorf("%w: the node GUID of %s is 0, which librdmacm takes for no device; "+
			"set the virtual function's GUID or MAC address, and bind its driver again", verbs.ErrNoDevice, d.name)
	}
	if ctx.Device.Node == d.ctx.Device.Node || ctx.Device == d.borrowed.device {
		return nil
	}
	d.handleAddressChange()
	return verbs.Transient(fmt.Errorf("%w: Linux has given %v to %s, not to %s", verbs.ErrNoDevice,
		id.raw.Local.AddrPort().Addr(), unix.ByteSliceToString(ctx.Device.Name[:]), d.name))
}

func (id *cmID) bind(addr netip.AddrPort) error {
	sa := ffi.NewSockaddr(addr)
	contextsMu.RLock()
	errno := ffi.BindAddr(id.raw, sa)
	contextsMu.RUnlock()
	if errno != 0 {
		return id.dev.bindError(addr, errno)
	}
	return id.checkDevice()
}

// firstUnprivilegedPort is fixed for the connection manager. It does not follow the
// sysctl ip_unprivileged_port_start, as TCP does.
const firstUnprivilegedPort = 1024

// bindError describes a failure of rdma_bind_addr. Linux's errors are those of
// rdma_bind_addr_dst. librdmacm then opens the device, and adds its own.
func (d *device) bindError(addr netip.AddrPort, errno syscall.Errno) error {
	ip, port := addr.Addr(), addr.Port()
	switch {
	case d.removed():
		return verbs.ErrDeviceRemoved
	case errno == syscall.EAGAIN || errno == syscall.ENOMEM: // from librdmacm's protection domain
		return d.creationError("protection domain", errno, 0)
	case errno == syscall.EACCES && port != 0 && port < firstUnprivilegedPort:
		return fmt.Errorf("%w: on an RDMA device, port %d needs CAP_NET_BIND_SERVICE on the host; use one from %d",
			errno, port, firstUnprivilegedPort)
	case errno == syscall.EINVAL && ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "":
		return fmt.Errorf("%w: the link-local address %v needs a zone", errno, ip)
	case errno == syscall.EADDRNOTAVAIL:
		if has, _ := hostHasAddr(ip); has && port != 0 { // cma_check_port
			return fmt.Errorf("%w: an RDMA program holds port %d on all addresses", syscall.EADDRINUSE, port)
		}
		return addrNotAvailableError(ip)
	case errno == syscall.ENODEV:
		return d.noDeviceError(ip)
	}
	return d.callError("rdma_bind_addr", errno)
}

// noDeviceError describes ENODEV from rdma_bind_addr, which is also all that librdmacm
// says when it cannot open its own context.
func (d *device) noDeviceError(addr netip.Addr) error {
	host.invalidate()
	if _, err := host.ask(addr); errors.Is(err, syscall.ENODEV) {
		return verbs.Transient(fmt.Errorf("%w: %v has just left %s", verbs.ErrNoDevice, addr, d.name))
	}
	if err := checkSpareDescriptors(d.name); err != nil {
		return err
	}
	return fmt.Errorf("%w: librdmacm cannot open %s a second time; raise hca_handle in the cgroup's rdma.max, "+
		"or close other programs that use the device", verbs.ErrNoDevice, d.name)
}

// listen passes the requests for a bound identifier to onRequest, which owns them.
func (id *cmID) listen(onRequest func(*cmID, event)) syscall.Errno {
	id.dev.mu.Lock()
	id.onRequest = onRequest
	id.dev.mu.Unlock()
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
