package regions

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"sync"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// MaxAlloc is the most bytes that Alloc gives at once.
const MaxAlloc = math.MaxInt32

var errEmpty = errors.New("the buffer is empty")

// An Owner registers memory in a domain. Closing it closes the registrations that
// are still open. It is safe for concurrent use.
type Owner struct {
	domain *Domain

	// closeMu is read-locked around each registration, so that none outlives Close.
	closeMu sync.RWMutex
	closed  bool

	mu sync.Mutex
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
	o.closeMu.RLock()
	defer o.closeMu.RUnlock()
	if o.closed {
		return nil, net.ErrClosed
	}
	// A back end's domain lasts as long as it has a queue pair or a region.
	other := NewOwner(o.domain)
	if _, err := other.Alloc(1); err != nil {
		return nil, err
	}
	return other, nil
}

// Closed reports whether Close has been called.
func (o *Owner) Closed() bool {
	o.closeMu.RLock()
	defer o.closeMu.RUnlock()
	return o.closed
}

func (o *Owner) track(registration io.Closer) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.registrations == nil {
		o.registrations = make(map[io.Closer]struct{})
	}
	o.registrations[registration] = struct{}{}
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
		return nil, fmt.Errorf("size %d is outside 1 to %d", n, MaxAlloc)
	}
	return o.Register(make([]byte, n))
}

// Register registers b for local work.
func (o *Owner) Register(b []byte) (*Region, error) {
	if len(b) == 0 {
		return nil, errEmpty
	}
	b = b[:len(b):len(b)]
	o.closeMu.RLock()
	defer o.closeMu.RUnlock()
	if o.closed {
		return nil, net.ErrClosed
	}
	if o.domain.needsNoLocalKeys {
		return &Region{buf: b}, nil
	}
	r, err := o.domain.register(b, true)
	if errors.Is(err, syscall.EFAULT) {
		// The memory is mapped read-only, but it can still be sent.
		r, err = o.domain.register(b, false)
	}
	if err != nil {
		return nil, err
	}
	r.owner = o
	o.track(r)
	o.domain.add(r)
	return r, nil
}

// Expose gives the domain's peers access to b.
func (o *Owner) Expose(b []byte, access verbs.Access) (*Exposure, error) {
	if len(b) == 0 {
		return nil, errEmpty
	}
	o.closeMu.RLock()
	defer o.closeMu.RUnlock()
	if o.closed {
		return nil, net.ErrClosed
	}
	r, err := o.domain.verbs.Register(b, access)
	if err != nil {
		return nil, err
	}
	x := &Exposure{Addr: r.Addr, Key: r.RemoteKey, owner: o, region: r, readable: access&verbs.RemoteRead != 0}
	o.domain.exposures.Add(1)
	o.track(x)
	return x, nil
}

// Close closes the owner's regions and exposures. A second call waits for the
// first, and returns net.ErrClosed.
func (o *Owner) Close() error {
	o.closeMu.Lock()
	defer o.closeMu.Unlock()
	if o.closed {
		return net.ErrClosed
	}
	o.closed = true

	o.mu.Lock()
	registrations := o.registrations
	o.registrations = nil
	o.mu.Unlock()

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
		o.domain.flushReads()
	}
	return err
}
