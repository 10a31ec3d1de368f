//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// idleTimeout is how long a device that has contextBlocksRemoval stays open after its
// last use, so that a run of short connections opens it once. Any other stays open.
const idleTimeout = 100 * time.Millisecond

// A device is an open RDMA device, with the one event channel that serves all of
// its connections. It is open at least while something holds a reference.
type device struct {
	// name, node and guid are those of sysfs.Port when the device was opened. See currentName.
	name, node string
	guid       uint64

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
	// diag is nil unless the device has usesKernelSocket, and the process may look.
	diag *socketDiag

	cmReader, asyncReader *reader
	stopHotplug           func() // may be nil
	// These are held while each kind of event is drained. When a drain returns,
	// an event that another goroutine had already read has been handled too.
	cmEventsMu, asyncEventsMu sync.Mutex
	// answering counts the goroutines of answerSoon.
	answering atomic.Int32
	// gone is closed when the device is removed.
	gone chan struct{}
	// opened is closed when the attempt to open the device with firstAddr has ended.
	// openErr is set before that.
	opened    chan struct{}
	firstAddr netip.Addr
	openErr   error
	// freed is closed once the device has been closed, and can be opened again.
	freed chan struct{}

	mu        sync.Mutex
	refs      int
	closed    bool
	idleTimer *time.Timer
	bindings  bindingCheck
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
	switch {
	case d.removed(), credentialsChanged.Load():
		wait = 0
	case !d.quirks.contextBlocksRemoval:
		// Opening an adapter takes many commands to its firmware. librdmacm keeps a
		// context anyway, and only an open device hears that it must give that up.
		return
	}
	if d.idleTimer == nil {
		d.idleTimer = time.AfterFunc(wait, d.closeIfIdle)
	} else {
		d.idleTimer.Reset(wait)
	}
}

func (d *device) closeIfIdle() {
	d.mu.Lock()
	if d.refs != 0 || d.closed {
		d.mu.Unlock()
		return
	}
	d.closed = true
	d.mu.Unlock()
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

	host.invalidate()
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
	generation := d.addressGeneration.Load()
	var attr ffi.PortAttr
	if errno := ffi.QueryPort(d.ctx, num, &attr); errno != 0 {
		return attr, d.callError("ibv_query_port", errno)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.addressGeneration.Load() == generation { // otherwise an event has outdated the answer
		d.ports[num] = attr
	}
	return attr, nil
}

// callError describes a failed call, which may be due to the device's removal.
func (d *device) callError(call string, errno syscall.Errno) error {
	// ENXIO means that the kernel has destroyed a removed device's identifiers,
	// which it may do before the event is read.
	if d.removed() || errno == syscall.ENXIO {
		return verbs.ErrDeviceRemoved
	}
	if errno == syscall.EACCES && strings.HasPrefix(call, "rdma_") {
		return d.accessError(call)
	}
	return callError(call, errno)
}
