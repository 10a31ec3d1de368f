//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// QueueMemory returns how many bytes the queues of one connection lock on the named device.
// It creates such queues and measures them, so nothing else in the process may be locking
// or unlocking memory. If the process cannot see what it has locked, the result is an estimate.
func QueueMemory(name string, cfg verbs.QPConfig) (int64, error) {
	for _, library := range ffi.Load() {
		if library.Err != nil {
			return 0, library.Err
		}
	}
	ports, err := host.sysfs.Ports()
	if err != nil {
		return 0, err
	}
	d := &device{name: name, gone: make(chan struct{})}
	if i := slices.IndexFunc(ports, d.has); i >= 0 {
		d.node = ports[i].Node
	}
	d.inlineLimit.Store(maxInline)
	if err := d.openContext(); err != nil {
		return 0, err
	}
	defer ffi.CloseDevice(d.ctx)
	if errno := ffi.QueryDevice(d.ctx, &d.limits); errno != 0 {
		return 0, callError("ibv_query_device", errno)
	}
	d.quirks.queueQuirks = queueQuirksOf(driverOf(d.limits.Vendor, d.limits.Part))
	layout := d.quirks.queueLayout
	if layout == kernelQueues {
		return 0, nil
	}
	pd, errno := ffi.AllocPD(d.ctx)
	if errno != 0 {
		return 0, d.creationError("protection domain", errno, 0)
	}
	defer ffi.DeallocPD(pd)

	// The first connection also locks pages that later ones share, so the second is measured.
	var size int64
	caps := capsFor(cfg, &d.limits, &d.quirks, false)
	for range 2 {
		before := memoryUsed()
		cq, err := d.newCompletionQueue(completionsFor(&caps))
		if err != nil {
			return 0, err
		}
		defer cq.destroy()
		qp, err := d.createQP(pd, cq.cq, &caps)
		if err != nil {
			return 0, err
		}
		defer ffi.DestroyQP(qp)
		size = memoryUsed() - before
	}
	if size <= 0 {
		size = layout.completionQueueMemory(completionsFor(&caps)) + layout.queuePairMemory(new(queuePairAttr(&caps)))
	}
	return size, nil
}
