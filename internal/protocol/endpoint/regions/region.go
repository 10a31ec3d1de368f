package regions

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Region is memory that is registered for local work. No peer can reach one that
// an Owner made.
type Region struct {
	buf    []byte
	owner  *Owner        // nil if a Mapper made the region
	verbs  *verbs.Region // nil if the domain needs no local keys
	access verbs.Access

	closed atomic.Bool
	// refs counts the mappings that use the registration, and its creator.
	refs atomic.Int64
}

// register returns a new region, which is not in the index.
func (d *Domain) register(b []byte, access verbs.Access) (*Region, error) {
	registered, err := d.verbs.Register(b, access)
	if err != nil {
		return nil, err
	}
	r := &Region{buf: b, verbs: registered, access: access}
	r.refs.Store(1)
	return r, nil
}

// Bytes returns the region's memory.
func (r *Region) Bytes() []byte { return r.buf }

// acquire adds a reference if r is open and covers b, and reports whether it did.
func (r *Region) acquire(b []byte, writable bool) bool {
	// An address below the region wraps around to an offset far above it.
	offset := address(b) - address(r.buf)
	size := uintptr(len(r.buf))
	if offset > size || uintptr(len(b)) > size-offset {
		return false
	}
	if (writable && r.access == 0) || r.closed.Load() {
		return false
	}
	for {
		refs := r.refs.Load()
		if refs <= 0 {
			return false // it has just been deregistered
		}
		if r.refs.CompareAndSwap(refs, refs+1) {
			return true
		}
	}
}

// release drops a reference. If that was the last, it adds the registration to unused.
func (r *Region) release(unused *Unused) {
	if r.refs.Add(-1) == 0 {
		*unused = append(*unused, r.verbs)
	}
}

// Unused holds registrations that no work needs any more. They are collected with an
// endpoint's lock held, and closed without it.
type Unused []*verbs.Region

// Close deregisters the memory. If another goroutine is doing so, it waits for that.
func (u Unused) Close() (err error) {
	for _, r := range u {
		err = errors.Join(err, r.Close())
	}
	return err
}

// Close ends the registration, as soon as no unfinished work uses it.
func (r *Region) Close() error {
	wasClosed := r.closed.Swap(true)
	if wasClosed || r.verbs == nil {
		return nil
	}
	r.owner.untrack(r)
	r.owner.domain.remove(r)
	var unused Unused
	r.release(&unused)
	return unused.Close()
}

// An Exposure is memory that peers can reach. It has a registration of its own,
// which local work never uses, so that revoking it need not wait for such work.
type Exposure struct {
	// Addr and Key are what a peer needs to name the first byte.
	Addr uint64
	Key  uint32

	owner    *Owner
	region   *verbs.Region
	readable bool
}

// Close revokes the exposure.
func (x *Exposure) Close() error { return x.Revoke(context.Background()) }

// Revoke is like Close, but stops waiting for flushers when ctx ends, and then returns
// their error.
func (x *Exposure) Revoke(ctx context.Context) error {
	if err := x.region.Close(); err != nil {
		return err
	}
	if x.readable {
		if err := x.owner.domain.flushReads(ctx); err != nil {
			return err
		}
	}
	tracked := x.owner.untrack(x)
	if tracked {
		x.owner.domain.exposures.Add(-1)
	}
	return nil
}
