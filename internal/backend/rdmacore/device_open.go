//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file opens and closes devices. Either can be slow, so it happens on a goroutine
// of its own and with no lock held. Only those who want that device wait for it.

// openDevices holds the devices that are open, or are being opened or closed.
var openDevices struct {
	sync.Mutex
	list []*device
}

func listOpenDevices() []*device {
	openDevices.Lock()
	defer openDevices.Unlock()
	return slices.Clone(openDevices.list)
}

// has reports whether port is one of the device's.
func (d *device) has(port sysfs.Port) bool {
	if d.node == "" || port.Node == "" {
		return d.name == port.Device
	}
	return d.node == port.Node
}

// currentName returns the device's name, which may have changed since it was opened.
func (d *device) currentName() string {
	if d.removed() { // another device may have its file by now
		return d.name
	}
	return cmp.Or(host.sysfs.NameOf(d.node), d.name)
}

// acquireDevice returns a reference to the device of a port that holds addr.
func acquireDevice(port sysfs.Port, addr netip.Addr) (*device, error) {
	return acquireDeviceContext(context.Background(), port, addr)
}

// acquireDeviceContext is like acquireDevice, but stops waiting when ctx ends.
func acquireDeviceContext(ctx context.Context, port sysfs.Port, addr netip.Addr) (*device, error) {
	d, err := awaitDevice(ctx, port, addr)
	if err != nil || !d.quirks.sendsFromOwnNamespace {
		return d, err
	}
	if err := checkNamespace(port, addr); err != nil {
		d.release()
		return nil, err
	}
	return d, nil
}

// awaitDevice returns a reference to port's device once it is open.
func awaitDevice(ctx context.Context, port sysfs.Port, addr netip.Addr) (*device, error) {
	for {
		d, retained := retainOrOpen(port, addr)
		if !retained {
			if err := awaitClosed(ctx, d.freed); err != nil {
				return nil, err
			}
			continue
		}
		if err := awaitClosed(ctx, d.opened); err != nil {
			d.release()
			return nil, &verbs.WaitError{Err: err, Detail: d.name + " was still being opened"}
		}
		if d.openErr == nil {
			return d, nil
		}
		d.release()
		// If it was opened for another address, that address may have been at fault.
		if d.firstAddr == addr {
			return nil, verbs.Unusable(d.openErr)
		}
	}
}

// awaitClosed waits for c to be closed. It returns ctx's cause only if it has to wait.
func awaitClosed(ctx context.Context, c <-chan struct{}) error {
	select {
	case <-c:
		return nil
	default:
	}
	select {
	case <-c:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// retainOrOpen returns port's device, and begins to open it if nobody has. It adds a
// reference, unless the device is being closed.
func retainOrOpen(port sysfs.Port, addr netip.Addr) (d *device, retained bool) {
	openDevices.Lock()
	defer openDevices.Unlock()
	for _, d := range openDevices.list {
		if !d.has(port) {
			continue
		}
		if d.retain() {
			return d, true
		}
		if !d.removed() {
			return d, false
		}
	}
	d = &device{
		name:      port.Device,
		node:      port.Node,
		guid:      port.NodeGUID,
		iwarp:     port.Network == IWARP,
		firstAddr: addr,
		gone:      make(chan struct{}),
		opened:    make(chan struct{}),
		freed:     make(chan struct{}),
		refs:      2, // the caller's, and finishOpening's
		resources: map[resource]struct{}{},
		ids:       map[*ffi.CMID]*cmID{},
		handlers:  map[uintptr]asyncHandler{},
		ports:     map[int]ffi.PortAttr{},
	}
	d.inlineLimit.Store(maxInline)
	openDevices.list = append(openDevices.list, d)
	go d.finishOpening()
	return d, true
}

func (d *device) finishOpening() {
	defer close(d.opened)
	defer d.release()
	d.openErr = d.open()
	if d.openErr == nil {
		return
	}
	if credentialsChanged.Load() {
		d.openErr = errCredentials
	}
	d.mu.Lock()
	d.closed = true
	d.mu.Unlock()
	host.invalidate()
	d.close()
}

// open makes what an open device has. If it fails, the caller calls close.
func (d *device) open() error {
	if err := d.openContext(); err != nil {
		return err
	}
	if errno := ffi.QueryDevice(d.ctx, &d.limits); errno != 0 {
		return callError("ibv_query_device", errno)
	}
	d.quirks = quirksOf(d.iwarp, driverOf(d.limits.Vendor, d.limits.Part))
	if d.quirks.needsPaddingCQ {
		d.paddingCQ = createPaddingCQ(d.ctx)
	}
	if d.quirks.usesKernelSocket {
		diag, err := openSocketDiag()
		if err != nil {
			return err
		}
		d.diag = diag
	}
	// The first channel makes librdmacm list the devices, and try the kernel's features.
	if err := checkSpareDescriptors(d.name); err != nil {
		return err
	}
	channel, errno := ffi.CreateEventChannel()
	if errno != 0 {
		return cmp.Or(checkCMNode(), callError("rdma_create_event_channel", errno))
	}
	d.channel = channel
	if err := d.startReaders(); err != nil {
		return fmt.Errorf("open %s: %w", d.name, err)
	}
	return d.bindRemovalID()
}

func (d *device) openContext() error {
	if err := checkSpareDescriptors(d.name); err != nil {
		return err
	}
	ctx, errno := ffi.OpenDevice(cmp.Or(d.node, d.name))
	if ctx != nil {
		d.ctx = ctx
		return nil
	}
	if errno == syscall.EAGAIN || verbs.DescriptorShortage(errno) != nil {
		return d.creationError("context", errno, 0)
	}
	host.invalidate()
	ports, err := host.sysfs.Ports()
	if verbs.DescriptorShortage(err) != nil {
		return err
	}
	if !slices.ContainsFunc(ports, d.has) {
		return verbs.Transient(fmt.Errorf("%w: %s has just been removed", verbs.ErrNoDevice, d.name))
	}
	if node := checkVerbsNode(d.name, d.node); node.Err != nil {
		return node.Err
	}
	if errno != 0 {
		return fmt.Errorf("%w: %w", verbs.ErrNoDevice, callError("open "+d.name, errno))
	}
	// Without netlink libibverbs knows a device only by its PCI numbers or its name.
	if netinfo.NetlinkError() != nil {
		return fmt.Errorf("%w: libibverbs finds no driver for %s without netlink; "+
			"allow AF_NETLINK, or install ibverbs-providers if it is missing", verbs.ErrNoDevice, d.name)
	}
	return fmt.Errorf("%w: libibverbs has no driver for %s; install ibverbs-providers", verbs.ErrNoDevice, d.name)
}

func (d *device) bindRemovalID() error {
	d.borrowed = d.restoreContext()
	// No IP service uses this port space, so the identifier takes nobody's port.
	id, err := d.newID(ffi.PortSpaceIB)
	if err != nil {
		return err
	}
	d.removalID = id
	if err := id.bind(netip.AddrPortFrom(d.firstAddr, 0)); err != nil {
		return err
	}
	d.borrowed = d.borrowContext(id.raw.Verbs)
	return nil
}

// close frees what open made. d.closed must be set.
func (d *device) close() {
	d.cmReader.stop()
	d.asyncReader.stop()
	if d.stopHotplug != nil {
		d.stopHotplug()
	}
	if d.removalID != nil {
		d.removalID.destroy()
	}
	// From here on nothing listens for the device's removal, so librdmacm's context
	// must not be left to block it.
	if d.removed() || d.quirks.contextBlocksRemoval {
		d.borrowed.detach()
	}
	if d.channel != nil {
		ffi.DestroyEventChannel(d.channel)
	}
	d.diag.close()
	if d.paddingCQ != 0 {
		ffi.DestroyCQ(d.paddingCQ)
	}
	if d.ctx != nil {
		ffi.CloseDevice(d.ctx)
	}

	openDevices.Lock()
	defer openDevices.Unlock()
	openDevices.list = slices.DeleteFunc(openDevices.list, func(other *device) bool { return other == d })
	close(d.freed)
}
