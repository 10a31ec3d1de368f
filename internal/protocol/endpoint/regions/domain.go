// Package regions looks after the memory of endpoints: who owns a registration,
// which one covers a given slice, and what to do when none does.
package regions

import (
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Domain is a protection domain, with an index of its regions by address.
type Domain struct {
	verbs verbs.Domain
	// keyless means that the back end takes local memory as it is.
	keyless bool

	mu      sync.RWMutex
	buckets map[bucket][]*Region
	classes uint64 // a bit for each class that buckets has held
	fences  map[Fence]struct{}
}

// A Fence stands for a queue pair with the SlowRevoke capability.
type Fence interface {
	// Pass returns once the Reads that were being answered are over.
	Pass()
}

// AddFence has every revoke of readable memory pass f, until RemoveFence.
func (d *Domain) AddFence(f Fence) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.fences == nil {
		d.fences = make(map[Fence]struct{})
	}
	d.fences[f] = struct{}{}
}

// RemoveFence undoes AddFence.
func (d *Domain) RemoveFence(f Fence) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.fences, f)
}

func (d *Domain) passFences() {
	var passing sync.WaitGroup
	d.mu.RLock()
	for f := range d.fences {
		passing.Go(f.Pass)
	}
	d.mu.RUnlock()
	passing.Wait()
}

// A bucket holds the regions of at most 1<<class bytes that start in one aligned
// block of that size. A region that covers an address is then in that address's
// block or in the one before, however regions overlap.
type bucket struct {
	class int
	block uintptr
}

// NewDomain returns the domain of qp, which shares it with no other yet.
func NewDomain(qp verbs.QP) *Domain {
	return &Domain{verbs: qp.Domain(), keyless: qp.Caps().Unregistered}
}

// Verbs returns the back end's domain.
func (d *Domain) Verbs() verbs.Domain { return d.verbs }

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

func bucketOf(b []byte) bucket {
	class := bits.Len(uint(len(b) - 1))
	return bucket{class, address(b) >> class}
}

func (d *Domain) add(r *Region) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.buckets == nil {
		d.buckets = make(map[bucket][]*Region)
	}
	at := bucketOf(r.buf)
	d.buckets[at] = append(d.buckets[at], r)
	d.classes |= 1 << at.class
}

func (d *Domain) remove(r *Region) {
	d.mu.Lock()
	defer d.mu.Unlock()
	at := bucketOf(r.buf)
	if d.buckets[at] = slices.DeleteFunc(d.buckets[at], func(o *Region) bool { return o == r }); len(d.buckets[at]) == 0 {
		delete(d.buckets, at)
	}
}

// find returns a region that covers b and has been acquired, or nil.
func (d *Domain) find(b []byte, writable bool) *Region {
	d.mu.RLock()
	defer d.mu.RUnlock()
	for classes := d.classes; classes != 0; classes &= classes - 1 {
		class := bits.TrailingZeros64(classes)
		for back := range uintptr(2) {
			for _, r := range d.buckets[bucket{class, address(b)>>class - back}] {
				if r.acquire(b, writable) {
					return r
				}
			}
		}
	}
	return nil
}

// A Region is memory that is registered for local work. No peer can reach it.
type Region struct {
	buf      []byte
	owner    *Owner
	verbs    *verbs.Region // nil if the domain is keyless
	writable bool

	closed atomic.Bool
	// users counts the bindings that use the registration, and the owner.
	users atomic.Int64
}

func (d *Domain) register(b []byte, writable bool) (*Region, error) {
	var access verbs.Access
	if writable {
		access = verbs.LocalWrite
	}
	registered, err := d.verbs.Register(b, access)
	if err != nil {
		return nil, err
	}
	r := &Region{buf: b, verbs: registered, writable: writable}
	r.users.Store(1)
	return r, nil
}

// Bytes returns the region's memory.
func (r *Region) Bytes() []byte { return r.buf }

// acquire adds a user, if r is open and covers b.
func (r *Region) acquire(b []byte, writable bool) bool {
	// An address below the region wraps to an offset far above it.
	off, size := address(b)-address(r.buf), uintptr(len(r.buf))
	if off > size || uintptr(len(b)) > size-off || writable && !r.writable || r.closed.Load() {
		return false
	}
	for n := r.users.Load(); n > 0; n = r.users.Load() {
		if r.users.CompareAndSwap(n, n+1) {
			return true
		}
	}
	return false
}

func (r *Region) release() error {
	if r.users.Add(-1) > 0 {
		return nil
	}
	return r.verbs.Close()
}

// Close ends the registration, as soon as no unfinished work uses it.
func (r *Region) Close() error {
	if r.closed.Swap(true) || r.verbs == nil {
		return nil
	}
	r.owner.forget(r)
	r.owner.domain.remove(r)
	return r.release()
}
