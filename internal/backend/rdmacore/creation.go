//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"os"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file creates queue pairs and changes their state, and explains why a device refuses.

// createQP creates a connected queue pair, and lowers caps to the sizes that it got.
func (d *device) createQP(pd, cq uintptr, caps *verbs.Caps) (*ffi.QP, error) {
	create := func(attr ffi.QPInitAttr) (*ffi.QP, uint32, syscall.Errno) {
		qp, errno := ffi.CreateQP(pd, &attr)
		return qp, attr.Inline, errno
	}
	attr := queuePairAttr(caps)
	attr.SendCQ, attr.RecvCQ = cq, cq
	attr.Inline = min(attr.Inline, uint32(d.inlineLimit.Load()))
	qp, grantedInline, errno := create(attr)
	if refusesSizes(errno) {
		wantedInline := attr.Inline
		attr, errno = fitQueuePair(attr, func(trial ffi.QPInitAttr) syscall.Errno {
			qp, _, errno := create(trial)
			if errno == 0 {
				ffi.DestroyQP(qp)
			}
			return errno
		})
		if errno == 0 && attr.Inline < wantedInline {
			d.inlineLimit.Store(int32(attr.Inline))
		}
		if errno == 0 {
			qp, grantedInline, errno = create(attr)
		}
	}
	if errno != 0 {
		return nil, d.queuePairError(&attr, errno)
	}
	caps.SendDepth, caps.RecvDepth = int(attr.SendDepth)-reservedSends, int(attr.RecvDepth)
	caps.MaxSegments = int(attr.SendSGEs)
	caps.MaxReadSegments = min(caps.MaxReadSegments, caps.MaxSegments)
	// The inline size is the one size that drivers lower without failing.
	caps.MaxInline = int(min(attr.Inline, grantedInline))
	return qp, nil
}

// transition moves qp to state, with the attributes that the connection manager
// has for id. adjust may change them first, and may be nil.
func (d *device) transition(qp *ffi.QP, id *cmID, state uint32, adjust func(*ffi.QPAttr)) error {
	attr := &ffi.QPAttr{State: state}
	mask, errno := ffi.InitQPAttr(id.raw, attr)
	if errno == syscall.EINVAL && !d.removed() { // a rejection has just arrived
		return errPeerGaveUp
	}
	if errno != 0 {
		return d.callError("rdma_init_qp_attr", errno)
	}
	if adjust != nil {
		adjust(attr)
	}
	roundReadDepths(attr, &d.limits, &d.quirks)
	return d.modifyQP(qp, attr, mask)
}

func (d *device) modifyQP(qp *ffi.QP, attr *ffi.QPAttr, mask int32) error {
	errno := ffi.ModifyQP(qp, attr, mask)
	if errno == 0 {
		return nil
	}
	if d.removed() || mask&ffi.MaskAddress == 0 {
		return d.deviceCallError("ibv_modify_qp", errno)
	}
	// With an address the kernel finds its GID, and on RoCE looks up the route and the neighbour.
	switch errno {
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.ENODATA:
		return resolutionError(errno)
	case syscall.ENODEV, syscall.EADDRNOTAVAIL, syscall.ENXIO:
		return verbs.Transient(fmt.Errorf("%w: the source address or its interface has just gone, or does not lead "+
			"to the peer (ibv_modify_qp: %s)", verbs.ErrNoDevice, errno.Error()))
	case syscall.EINVAL:
		return fmt.Errorf("%s refused the path's MTU, class or source GID, or the read depth (%w)",
			d.name, callError("ibv_modify_qp", errno))
	}
	return d.deviceCallError("ibv_modify_qp", errno)
}

// queuePairError describes a failure to create a queue pair.
func (d *device) queuePairError(attr *ffi.QPInitAttr, errno syscall.Errno) error {
	return d.queueError("queue pair", errno, d.quirks.queueLayout.queuePairMemory(attr))
}

// queueError describes a failure to create a queue that locks size bytes.
func (d *device) queueError(what string, errno syscall.Errno, size int64) error {
	if size > 0 {
		size += int64(os.Getpagesize()) // the queue may be the first on a page of doorbells
	}
	return d.creationError(what, errno, size)
}

// creationError describes a failure to create an object that locks need bytes.
func (d *device) creationError(what string, errno syscall.Errno, need int64) error {
	if d.removed() {
		return verbs.ErrDeviceRemoved
	}
	var limit int64
	if need > 0 {
		limit = memoryLimit()
	}
	// qedr reports every failure to create a completion queue as EINVAL.
	if limit > 0 && (errno == syscall.ENOMEM || errno == syscall.EPERM || errno == syscall.EINVAL) {
		if used := memoryUsed(); used+need > limit {
			return &verbs.MemoryLimitError{Limit: limit, Used: used, Need: need}
		}
	}
	switch errno {
	case syscall.EAGAIN:
		if d.quirks.software {
			return fmt.Errorf("%w: the rdma cgroup allows no further %s on %s; raise its rdma.max",
				verbs.ErrNoQueuePairs, what, d.name)
		}
		return fmt.Errorf("%w: either the firmware of %s has no further %s, or the rdma cgroup allows none "+
			"(see its rdma.max)", verbs.ErrNoQueuePairs, d.name, what)
	case syscall.ENOMEM:
		others := "memory ran out"
		if limit > 0 { // other objects may have been freed since
			others = "memory or ulimit -l ran out"
		}
		return fmt.Errorf("%w: %s has no further %s to give, or %s", verbs.ErrNoQueuePairs, d.name, what, others)
	case syscall.ENOSPC, syscall.EBUSY, syscall.EDQUOT: // EDQUOT is for a virtual function's share
		return fmt.Errorf("%w: %s has no further %s to give (%s)", verbs.ErrNoQueuePairs, d.name, what, errno.Error())
	case syscall.EOPNOTSUPP, syscall.EPROTONOSUPPORT, syscall.ENOSYS:
		return fmt.Errorf("%w: %s offers no %s of this kind (%w)", verbs.ErrNoDevice, d.name, what, errno)
	}
	return verbs.ExplainShortage(d.deviceCallError("new "+what+" on "+d.name, errno))
}

// deviceCallError describes a failed call that reaches the driver.
func (d *device) deviceCallError(call string, errno syscall.Errno) error {
	if !d.removed() && (errno == syscall.EIO || errno == syscall.ETIMEDOUT) {
		return fmt.Errorf("%s has failed, or is being reset or removed; see the kernel's log (%w)",
			d.name, callError(call, errno))
	}
	return d.callError(call, errno)
}
