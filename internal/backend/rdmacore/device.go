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
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// linger is how long a device stays open after its last use, so that a run of
// short connections opens it once.
const linger = 100 * time.Millisecond

// A device is an open RDMA device, with the one event channel that serves all of
// its connections. It is open while something holds a reference.
type device struct {
	name   string
	iwarp  bool
	ctx    *ibvContext
	limits ibvDeviceAttr
	// inlineLimit falls as the device refuses queue pairs.
	inlineLimit atomic.Int32
	// addressGeneration advances when address handles may have gone stale.
	addressGeneration atomic.Uint32
	vector            atomic.Uint32 // counts completion queues
	routes            routeCache

	channel *rdmaEventChannel
	// sentinel is bound to the device, to hear of its removal when no connection
	// would, and borrowed is the context that librdmacm opened for it.
	sentinel *identifier
	borrowed borrowedContext
	filler   uintptr
	readers  [3]*reader
	// These make draining each kind of event wait for one in hand.
	eventsMu, asyncMu sync.Mutex
	gone              chan struct{}

	mu      sync.Mutex
	refs    int
	closed  bool
	idle    *time.Timer
	members map[member]struct{}
	ids     map[*rdmaCMID]*identifier
	queues  map[uintptr]asyncTarget // by queue pair and by completion queue
	ports   map[int]ibvPortAttr
}

// A member is something that holds kernel objects of a device's.
type member interface {
	// evict frees them soon, because the device is being removed. Removal
	// blocks until every process has let go, and owners may be slow to.
	evict()
}

// An asyncTarget takes the asynchronous events of its queues.
type asyncTarget interface{ asyncEvent(kind uint32) }

// opened holds the open devices by name. Its lock covers opening and closing.
var opened struct {
	sync.Mutex
	devices map[string]*device
}

// acquire returns a reference to the device of a port that holds addr.
func acquire(p sysfs.Port, addr netip.Addr) (*device, error) {
	opened.Lock()
	defer opened.Unlock()
	if d := opened.devices[p.Device]; d != nil && d.retain() {
		return d, nil
	}
	d := &device{
		name: p.Device, iwarp: p.Network == IWARP, gone: make(chan struct{}), refs: 1,
		members: map[member]struct{}{}, ids: map[*rdmaCMID]*identifier{},
		queues: map[uintptr]asyncTarget{}, ports: map[int]ibvPortAttr{},
	}
	d.inlineLimit.Store(maxInline)
	if err := d.open(addr); err != nil {
		d.close()
		sysfs.Host.Invalidate()
		return nil, err
	}
	if opened.devices == nil {
		opened.devices = make(map[string]*device)
	}
	opened.devices[d.name] = d
	return d, nil
}

func (d *device) open(addr netip.Addr) (err error) {
	// Listing allocates what librdmacm later sorts by address, cut to 32 bits.
	// The main thread's heap lies too far from the others' for that to work.
	offMainThread(func() { err = d.openContext() })
	if err != nil {
		return err
	}
	if errno := c.queryDevice.do(addressOf(d.ctx), uintptr(unsafe.Pointer(&d.limits))); errno != 0 {
		return callError("ibv_query_device", errno)
	}
	if d.isSIW() {
		// siw numbers the pages of a context's queues from 0, and its library
		// takes page 144 for a failure, for good: the queue is destroyed and
		// the next one gets the same number. This one covers that page.
		const entries = 1 << 15
		d.filler, _ = c.createCQ.create(addressOf(d.ctx), entries, 0, 0, 0)
	}
	channel, errno := c.createEventChannel.create()
	if errno != 0 {
		if err := checkNode(cmNode, "rdma_ucm"); err != nil {
			return err
		}
		return callError("rdma_create_event_channel", errno)
	}
	d.channel = at[rdmaEventChannel](channel)
	if d.readers[0], err = shareReader(d.channel.fd, d.drainEvents, d.remove); err != nil {
		return err
	}
	if d.readers[1], err = shareReader(d.ctx.asyncFD, d.drainAsync, d.remove); err != nil {
		return err
	}
	// Depending on the order in which modules were loaded, the kernel waits for
	// this process before it tells the connection manager. Where there is no
	// such socket, that one case goes unnoticed.
	node := unix.ByteSliceToString(d.ctx.device.node[:])
	d.readers[2], _ = watchHotplug(func(h hotplug) {
		if h.removed && h.name == node {
			d.remove()
		}
	})
	return d.bindSentinel(addr)
}

func (d *device) openContext() error {
	count := new(int32)
	list, errno := c.getDeviceList.create(uintptr(unsafe.Pointer(count)))
	if errno == 0 {
		defer c.freeDeviceList.direct(list)
		for _, entry := range unsafe.Slice(at[*ibvDevice](list), *count) {
			if unix.ByteSliceToString(entry.name[:]) == d.name {
				var ctx uintptr
				ctx, errno = c.openDevice.create(addressOf(entry))
				d.ctx = at[ibvContext](ctx)
			}
		}
	}
	switch {
	case d.ctx != nil:
		return nil
	case errno == syscall.EAGAIN || errno == syscall.EMFILE:
		return d.shortage("context", errno, 0)
	}
	if node := checkVerbsNode(d.name); node.Err != nil {
		return node.Err
	}
	if errno != 0 {
		return fmt.Errorf("%w: %w", verbs.ErrNoDevice, callError("open "+d.name, errno))
	}
	return fmt.Errorf("%w: libibverbs has no driver for %s; install ibverbs-providers", verbs.ErrNoDevice, d.name)
}

func (d *device) isSIW() bool { return d.limits.vendor == vendorSIW }

func (d *device) bindSentinel(addr netip.Addr) (err error) {
	d.borrowed = reclaim(d.ctx)
	// No IP service uses this port space, so the sentinel takes nobody's port.
	if d.sentinel, err = d.newIdentifier(spaceIB); err != nil {
		return err
	}
	if err := d.sentinel.bind(netip.AddrPortFrom(addr, 0)); err != nil {
		return err
	}
	d.borrowed = borrow(d.sentinel.c.verbs)
	return nil
}

// close frees what open made. The caller holds the lock of opened.
func (d *device) close() {
	for _, r := range d.readers {
		r.stop()
	}
	contextsMu.Lock()
	if d.sentinel != nil {
		d.sentinel.destroy()
	}
	// Software devices cannot be removed while a context is open, and nothing
	// will be listening for that.
	if d.removed() || d.isSIW() || d.limits.vendor == vendorRXE {
		d.borrowed.park()
	}
	contextsMu.Unlock()
	if d.channel != nil {
		c.destroyEventChannel.direct(addressOf(d.channel))
	}
	if d.filler != 0 {
		c.destroyCQ.direct(d.filler)
	}
	if d.ctx != nil {
		c.closeDevice.direct(addressOf(d.ctx))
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
	d.closeSoon()
}

func (d *device) closeSoon() {
	if d.refs > 0 || d.closed {
		return
	}
	wait := linger
	if d.removed() {
		wait = 0
	}
	if d.idle == nil {
		d.idle = time.AfterFunc(wait, d.closeIfIdle)
	} else {
		d.idle.Reset(wait)
	}
}

func (d *device) closeIfIdle() {
	opened.Lock()
	defer opened.Unlock()
	d.mu.Lock()
	idle := d.refs == 0 && !d.closed
	d.closed = d.closed || idle
	d.mu.Unlock()
	if idle {
		if opened.devices[d.name] == d {
			delete(opened.devices, d.name)
		}
		d.close()
	}
}

// join adds a member and a reference for it, until leave.
func (d *device) join(m member) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed || d.removed() {
		return verbs.ErrDeviceRemoved
	}
	d.refs++
	d.members[m] = struct{}{}
	return nil
}

// leave undoes join, if that has not been done.
func (d *device) leave(m member) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, ok := d.members[m]; ok {
		delete(d.members, m)
		d.refs--
		d.closeSoon()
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

// remove ends everything on a device that is going away. It does not block.
func (d *device) remove() {
	d.mu.Lock()
	if d.removed() {
		d.mu.Unlock()
		return
	}
	close(d.gone)
	members, ids := slices.Collect(maps.Keys(d.members)), slices.Collect(maps.Values(d.ids))
	d.closeSoon()
	d.mu.Unlock()

	sysfs.Host.Invalidate()
	for _, id := range ids {
		id.end(verbs.ErrDeviceRemoved)
	}
	for _, m := range members {
		go m.evict()
	}
}

// port returns the attributes of a port, as of the device's last event.
func (d *device) port(num int) (ibvPortAttr, error) {
	d.mu.Lock()
	attr, ok := d.ports[num]
	d.mu.Unlock()
	if ok {
		return attr, nil
	}
	return d.queryPort(num)
}

func (d *device) queryPort(num int) (ibvPortAttr, error) {
	var attr ibvPortAttr
	if errno := c.queryPort.do(addressOf(d.ctx), uintptr(num), uintptr(unsafe.Pointer(&attr))); errno != 0 {
		return attr, d.failure("ibv_query_port", errno)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ports[num] = attr
	return attr, nil
}

// failure describes a failed call, which removal would explain.
func (d *device) failure(call string, errno syscall.Errno) error {
	// The kernel destroys a removed device's identifiers before we may know.
	if d.removed() || errno == syscall.ENXIO {
		return verbs.ErrDeviceRemoved
	}
	return callError(call, errno)
}

// route sends the asynchronous events of queues to target, or nowhere if nil.
func (d *device) route(target asyncTarget, queues ...uintptr) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, queue := range queues {
		if target == nil {
			delete(d.queues, queue)
		} else {
			d.queues[queue] = target
		}
	}
}

func (d *device) drainAsync() {
	d.asyncMu.Lock()
	defer d.asyncMu.Unlock()
	e := new(ibvAsyncEvent)
	for c.getAsyncEvent.direct(addressOf(d.ctx), uintptr(unsafe.Pointer(e))) == 0 {
		// Until the event is acknowledged, its queue cannot be destroyed and
		// its address used again.
		d.mu.Lock()
		target := d.queues[e.element]
		d.mu.Unlock()
		c.ackAsyncEvent.direct(uintptr(unsafe.Pointer(e)))
		d.asyncEvent(e.kind, target)
	}
}

func (d *device) asyncEvent(kind uint32, target asyncTarget) {
	change := verbs.Change{Kind: verbs.PathChanged}
	switch kind {
	case asyncDeviceFatal:
		d.remove()
		change = verbs.Change{Kind: verbs.DeviceChanged, Down: true}
	case asyncPortActive, asyncPortError:
		// No Down: without the interface, that would condemn other ports too.
		change.Kind = verbs.LinkChanged
	case asyncGIDChange:
		change.Kind = verbs.AddressChanged
	case asyncLIDChange, asyncPKeyChange, asyncSMChange, asyncReregister:
	default:
		if target != nil {
			target.asyncEvent(kind)
		}
		return
	}
	d.mu.Lock()
	clear(d.ports)
	d.mu.Unlock()
	d.addressGeneration.Add(1)
	broadcast(change)
}
