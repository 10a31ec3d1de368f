//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/ebitengine/purego"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The file names of the shared libraries.
const (
	VerbsLibrary = "libibverbs.so.1"
	CMLibrary    = "librdmacm.so.1"
)

// lib holds the functions that the libraries export. Load sets it.
var lib struct {
	errnoLocation, unsetenv function

	getDeviceList, freeDeviceList, openDevice, closeDevice function
	queryDevice, queryPort, queryGIDTable                  function
	getAsyncEvent, ackAsyncEvent                           function
	allocPD, deallocPD, regMR, regMRAt, deregMR            function
	regMRWithOptions, regDMABuf                            function
	createCompChannel, destroyCompChannel                  function
	createCQ, destroyCQ, getCQEvent, ackCQEvents           function
	createAH, destroyAH                                    function
	createQP, modifyQP, queryQP, destroyQP                 function

	createEventChannel, destroyEventChannel, getCMEvent, ackCMEvent function
	createID, destroyID, setOption, bindAddr, listen                function
	resolveAddr, resolveRoute, initQPAttr                           function
	connect, establish, accept, reject, notify, disconnect          function
}

// A library describes a shared library, and where the addresses of its symbols go.
type library struct {
	name string
	// packages tells the user what to install.
	packages string
	symbols  map[string]*function
	// optional are the symbols that old releases may lack.
	optional []string
}

func libraries() []library {
	return []library{{
		name:     VerbsLibrary,
		packages: "libibverbs1 and ibverbs-providers on Debian, libibverbs on Red Hat",
		optional: []string{"_ibv_query_gid_table", "ibv_reg_mr_iova", "ibv_reg_mr_iova2", "ibv_reg_dmabuf_mr"},
		symbols: map[string]*function{
			"__errno_location":         &lib.errnoLocation,
			"unsetenv":                 &lib.unsetenv,
			"ibv_get_device_list":      &lib.getDeviceList,
			"ibv_free_device_list":     &lib.freeDeviceList,
			"ibv_open_device":          &lib.openDevice,
			"ibv_close_device":         &lib.closeDevice,
			"ibv_query_device":         &lib.queryDevice,
			"ibv_query_port":           &lib.queryPort,
			"_ibv_query_gid_table":     &lib.queryGIDTable,
			"ibv_get_async_event":      &lib.getAsyncEvent,
			"ibv_ack_async_event":      &lib.ackAsyncEvent,
			"ibv_alloc_pd":             &lib.allocPD,
			"ibv_dealloc_pd":           &lib.deallocPD,
			"ibv_reg_mr":               &lib.regMR,
			"ibv_reg_mr_iova":          &lib.regMRAt,
			"ibv_reg_mr_iova2":         &lib.regMRWithOptions,
			"ibv_reg_dmabuf_mr":        &lib.regDMABuf,
			"ibv_dereg_mr":             &lib.deregMR,
			"ibv_create_comp_channel":  &lib.createCompChannel,
			"ibv_destroy_comp_channel": &lib.destroyCompChannel,
			"ibv_create_cq":            &lib.createCQ,
			"ibv_destroy_cq":           &lib.destroyCQ,
			"ibv_get_cq_event":         &lib.getCQEvent,
			"ibv_ack_cq_events":        &lib.ackCQEvents,
			"ibv_create_qp":            &lib.createQP,
			"ibv_query_qp":             &lib.queryQP,
			"ibv_modify_qp":            &lib.modifyQP,
			"ibv_destroy_qp":           &lib.destroyQP,
			"ibv_create_ah":            &lib.createAH,
			"ibv_destroy_ah":           &lib.destroyAH,
		},
	}, {
		name:     CMLibrary,
		packages: "librdmacm1 on Debian, librdmacm on Red Hat",
		symbols: map[string]*function{
			"rdma_create_event_channel":  &lib.createEventChannel,
			"rdma_destroy_event_channel": &lib.destroyEventChannel,
			"rdma_get_cm_event":          &lib.getCMEvent,
			"rdma_ack_cm_event":          &lib.ackCMEvent,
			"rdma_create_id":             &lib.createID,
			"rdma_destroy_id":            &lib.destroyID,
			"rdma_set_option":            &lib.setOption,
			"rdma_bind_addr":             &lib.bindAddr,
			"rdma_listen":                &lib.listen,
			"rdma_resolve_addr":          &lib.resolveAddr,
			"rdma_resolve_route":         &lib.resolveRoute,
			"rdma_init_qp_attr":          &lib.initQPAttr,
			"rdma_connect":               &lib.connect,
			"rdma_establish":             &lib.establish,
			"rdma_accept":                &lib.accept,
			"rdma_reject":                &lib.reject,
			"rdma_notify":                &lib.notify,
			"rdma_disconnect":            &lib.disconnect,
		},
	}}
}

func (l library) load() error {
	handle, err := purego.Dlopen(l.name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	// The loader gives only text. That for ENFILE begins the same.
	if err != nil && strings.Contains(err.Error(), "Too many open files") {
		return fmt.Errorf("%w: cannot load %s", syscall.EMFILE, l.name)
	}
	if err != nil {
		return fmt.Errorf("%w: cannot load %s (%w); install %s", verbs.ErrNoDevice, l.name, err, l.packages)
	}
	for name, f := range l.symbols {
		address, err := purego.Dlsym(handle, name)
		if err != nil && !slices.Contains(l.optional, name) {
			return fmt.Errorf("%w: %s lacks %s; install a newer rdma-core", verbs.ErrNoDevice, l.name, name)
		}
		*f = function(Interpose(name, address))
	}
	return nil
}

// A LoadResult says whether one library was loaded.
type LoadResult struct {
	Name string
	Err  error
}

var sharedCM = sync.OnceValue(func() bool {
	const noLoad = 4 // RTLD_NOLOAD
	_, err := purego.Dlopen(CMLibrary, purego.RTLD_NOW|noLoad)
	return err == nil
})

var loaded struct {
	sync.Mutex
	results []LoadResult
}

// Load loads the libraries, and returns a result for each. It tries again only if it
// lacked descriptors. No C function may be called unless every library was loaded.
func Load() []LoadResult {
	loaded.Lock()
	defer loaded.Unlock()
	lackedDescriptors := func(r LoadResult) bool { return errors.Is(r.Err, syscall.EMFILE) }
	if loaded.results != nil && !slices.ContainsFunc(loaded.results, lackedDescriptors) {
		return loaded.results
	}
	sharedCM() // which only shows before the first attempt
	loaded.results = nil
	for _, l := range libraries() {
		loaded.results = append(loaded.results, LoadResult{Name: l.name, Err: l.load()})
	}
	return loaded.results
}

// CMIsShared reports whether other code in this process had loaded librdmacm
// before Load did.
func CMIsShared() bool { return sharedCM() }

// Symbol returns the variable that holds the address of a C function, or nil if
// the function is not one that Load looks up. Tests intercept calls by changing it.
func Symbol(name string) *uintptr {
	for _, l := range libraries() {
		if f, ok := l.symbols[name]; ok {
			return (*uintptr)(f)
		}
	}
	return nil
}
