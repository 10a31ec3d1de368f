//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"maps"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A domain is a protection domain. Its queue pairs and regions hold references.
type domain struct {
	dev *device
	pd  uintptr

	mu      sync.Mutex
	refs    int
	regions map[*region]struct{}
}

// acquireDomain returns a reference to shared, or to a new domain if shared is nil.
func (d *device) acquireDomain(shared verbs.Domain) (*domain, error) {
	if shared != nil {
		m, ok := shared.(*domain)
		if !ok {
			return nil, verbs.ErrForeignDomain
		}
		if m.dev.removed() {
			return nil, removedDomainError(m.dev.name)
		}
		// A domain of the same device that has since been closed is not foreign.
		// retain reports that it has been freed.
		if m.dev != d && m.dev.name != d.name {
			return nil, verbs.ErrForeignDomain
		}
		return m, m.retain()
	}
	pd, errno := ffi.AllocPD(d.ctx)
	if errno != 0 {
		return nil, d.domainError(errno)
	}
	m := &domain{dev: d, pd: pd, refs: 1, regions: map[*region]struct{}{}}
	if err := d.addResource(m); err != nil {
		m.release()
		return nil, err
	}
	return m, nil
}

var errDomainFreed = fmt.Errorf("the protection domain went with its last queue pair and region: %w", net.ErrClosed)

func (m *domain) retain() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.dev.removed():
		return verbs.ErrDeviceRemoved
	case m.refs == 0:
		return errDomainFreed
	}
	m.refs++
	return nil
}

func (m *domain) release() {
	m.mu.Lock()
	m.refs--
	last := m.refs == 0
	m.mu.Unlock()
	if last {
		ffi.DeallocPD(m.pd)
		m.dev.dropResource(m)
	}
}

// evict deregisters the regions. Their memory stays until they are closed.
func (m *domain) evict() {
	m.mu.Lock()
	regions := slices.Collect(maps.Keys(m.regions))
	m.mu.Unlock()
	for _, r := range regions {
		_ = r.deregister()
	}
}

// Register implements verbs.Domain.
func (m *domain) Register(buf []byte, access verbs.Access) (*verbs.Region, error) {
	return m.register(buf, access, false)
}

// Alloc implements verbs.Domain. The memory is outside Go's heap, so it does not
// count towards the next garbage collection, and shares no page with anything else.
func (m *domain) Alloc(n int, access verbs.Access) (*verbs.Region, error) {
	if n <= 0 {
		return nil, verbs.ErrEmptyRegion
	}
	buf, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", n, err)
	}
	r, err := m.register(buf, access, true)
	if err != nil {
		_ = unix.Munmap(buf)
	}
	return r, err
}

// A region is a registered memory region.
type region struct {
	domain *domain
	size   int64
	pinner runtime.Pinner

	mu     sync.Mutex
	mr     *ffi.MR // nil once deregistered
	window *ffi.MW // nil unless one is bound to mr
	mapped []byte  // the memory that Alloc mapped, until close unmaps it
}

// register registers buf. mapped means that closing the region unmaps it.
func (m *domain) register(buf []byte, access verbs.Access, mapped bool) (*verbs.Region, error) {
	if len(buf) == 0 {
		return nil, verbs.ErrEmptyRegion
	}
	return m.addRegion(buf, mapped, func(r *region) (uint64, error) {
		mr, remoteAddr, errno := m.regMR(buf, access)
		if errno != 0 {
			return 0, m.dev.registrationError(buf, access, errno)
		}
		r.mr = mr
		return remoteAddr, nil
	})
}

// addRegion calls register, which sets the region's mr and returns the address by which peers name buf.
func (m *domain) addRegion(buf []byte, mapped bool, register func(*region) (uint64, error)) (*verbs.Region, error) {
	if err := m.retain(); err != nil {
		return nil, err
	}
	r := &region{domain: m, size: int64(len(buf))}
	r.pinner.Pin(&buf[0])
	remoteAddr, err := register(r)
	if err != nil {
		r.pinner.Unpin()
		m.release()
		return nil, err
	}
	verbs.RegisteredBytes.Add(r.size)
	result := &verbs.Region{
		Buf:       buf,
		Addr:      remoteAddr,
		LocalKey:  r.mr.LocalKey,
		RemoteKey: r.mr.RemoteKey,
		Close:     r.close,
	}
	if mapped {
		r.mapped = buf
	}
	m.mu.Lock()
	m.regions[r] = struct{}{}
	m.mu.Unlock()
	if m.dev.removed() { // evict may have missed it
		_ = r.deregister()
		return nil, verbs.ErrDeviceRemoved
	}
	return result, nil
}

// regMR registers buf, and returns the address by which peers name it.
func (m *domain) regMR(buf []byte, access verbs.Access) (*ffi.MR, uint64, syscall.Errno) {
	addr := ffi.AddressOf(&buf[0])
	if access&verbs.RemoteOnly != 0 && m.dev.quirks.reusesKeys && ffi.HasRegMRAt() {
		remoteAddr := unusedAddress(addr, len(buf))
		mr, errno := ffi.RegMRAt(m.pd, addr, len(buf), remoteAddr, accessFlags(access))
		return mr, remoteAddr, errno
	}
	register := ffi.RegMR
	if access&verbs.Relaxed != 0 {
		register = ffi.RegMRWithOptions
	}
	mr, errno := register(m.pd, addr, len(buf), accessFlags(access))
	return mr, uint64(addr), errno
}

// addressBlocks counts the blocks of addresses that unusedAddress has given out.
var addressBlocks atomic.Uint64

// unusedAddress returns an address by which peers can name the n bytes at addr, and
// by which they have named nothing before. A revoked key that the device hands out again
// is then of no use to a peer that kept it. Addresses repeat after four billion calls.
func unusedAddress(addr uintptr, n int) uint64 {
	const (
		// An address keeps its offset in a block, so that a device can still use huge pages.
		blockSize = 1 << 30
		blocks    = 1 << 32
		first     = 1 << 56 // above every address of the process
	)
	offset := uint64(addr) % blockSize
	needed := (offset + uint64(n) + blockSize - 1) / blockSize
	block := (addressBlocks.Add(needed) - needed) % blocks
	return first + block*blockSize + offset
}

func accessFlags(access verbs.Access) (flags uintptr) {
	if access&verbs.LocalWrite != 0 {
		flags |= ffi.AccessLocalWrite
	}
	if access&verbs.RemoteRead != 0 {
		flags |= ffi.AccessRemoteRead
	}
	if access&verbs.RemoteWrite != 0 {
		flags |= ffi.AccessRemoteWrite | ffi.AccessLocalWrite
	}
	if access&verbs.Relaxed != 0 {
		flags |= ffi.AccessRelaxedOrdering
	}
	return flags
}

func (r *region) deregister() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.mr == nil {
		return nil
	}
	// A device does not deregister a region that has a window.
	if err := r.closeWindowLocked(); err != nil {
		return err
	}
	m := r.domain
	if errno := ffi.DeregMR(r.mr); !m.dev.hasFreed(errno) {
		return callError("ibv_dereg_mr", errno)
	}
	r.mr = nil
	verbs.RegisteredBytes.Add(-r.size)
	r.pinner.Unpin()
	m.mu.Lock()
	delete(m.regions, r)
	m.mu.Unlock()
	m.release()
	return nil
}

func (r *region) close() error {
	if err := r.deregister(); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	buf := r.mapped
	r.mapped = nil
	if buf != nil {
		return unix.Munmap(buf)
	}
	return nil
}
