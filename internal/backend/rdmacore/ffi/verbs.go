//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import (
	"math/bits"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// These are the functions of libibverbs. Protection domains, completion queues
// and address handles are plain addresses, since Go reads none of their members.

// OpenDevice opens the device with the given name, or whose file in /dev/infiniband has
// that name. libibverbs does not notice when a device is renamed, so the file's is the
// better one. OpenDevice returns nil and no error if libibverbs does not list the device.
func OpenDevice(name string) (ctx *Context, errno syscall.Errno) {
	enableMLX5Locks()
	// Listing the devices allocates objects that librdmacm later sorts by address,
	// cut to 32 bits. The main thread's heap lies too far from the other threads'
	// heaps for that to work.
	offMainThread(func() { ctx, errno = openDevice(name) })
	return ctx, errno
}

func openDevice(name string) (ctx *Context, errno syscall.Errno) {
	count := new(int32)
	list, errno := lib.getDeviceList.create(uintptr(unsafe.Pointer(count)))
	if errno != 0 {
		return nil, errno
	}
	defer lib.freeDeviceList.callUnlimited(list)
	for _, device := range unsafe.Slice(At[*Device](list), *count) {
		if unix.ByteSliceToString(device.Node[:]) == name || unix.ByteSliceToString(device.Name[:]) == name {
			address, errno := lib.openDevice.create(AddressOf(device))
			return At[Context](address), errno
		}
	}
	return nil, 0
}

// enableMLX5Locks removes MLX5_SINGLE_THREADED from the C library's environment, which mlx5
// reads whenever a device is opened. With it, mlx5 takes no locks, and aborts the process
// when two threads meet. Go's own copy of the environment, which children inherit, keeps it.
func enableMLX5Locks() {
	name := []byte("MLX5_SINGLE_THREADED\x00")
	lib.unsetenv.callUnlimited(uintptr(unsafe.Pointer(&name[0])))
}

// offMainThread runs f on a thread other than the process's first.
func offMainThread(f func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if unix.Gettid() != unix.Getpid() {
		f()
		return
	}
	// This goroutine keeps the main thread, so the new one runs on another.
	var wg sync.WaitGroup
	wg.Go(f)
	wg.Wait()
}

// CloseDevice calls ibv_close_device.
func CloseDevice(ctx *Context) { lib.closeDevice.callUnlimited(AddressOf(ctx)) }

// QueryDevice calls ibv_query_device.
func QueryDevice(ctx *Context, attr *DeviceAttr) syscall.Errno {
	return lib.queryDevice.call(AddressOf(ctx), uintptr(unsafe.Pointer(attr)))
}

// QueryPort calls ibv_query_port.
func QueryPort(ctx *Context, port int, attr *PortAttr) syscall.Errno {
	return lib.queryPort.call(AddressOf(ctx), uintptr(port), uintptr(unsafe.Pointer(attr)))
}

// HasGIDTable reports whether libibverbs is new enough for [GIDTable].
func HasGIDTable() bool { return lib.queryGIDTable != 0 }

// GIDTable returns the entries in use on all of a device's ports.
func GIDTable(ctx *Context) ([]GIDEntry, syscall.Errno) {
	// The call fails with EINVAL if the entries do not fit.
	errno := syscall.EINVAL
	for size := 32; size <= 1<<15 && errno == syscall.EINVAL; size *= 4 {
		entries := make([]GIDEntry, size)
		n, _, _ := purego.SyscallN(uintptr(lib.queryGIDTable), AddressOf(ctx),
			uintptr(unsafe.Pointer(&entries[0])), uintptr(size), 0, unsafe.Sizeof(entries[0]))
		if int(n) >= 0 {
			return entries[:n], 0
		}
		errno = Errno(int32(n))
	}
	return nil, errno
}

// GetAsyncEvent calls ibv_get_async_event, and reports whether there was an event.
func GetAsyncEvent(ctx *Context, e *AsyncEvent) bool {
	return lib.getAsyncEvent.callUnlimited(AddressOf(ctx), uintptr(unsafe.Pointer(e))) == 0
}

// AckAsyncEvent calls ibv_ack_async_event.
func AckAsyncEvent(e *AsyncEvent) { lib.ackAsyncEvent.callUnlimited(uintptr(unsafe.Pointer(e))) }

// AllocPD calls ibv_alloc_pd.
func AllocPD(ctx *Context) (pd uintptr, errno syscall.Errno) {
	return lib.allocPD.create(AddressOf(ctx))
}

// DeallocPD calls ibv_dealloc_pd.
func DeallocPD(pd uintptr) { _ = lib.deallocPD.call(pd) }

// RegMR calls ibv_reg_mr. The caller has pinned the memory, if it is Go's.
func RegMR(pd, addr uintptr, length int, access uintptr) (*MR, syscall.Errno) {
	mr, errno := lib.regMR.createWith(memoryCalls, pd, addr, uintptr(length), access)
	return At[MR](mr), errno
}

// DeregMR calls ibv_dereg_mr.
func DeregMR(mr *MR) syscall.Errno { return lib.deregMR.callWith(deregisterCalls, AddressOf(mr)) }

// CreateCompChannel calls ibv_create_comp_channel.
func CreateCompChannel(ctx *Context) (*CompChannel, syscall.Errno) {
	channel, errno := lib.createCompChannel.create(AddressOf(ctx))
	return At[CompChannel](channel), errno
}

// DestroyCompChannel calls ibv_destroy_comp_channel.
func DestroyCompChannel(channel *CompChannel) { _ = lib.destroyCompChannel.call(AddressOf(channel)) }

// CreateCQ calls ibv_create_cq. channel may be nil.
func CreateCQ(ctx *Context, entries int, channel *CompChannel, vector uint32) (cq uintptr, errno syscall.Errno) {
	return lib.createCQ.create(AddressOf(ctx), uintptr(entries), 0, AddressOf(channel), uintptr(vector))
}

// DestroyCQ calls ibv_destroy_cq.
func DestroyCQ(cq uintptr) { _ = lib.destroyCQ.call(cq) }

// AckCQEvents calls ibv_ack_cq_events.
func AckCQEvents(cq, n uintptr) { lib.ackCQEvents.callUnlimited(cq, n) }

// CreateQP calls ibv_create_qp.
func CreateQP(pd uintptr, attr *QPInitAttr) (*QP, syscall.Errno) {
	qp, errno := lib.createQP.create(pd, uintptr(unsafe.Pointer(attr)))
	return At[QP](qp), errno
}

// ModifyQP calls ibv_modify_qp.
func ModifyQP(qp *QP, attr *QPAttr, mask int32) syscall.Errno {
	slots := objectCalls
	if mask&MaskAddress != 0 {
		slots = lookupCalls
	}
	return lib.modifyQP.callWith(slots, AddressOf(qp), uintptr(unsafe.Pointer(attr)), uintptr(mask))
}

// QueryQP calls ibv_query_qp.
func QueryQP(qp *QP, attr *QPAttr, mask int32) syscall.Errno {
	var unused QPInitAttr
	return lib.queryQP.call(AddressOf(qp), uintptr(unsafe.Pointer(attr)), uintptr(mask), uintptr(unsafe.Pointer(&unused)))
}

// DestroyQP calls ibv_destroy_qp.
func DestroyQP(qp *QP) { _ = lib.destroyQP.call(AddressOf(qp)) }

// CreateAH calls ibv_create_ah.
func CreateAH(pd uintptr, attr *AHAttr) (ah uintptr, errno syscall.Errno) {
	return lib.createAH.createWith(lookupCalls, pd, uintptr(unsafe.Pointer(attr)))
}

// DestroyAH calls ibv_destroy_ah.
func DestroyAH(ah uintptr) { _ = lib.destroyAH.call(ah) }

// NetworkOrder converts immediate data to the big-endian form that verbs holds
// it in, or back. Every architecture that this file is built for is little-endian.
func NetworkOrder(imm uint32) uint32 { return bits.ReverseBytes32(imm) }
