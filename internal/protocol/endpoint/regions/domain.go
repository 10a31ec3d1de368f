// Package regions manages the memory of endpoints.
//
// A device can use only memory that has been registered with it, and names such
// memory by a key. Keys are valid within one protection domain, a [Domain]. A
// [Region] is registered for this end's work, and an [Exposure] is registered for
// peers to read or write. An [Owner] makes both, and closes what is left of them
// when it is closed. A [Mapper] finds the region that covers a slice. If there is
// none, it registers the slice or copies it through a bounce buffer, which is a
// registered buffer of its own.
//
// Domain is in domain.go, Region and Exposure are in region.go, Owner is in owner.go
// and open.go, and Mapper is in mapper.go.
//
// # Locks
//
// They are taken in this order:
//
//  1. Owner.closeMu makes a second Owner.Close wait for the first.
//  2. An endpoint's lock guards its Mapper. Owner.Close takes it through a [Flusher].
//  3. Owner.mu guards the owner's set of registrations, and Domain.mu guards the
//     index of regions and the flushers. Neither is held while another is taken.
//
// A device can take long to register or deregister memory, so no lock is held
// meanwhile, except closeMu.
//
// # Goroutines
//
// Revoking read rights starts one goroutine for each Flusher, and waits for them.
package regions

import (
	"context"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Domain is a protection domain, with an index of its regions by address.
type Domain struct {
	verbs verbs.Domain
	// needsNoLocalKeys means that the back end can use unregistered local memory.
	needsNoLocalKeys bool
	// exposures counts the exposures that have not been revoked.
	exposures atomic.Int64
	shared    atomic.Bool

	mu      sync.RWMutex
	buckets map[bucket][]*Region
	// sizeClasses has a bit for each size class that buckets has ever held.
	sizeClasses uint64
	flushers    map[Flusher]struct{}
}

// NewDomain returns the domain of qp, which no other queue pair shares yet.
func NewDomain(qp verbs.QP) *Domain {
	return &Domain{verbs: qp.Domain(), needsNoLocalKeys: qp.Caps().Unregistered}
}

// Verbs returns the back end's domain.
func (d *Domain) Verbs() verbs.Domain { return d.verbs }

// HasExposures reports whether peers can reach any memory of the domain.
func (d *Domain) HasExposures() bool { return d.exposures.Load() > 0 }

// Shared reports whether [Owner.Share] has been called for the domain.
func (d *Domain) Shared() bool { return d.shared.Load() }

// A Flusher represents a queue pair with the SlowRevoke quirk, which can go on
// reading revoked memory to finish a response to the peer's RDMA Read.
type Flusher interface {
	// FlushReads returns nil once the responses that had begun are over, or an
	// error if ctx ends first.
	FlushReads(ctx context.Context) error
}

// AddFlusher makes each revocation of read rights wait for f, until RemoveFlusher.
func (d *Domain) AddFlusher(f Flusher) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.flushers == nil {
		d.flushers = make(map[Flusher]struct{})
	}
	d.flushers[f] = struct{}{}
}

// RemoveFlusher undoes AddFlusher.
func (d *Domain) RemoveFlusher(f Flusher) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.flushers, f)
}

// flushReads runs all flushers in parallel, since each takes a round trip.
func (d *Domain) flushReads(ctx context.Context) error {
	var flushing errgroup.Group
	d.mu.RLock()
	for f := range d.flushers {
		flushing.Go(func() error { return f.FlushReads(ctx) })
	}
	d.mu.RUnlock()
	return flushing.Wait()
}

// A bucket holds the regions of at most 1<<sizeClass bytes that start in one
// aligned block of that size. A region that covers an address therefore starts in
// that address's block or in the one before, however the regions overlap.
type bucket struct {
	sizeClass int
	block     uintptr
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

func bucketOf(b []byte) bucket {
	sizeClass := bits.Len(uint(len(b) - 1))
	return bucket{sizeClass, address(b) >> sizeClass}
}

// add puts r in the index.
func (d *Domain) add(r *Region) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.buckets == nil {
		d.buckets = make(map[bucket][]*Region)
	}
	key := bucketOf(r.buf)
	d.buckets[key] = append(d.buckets[key], r)
	d.sizeClasses |= 1 << key.sizeClass
}

// remove takes r out of the index.
func (d *Domain) remove(r *Region) {
	d.mu.Lock()
	defer d.mu.Unlock()
	key := bucketOf(r.buf)
	d.buckets[key] = slices.DeleteFunc(d.buckets[key], func(other *Region) bool { return other == r })
	if len(d.buckets[key]) == 0 {
		delete(d.buckets, key)
	}
}

// acquire returns a region that covers b, which the caller must release, or nil.
func (d *Domain) acquire(b []byte, writable bool) *Region {
	d.mu.RLock()
	defer d.mu.RUnlock()
	// Each iteration handles the lowest bit that is set, and then clears it.
	for classes := d.sizeClasses; classes != 0; classes &= classes - 1 {
		sizeClass := bits.TrailingZeros64(classes)
		block := address(b) >> sizeClass
		for _, start := range [2]uintptr{block, block - 1} {
			for _, r := range d.buckets[bucket{sizeClass, start}] {
				if r.acquire(b, writable) {
					return r
				}
			}
		}
	}
	return nil
}
