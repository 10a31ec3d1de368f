//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// idleTimeout is how long a device stays open after its last use, so that a run
// of short connections opens it once.
const idleTimeout = 100 * time.Millisecond

// A device is an open RDMA device, with the one event channel that serves all of
// its connections. It is open while something holds a reference.
type device struct {
	name   string
	iwarp  bool
	quirks quirks
	ctx    *ffi.Context
	limits ffi.DeviceAttr
	// inlineLimit is the most inline data to ask for. It falls as the device
	// refuses queue pairs.
	inlineLimit atomic.Int32
	// addressGeneration advances when address handles and routes may have gone stale.
	addressGeneration atomic.Uint32
	// cqCount counts completion queues, to spread them over the interrupt vectors.
	cqCount atomic.Uint32
	routes  routeCache

	channel *ffi.EventChannel
	// removalID is bound to the device, so that its removal raises an event even
	// when there is no connection.
	removalID *cmID
	// borrowed is the context that librdmacm opened for removalID.
	borrowed borrowedContext
	// paddingCQ is zero unless the device has needsPaddingCQ.
	paddingCQ uintptr

	cmReader, asyncReader, hotplugReader *reader
	// These are held while each kind of event is drained. When a drain returns,
	// an event that another goroutine had already read has been handled too.
	cmEventsMu, asyncEventsMu sync.Mutex
	// gone is closed when the device is removed.
	gone chan struct{}

	mu        sync.Mutex
	refs      int
	closed    bool
	idleTimer *time.Timer
	resources map[resource]struct{}
	ids       map[*ffi.CMID]*cmID
	handlers  map[uintptr]asyncHandler // by the address of a queue pair or completion queue
	ports     map[int]ffi.PortAttr     // cleared by each event of a port
}

// A resource is something that holds kernel objects on a device.
type resource interface {
	// evict frees the kernel objects soon, because the device is being removed.
	// Removal blocks until every process has freed its objects, and the
	// application may be slow to call Close.
	evict()
}

// openDevices holds the open devices by name. Its lock is held while a device
// opens or closes.
var openDevices struct {
	sync.Mutex
	byName map[string]*device
}

// acquireDevice returns a reference to the device of a port that holds addr.
func acquireDevice(p sysfs.Port, addr netip.Addr) (*device, error) {
	openDevices.Lock()
	defer openDevices.Unlock()
	if d := openDevices.byName[p.Device]; d != nil && d.retain() {
		return d, nil
	}
	d := &device{
		name:      p.Device,
		iwarp:     p.Network == IWARP,
		gone:      make(chan struct{}),
		refs:      1,
		resources: map[resource]struct{}{},
		ids:       map[*ffi.CMID]*cmID{},
		handlers:  map[uintptr]asyncHandler{},
		ports:     map[int]ffi.PortAttr{},
	}
	d.inlineLimit.Store(maxInline)
	if err := d.open(addr); err != nil {
		d.close()
		sysfs.Host.Invalidate()
		return nil, err
	}
	if openDevices.byName == nil {
		openDevices.byName = make(map[string]*device)
	}
	openDevices.byName[d.name] = d
	return d, nil
}

// open needs the lock of openDevices. If it fails, the caller calls close.
func (d *device) open(addr netip.Addr) error {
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
	channel, errno := ffi.CreateEventChannel()
	if errno != 0 {
		if err := checkCMNode(); err != nil {
			return err
		}
		return callError("rdma_create_event_channel", errno)
	}
	d.channel = channel
	if err := d.startReaders(); err != nil {
		return err
	}
	return d.bindRemovalID(addr)
}

func (d *device) openContext() error {
	ctx, errno := ffi.OpenDevice(d.name)
	if ctx != nil {
		d.ctx = ctx
		return nil
	}
	if errno == syscall.EAGAIN || errno == syscall.EMFILE {
		return d.creationError("context", errno, 0)
	}
	if node := checkVerbsNode(d.name); node.Err != nil {
		return node.Err
	}
	if errno != 0 {
		return fmt.Errorf("%w: %w", verbs.ErrNoDevice, callError("open "+d.name, errno))
	}
	return fmt.Errorf("%w: libibverbs has no driver for %s; install ibverbs-providers", verbs.ErrNoDevice, d.name)
}

// bindRemovalID needs the lock of openDevices.
func (d *device) bindRemovalID(addr netip.Addr) error {
	d.borrowed = restoreContext(d.ctx)
	// No IP service uses this port space, so the identifier takes nobody's port.
	id, err := d.newID(ffi.PortSpaceIB)
	if err != nil {
		return err
	}
	d.removalID = id
	if err := id.bind(netip.AddrPortFrom(addr, 0)); err != nil {
		return err
	}
	d.borrowed = borrowContext(id.raw.Verbs)
	return nil
}

// close frees what open made. It needs the lock of openDevices.
func (d *device) close() {
	d.cmReader.stop()
	d.asyncReader.stop()
	d.hotplugReader.stop()
	contextsMu.Lock()
	if d.removalID != nil {
		d.removalID.destroy()
	}
	// From here on nothing listens for the device's removal, so librdmacm's context
	// must not be left to block it.
	if d.removed() || d.quirks.contextBlocksRemoval {
		d.borrowed.detach()
	}
	contextsMu.Unlock()
	if d.channel != nil {
		ffi.DestroyEventChannel(d.channel)
	}
	if d.paddingCQ != 0 {
		ffi.DestroyCQ(d.paddingCQ)
	}
	if d.ctx != nil {
		ffi.CloseDevice(d.ctx)
	}
}

// retain adds a reference, unless the device is closed or being removed.
func (d *device) retain() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed || d.removed() {
		return false
	}
	d.refs++
	return true
}

// release drops a reference. It does not block.
func (d *device) release() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.refs--
	d.scheduleCloseLocked()
}

// scheduleCloseLocked starts the idle timer if no reference is left.
func (d *device) scheduleCloseLocked() {
	if d.refs > 0 || d.closed {
		return
	}
	wait := idleTimeout
	if d.removed() {
		wait = 0
	}
	if d.idleTimer == nil {
		d.idleTimer = time.AfterFunc(wait, d.closeIfIdle)
	} else {
		d.idleTimer.Reset(wait)
	}
}

func (d *device) closeIfIdle() {
	openDevices.Lock()
	defer openDevices.Unlock()
	d.mu.Lock()
	if d.refs != 0 || d.closed {
		d.mu.Unlock()
		return
	}
	d.closed = true
	d.mu.Unlock()
	if openDevices.byName[d.name] == d {
		delete(openDevices.byName, d.name)
	}
	d.close()
}

// addResource registers r for eviction, and holds a reference for it.
func (d *device) addResource(r resource) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed || d.removed() {
		return verbs.ErrDeviceRemoved
	}
	d.refs++
	d.resources[r] = struct{}{}
	return nil
}

// dropResource undoes addResource. It does nothing if r is not registered.
func (d *device) dropResource(r resource) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, ok := d.resources[r]; ok {
		delete(d.resources, r)
		d.refs--
		d.scheduleCloseLocked()
	}
}

func (d *device) removed() bool {
	select {
	case <-d.gone:
		return true
	default:
		return false
	}
}

// handleRemoval ends everything on a device that is going away. It does not block.
func (d *device) handleRemoval() {
	d.mu.Lock()
	if d.removed() {
		d.mu.Unlock()
		return
	}
	close(d.gone)
	resources := slices.Collect(maps.Keys(d.resources))
	ids := slices.Collect(maps.Values(d.ids))
	d.scheduleCloseLocked()
	d.mu.Unlock()

	sysfs.Host.Invalidate()
	for _, id := range ids {
		id.end(verbs.ErrDeviceRemoved)
	}
	for _, r := range resources {
		go r.evict()
	}
}

// cachedPort returns the attributes of a port, as of the device's last event.
func (d *device) cachedPort(num int) (ffi.PortAttr, error) {
	d.mu.Lock()
	attr, ok := d.ports[num]
	d.mu.Unlock()
	if ok {
		return attr, nil
	}
	return d.queryPort(num)
}

func (d *device) queryPort(num int) (ffi.PortAttr, error) {
	var attr ffi.PortAttr
	if errno := ffi.QueryPort(d.ctx, num, &attr); errno != 0 {
		return attr, d.callError("ibv_query_port", errno)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ports[num] = attr
	return attr, nil
}

// callError describes a failed call, which may be due to the device's removal.
func (d *device) callError(call string, errno syscall.Errno) error {
	// ENXIO means that the kernel has destroyed a removed device's identifiers,
	// which it may do before the event is read.
	if d.removed() || errno == syscall.ENXIO {
		return verbs.ErrDeviceRemoved
	}
	return callError(call, errno)
}
