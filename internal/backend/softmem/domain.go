// Package softmem is the protection domain of the software back ends. It keeps a
// table of registered memory regions by key, and checks each of a peer's accesses
// against that table, as an adapter would.
//
// domain.go has the table, and ranges.go the regions with gaps. alloc_*.go get memory from
// the system, and buffers.go holds the buffers of posted work.
//
// The package has no goroutines. Domain.mu guards the table. Each region has its
// own lock, which a [Lease] holds for reading and a revoke takes for writing. This
// package never takes one of these locks while it holds the other.
package softmem

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/base/memcheck"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// These errors say why an access was refused. Each matches verbs.ErrAccess.
var (
	ErrKey    = fmt.Errorf("%w: unknown key", verbs.ErrAccess)
	ErrBounds = fmt.Errorf("%w: out of bounds", verbs.ErrAccess)
	ErrRights = fmt.Errorf("%w: the region lacks that right", verbs.ErrAccess)
	ErrShared = fmt.Errorf("%w: a peer cannot invalidate a key of a shared domain", verbs.ErrAccess)
)

// minKey is the lowest key of a region. Lower keys are left to zero-length operations.
const minKey = 1 << 8

// A Domain implements verbs.Domain. The zero value is an empty domain.
type Domain struct {
	mu      sync.RWMutex
	regions map[uint32]*region
	shared  atomic.Bool
}

// A region is one registered buffer.
type region struct {
	addr   uint64 // the address by which peers refer to buf[0]
	access verbs.Access
	// ranges, if not nil, are the only parts of buf that peers reach.
	ranges []verbs.Range

	mu  sync.RWMutex // read-locked while a peer's operation touches buf
	buf []byte       // nil once revoked
	// free, if not nil, frees memory that the garbage collector does not.
	free func([]byte) error
}

// Use returns the Domain for the one in a verbs.QPConfig. If that is nil, it
// returns a new Domain.
func Use(d verbs.Domain) (*Domain, error) {
	switch d := d.(type) {
	case nil:
		return new(Domain), nil
	case *Domain:
		d.RefuseInvalidation()
		return d, nil
	}
	return nil, verbs.ErrForeignDomain
}

// Alloc implements verbs.Domain.
func (d *Domain) Alloc(n int, access verbs.Access) (*verbs.Region, error) {
	if n <= 0 {
		return nil, verbs.ErrEmptyRegion
	}
	buf, free := allocate(n)
	r := newRegion(buf, access)
	r.free = free
	return d.add(r), nil
}

// allocDense is AllocSparse on Go's heap, from which nothing can be trimmed.
func (d *Domain) allocDense(access verbs.Access) (*verbs.Region, func()) {
	return d.add(newRegion(make([]byte, verbs.SparseLen), access)), func() {}
}

// Register implements verbs.Domain. Like a device, it refuses memory on which a
// peer's access would fault.
func (d *Domain) Register(buf []byte, access verbs.Access) (*verbs.Region, error) {
	var err error
	switch {
	case access&verbs.RemoteWrite != 0:
		err = memcheck.Writable(buf)
	case access&verbs.RemoteRead != 0:
		err = memcheck.Readable(buf)
	}
	if err != nil {
		return nil, err
	}
	if len(buf) == 0 {
		return nil, verbs.ErrEmptyRegion
	}
	return d.add(newRegion(buf, access)), nil
}

// newRegion returns a region for buf, and counts it as registered.
func newRegion(buf []byte, access verbs.Access) *region {
	if access&verbs.RemoteWrite != 0 {
		access |= verbs.LocalWrite
	}
	verbs.RegisteredBytes.Add(int64(len(buf)))
	return &region{access: access, buf: buf}
}

// add puts r in the table. It draws the key and the address from the runtime's ChaCha8 generator,
// so a peer can guess neither, and learns nothing of the process's memory layout.
func (d *Domain) add(r *region) *verbs.Region {
	r.addr = 1<<46 | rand.Uint64N(1<<34)<<12 // a random page in the upper half of 47 bits

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.regions == nil {
		d.regions = make(map[uint32]*region)
	}
	var key uint32
	for key < minKey || d.regions[key] != nil {
		key = rand.Uint32()
	}
	d.regions[key] = r
	buf := r.buf
	return &verbs.Region{
		Buf:       buf,
		Addr:      r.addr,
		LocalKey:  key,
		RemoteKey: key,
		Close: func() error {
			d.revoke(key, r)
			return r.freeOnce(buf)
		},
	}
}

// freeOnce frees the memory that a revoked region had. That is left to its owner's Close, because
// a peer can revoke it too.
func (r *region) freeOnce(buf []byte) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	free := r.free
	if free == nil {
		return nil
	}
	r.free = nil
	return free(buf)
}

// revoke removes r from the table, and waits for its leases to end.
func (d *Domain) revoke(key uint32, r *region) {
	d.mu.Lock()
	if d.regions[key] == r {
		delete(d.regions, key)
	}
	d.mu.Unlock()

	r.mu.Lock()
	if r.ranges == nil {
		verbs.RegisteredBytes.Add(-int64(len(r.buf)))
	}
	r.buf = nil
	r.mu.Unlock()
}

func (d *Domain) find(key uint32) *region {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.regions[key]
}

// RefuseInvalidation implements verbs.Invalidator.
func (d *Domain) RefuseInvalidation() { d.shared.Store(true) }

// Invalidate revokes a key at a peer's request. A peer may revoke only a key that
// allows remote reads or writes, in a domain that is not shared.
func (d *Domain) Invalidate(key uint32) error {
	if d.shared.Load() {
		return ErrShared
	}
	r := d.find(key)
	if r == nil {
		return ErrKey
	}
	if r.access&(verbs.RemoteRead|verbs.RemoteWrite) == 0 {
		return ErrRights
	}
	d.revoke(key, r)
	return nil
}

// A Lease keeps some bytes registered while they are in use. Revoking their region
// waits for the lease, so its holder must not block or take a second lease.
type Lease struct {
	Buf    []byte
	region *region
}

// Lease checks a peer's access to n bytes at addr, and returns those bytes. If it
// succeeds, the region stays read-locked until the caller calls Release.
func (d *Domain) Lease(key uint32, addr uint64, n int, need verbs.Access) (Lease, error) {
	r := d.find(key)
	if r == nil {
		return Lease{}, ErrKey
	}
	r.mu.RLock()
	var err error
	// An address below the region wraps to an offset far above it.
	off := addr - r.addr
	size := uint64(len(r.buf))
	switch {
	case r.buf == nil:
		err = ErrKey
	case r.access&need != need:
		err = ErrRights
	case off > size || uint64(n) > size-off || !r.allows(int(off), n):
		err = ErrBounds
	default:
		end := off + uint64(n)
		return Lease{Buf: r.buf[off:end:end], region: r}, nil
	}
	r.mu.RUnlock()
	return Lease{}, err
}

// Release ends the lease, which releases the region's lock.
func (l Lease) Release() { l.region.mu.RUnlock() }
