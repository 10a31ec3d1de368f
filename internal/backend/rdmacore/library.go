//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// errBuild is nil: this build has adapters.
var errBuild error

// A function is the address of a C function.
type function uintptr

// c holds the functions that the libraries export. The data path's are members
// of each verbs context.
var c struct {
	errnoLocation function

	getDeviceList, freeDeviceList, openDevice, closeDevice function
	queryDevice, queryPort, queryGIDTable                  function
	getAsyncEvent, ackAsyncEvent                           function
	allocPD, deallocPD, regMR, deregMR                     function
	createCompChannel, destroyCompChannel                  function
	createCQ, destroyCQ, getCQEvent, ackCQEvents           function
	createQP, modifyQP, destroyQP, createAH, destroyAH     function

	createEventChannel, destroyEventChannel, getCMEvent, ackCMEvent function
	createID, destroyID, setOption, bindAddr, listen                function
	resolveAddr, resolveRoute, initQPAttr                           function
	connect, establish, accept, reject, notify, disconnect          function
}

// A library is a shared library, and where its symbols go.
type library struct {
	name, packages string
	symbols        map[string]*function
	// optional is the one symbol that old releases may lack.
	optional string
}

const (
	verbsLibrary = "libibverbs.so.1"
	cmLibrary    = "librdmacm.so.1"
	cmNode       = "/dev/infiniband/rdma_cm"
)

func libraries() []library {
	return []library{{
		name: verbsLibrary, packages: "libibverbs1 and ibverbs-providers on Debian, libibverbs on Red Hat",
		optional: "_ibv_query_gid_table",
		symbols: map[string]*function{
			"__errno_location":    &c.errnoLocation,
			"ibv_get_device_list": &c.getDeviceList, "ibv_free_device_list": &c.freeDeviceList,
			"ibv_open_device": &c.openDevice, "ibv_close_device": &c.closeDevice,
			"ibv_query_device": &c.queryDevice, "ibv_query_port": &c.queryPort, "_ibv_query_gid_table": &c.queryGIDTable,
			"ibv_get_async_event": &c.getAsyncEvent, "ibv_ack_async_event": &c.ackAsyncEvent,
			"ibv_alloc_pd": &c.allocPD, "ibv_dealloc_pd": &c.deallocPD, "ibv_reg_mr": &c.regMR, "ibv_dereg_mr": &c.deregMR,
			"ibv_create_comp_channel": &c.createCompChannel, "ibv_destroy_comp_channel": &c.destroyCompChannel,
			"ibv_create_cq": &c.createCQ, "ibv_destroy_cq": &c.destroyCQ,
			"ibv_get_cq_event": &c.getCQEvent, "ibv_ack_cq_events": &c.ackCQEvents,
			"ibv_create_qp": &c.createQP, "ibv_modify_qp": &c.modifyQP, "ibv_destroy_qp": &c.destroyQP,
			"ibv_create_ah": &c.createAH, "ibv_destroy_ah": &c.destroyAH,
		},
	}, {
		name: cmLibrary, packages: "librdmacm1 on Debian, librdmacm on Red Hat",
		symbols: map[string]*function{
			"rdma_create_event_channel": &c.createEventChannel, "rdma_destroy_event_channel": &c.destroyEventChannel,
			"rdma_get_cm_event": &c.getCMEvent, "rdma_ack_cm_event": &c.ackCMEvent,
			"rdma_create_id": &c.createID, "rdma_destroy_id": &c.destroyID, "rdma_set_option": &c.setOption,
			"rdma_bind_addr": &c.bindAddr, "rdma_listen": &c.listen,
			"rdma_resolve_addr": &c.resolveAddr, "rdma_resolve_route": &c.resolveRoute, "rdma_init_qp_attr": &c.initQPAttr,
			"rdma_connect": &c.connect, "rdma_establish": &c.establish, "rdma_accept": &c.accept,
			"rdma_reject": &c.reject, "rdma_notify": &c.notify, "rdma_disconnect": &c.disconnect,
		},
	}}
}

func (l library) load() error {
	handle, err := purego.Dlopen(l.name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return fmt.Errorf("%w: cannot load %s (%w); install %s", verbs.ErrNoDevice, l.name, err, l.packages)
	}
	for name, f := range l.symbols {
		address, err := purego.Dlsym(handle, name)
		if err != nil && name != l.optional {
			return fmt.Errorf("%w: %s lacks %s; install a newer rdma-core", verbs.ErrNoDevice, l.name, name)
		}
		*f = function(address)
	}
	return nil
}

// sharedCM means that other code in this process had loaded librdmacm first.
var sharedCM bool

var load = sync.OnceValue(func() (findings []Finding) {
	const noLoad = 4 // RTLD_NOLOAD
	_, err := purego.Dlopen(cmLibrary, purego.RTLD_NOW|noLoad)
	sharedCM = err == nil
	for _, l := range libraries() {
		findings = append(findings, Finding{Name: l.name, Err: l.load()})
	}
	return findings
})

var wasUsable atomic.Bool

// usable says what keeps this process from the devices that the kernel has.
func usable() error {
	if wasUsable.Load() {
		return nil
	}
	for _, f := range load() {
		if f.Err != nil {
			return f.Err
		}
	}
	err := checkNode(cmNode, "rdma_ucm")
	wasUsable.Store(err == nil)
	return err
}

// checkNode says why a device file, which a kernel module makes, cannot be used.
func checkNode(name, module string) error {
	err := unix.Faccessat(unix.AT_FDCWD, name, unix.R_OK|unix.W_OK, unix.AT_EACCESS)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w: %s is missing; run modprobe %s, or give the container /dev/infiniband", verbs.ErrNoDevice, name, module)
	}
	return fmt.Errorf("%w: cannot use %s: %w", verbs.ErrNoDevice, name, err)
}

// checkVerbsNode is checkNode for the file by which a device is opened.
func checkVerbsNode(device string) Finding {
	if node, ok := sysfs.Host.VerbsNode(device); ok {
		name := "/dev/infiniband/" + node
		return Finding{Name: name, Err: checkNode(name, "ib_uverbs")}
	}
	return Finding{
		Name: device,
		Err:  fmt.Errorf("%w: %s has no file in /dev/infiniband; run modprobe ib_uverbs", verbs.ErrNoDevice, device),
	}
}

func (d *Diagnosis) inspect() {
	d.Libraries = append(d.Libraries, load()...)
	d.Nodes = []Finding{{Name: cmNode, Err: checkNode(cmNode, "rdma_ucm")}}
	for _, device := range sysfs.Host.Devices() {
		d.Nodes = append(d.Nodes, checkVerbsNode(device))
	}
	d.MemoryLimit, d.MemoryUsed = memoryLimit(), memoryUsed()
}

// A turnstile bounds how many calls are in C at once, and so how many threads
// they hold.
type turnstile chan struct{}

func (t turnstile) enter() { t <- struct{}{} }
func (t turnstile) leave() { <-t }

var (
	// brief is for calls that make, change and destroy objects.
	brief = make(turnstile, 8)
	// dialing is for siw's rdma_connect, which waits for TCP, and lingering for
	// destroying an iWARP identifier, which waits for its handshake.
	dialing, lingering = make(turnstile, 64), make(turnstile, 64)
)

// The ways to call a function differ in how it reports failure. The pointers
// among the arguments are converted in the call itself, which keeps what they
// point to on the heap and alive.

// direct calls f without a turnstile, for the goroutines that read events.
//
//go:uintptrescapes
func (f function) direct(args ...uintptr) int32 {
	r, _, _ := purego.SyscallN(uintptr(f), args...)
	return int32(r)
}

// do calls a function that returns nothing, or an error number.
//
//go:uintptrescapes
func (f function) do(args ...uintptr) syscall.Errno {
	brief.enter()
	defer brief.leave()
	return errnoOf(f.direct(args...))
}

// errnoOf takes a returned error number, which some providers negate.
func errnoOf(r int32) syscall.Errno { return syscall.Errno(max(r, -r)) }

// try calls a function that returns nonzero and sets errno.
//
//go:uintptrescapes
func (f function) try(args ...uintptr) syscall.Errno {
	brief.enter()
	defer brief.leave()
	return f.tryDirect(args...)
}

// tryDirect is try without a turnstile.
//
//go:uintptrescapes
func (f function) tryDirect(args ...uintptr) syscall.Errno {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if f.direct(args...) != 0 {
		return threadErrno()
	}
	return 0
}

// create calls a function that returns an object, or NULL and sets errno.
//
//go:uintptrescapes
func (f function) create(args ...uintptr) (uintptr, syscall.Errno) {
	brief.enter()
	defer brief.leave()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	object, _, _ := purego.SyscallN(uintptr(f), args...)
	if object == 0 {
		return 0, threadErrno()
	}
	return object, 0
}

// threadErrno returns errno after a failure, which purego does not on Linux.
func threadErrno() syscall.Errno {
	address, _, _ := purego.SyscallN(uintptr(c.errnoLocation))
	if errno := *at[int32](address); errno != 0 {
		return errnoOf(errno)
	}
	return syscall.EIO
}

// at returns a pointer to an object of C's.
func at[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

// addressOf returns the address of an object of C's, or of one on Go's heap that
// something else keeps alive.
func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// offMainThread runs f on a thread other than the process's first.
func offMainThread(f func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if unix.Gettid() != unix.Getpid() {
		f()
		return
	}
	var wg sync.WaitGroup
	wg.Go(f)
	wg.Wait()
}

// callError describes a failed call.
func callError(call string, errno syscall.Errno) error {
	if errno == syscall.ETIMEDOUT { // which would pass for temporary
		return fmt.Errorf("%s: %s", call, errno.Error())
	}
	return fmt.Errorf("%s: %w", call, errno)
}
