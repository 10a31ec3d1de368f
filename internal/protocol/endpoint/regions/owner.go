package regions

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"sync"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/base/memcheck"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// MaxAlloc is the most bytes that Alloc gives at once.
const MaxAlloc = math.MaxInt32

// An Owner registers memory in a domain. Closing it closes the registrations that
// are still open. It is safe for concurrent use.
type Owner struct {
	domain *Domain

	closeMu sync.Mutex // held throughout Close

	mu     sync.Mutex
	closed bool
	// registrations holds the open regions and exposures.
	registrations map[io.Closer]struct{}
}

// NewOwner returns an owner that has registered nothing in d.
func NewOwner(d *Domain) *Owner { return &Owner{domain: d} }

// Domain returns the owner's domain.
func (o *Owner) Domain() *Domain { return o.domain }

// Share returns another owner for the same domain, which keeps the domain alive
// until that owner is closed.
func (o *Owner) Share() (*Owner, error) {
	if o.Closed() {
		return nil, net.ErrClosed
	}
	// A back end's domain lasts as long as it has a queue pair or a region.
	other := NewOwner(o.domain)
	if _, err := other.Alloc(1); err != nil {
		return nil, err
	}
	o.domain.shared.Store(true)
	if invalidator, ok := o.domain.verbs.(verbs.Invalidator); ok {
		invalidator.RefuseInvalidation()
	}
	return other, nil
}

// Closed reports whether Close has been called.
func (o *Owner) Closed() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.closed
}

// track records a new registration. It returns false if the owner has been closed
// meanwhile, and the caller must then end the registration.
func (o *Owner) track(registration io.Closer) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed {
		return false
	}
	if o.registrations == nil {
		o.registrations = make(map[io.Closer]struct{})
	}
	o.registrations[registration] = struct{}{}
	return true
}

// untrack forgets a registration, and reports whether it was still tracked.
func (o *Owner) untrack(registration io.Closer) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	_, tracked := o.registrations[registration]
	delete(o.registrations, registration)
	return tracked
}

// Alloc registers n new bytes. They are on Go's heap, so that a slice which
// outlives the region stays valid.
func (o *Owner) Alloc(n int) (*Region, error) {
	if n < 1 || n > MaxAlloc {
		return nil, fmt.Errorf("%w: size %d is outside 1 to %d", os.ErrInvalid, n, MaxAlloc)
	}
	return o.Register(make([]byte, n))
}

// checkNew returns why b cannot be registered, or nil.
func (o *Owner) checkNew(b []byte) error {
	switch {
	case len(b) == 0:
		return verbs.ErrEmptyRegion
	case o.Closed():
		return net.ErrClosed
	}
	return nil
}

// Register registers b for local work.
func (o *Owner) Register(b []byte) (*Region, error) {
	if err := o.checkNew(b); err != nil {
		return nil, err
	}
	b = b[:len(b):len(b)]
	if o.domain.needsNoLocalKeys {
		if err := memcheck.Readable(b); err != nil {
			return nil, err
		}
		return &Region{buf: b}, nil
	}
	r, err := o.domain.register(b, verbs.LocalWrite)
	if errors.Is(err, syscall.EFAULT) {
		// The memory may be mapped read-only, and can then still be sent.
		r, err = o.domain.register(b, 0)
	}
	if err != nil {
		return nil, err
	}
	r.owner = o
	o.domain.add(r)
	tracked := o.track(r)
	if !tracked {
		return nil, errors.Join(net.ErrClosed, r.Close())
	}
	return r, nil
}

// Expose gives the domain's peers access to b.
func (o *Owner) Expose(b []byte, access verbs.Access) (*Exposure, error) {
	if err := o.checkNew(b); err != nil {
		return nil, err
	}
	r, err := o.domain.verbs.Register(b, access|verbs.RemoteOnly)
	if err != nil {
		return nil, err
	}
	x := &Exposure{Addr: r.Addr, Key: r.RemoteKey, owner: o, region: r, readable: access&verbs.RemoteRead != 0}
	o.domain.exposures.Add(1)
	tracked := o.track(x)
	if !tracked {
		o.domain.exposures.Add(-1)
		return nil, errors.Join(net.ErrClosed, r.Close())
	}
	return x, nil
}

// Close closes the owner's regions and exposures. It does not wait for one that is being
// made, whose call fails. A second Close waits for the first, and returns net.ErrClosed.
func (o *Owner) Close() error {
	o.closeMu.Lock()
	defer o.closeMu.Unlock()
	o.mu.Lock()
	wasClosed, registrations := o.closed, o.registrations
	o.closed = true
	o.registrations = nil
	o.mu.Unlock()
	if wasClosed {
		return net.ErrClosed
	}

	var err error
	needFlush := false
	for registration := range registrations {
		x, isExposure := registration.(*Exposure)
		if !isExposure {
			err = errors.Join(err, registration.Close())
			continue
		}
		// Exposure.Close would flush for each exposure, where one flush serves all.
		err = errors.Join(err, x.region.Close())
		o.domain.exposures.Add(-1)
		needFlush = needFlush || x.readable
	}
	if needFlush {
		err = errors.Join(err, o.domain.flushReads(context.Background()))
	}
	return err
}
