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

// An Owner registers memory in a domain, and undoes what is left of that when it
// is closed. It is safe for concurrent use.
type Owner struct {
	domain *Domain

	// closing is read-locked around a registration, so that none outlives Close.
	closing sync.RWMutex
	closed  bool

	mu   sync.Mutex
	held map[io.Closer]struct{}
}

// NewOwner returns an owner with nothing in d.
func NewOwner(d *Domain) *Owner { return &Owner{domain: d} }

// Domain returns the owner's domain.
func (o *Owner) Domain() *Domain { return o.domain }

// Fork returns another owner, which keeps the domain alive until it is closed.
func (o *Owner) Fork() (*Owner, error) {
	fork := NewOwner(o.domain)
	err := o.whileOpen(func() error {
		// A back end's domain lasts as long as a queue pair or a region does.
		_, err := fork.Alloc(1)
		return err
	})
	return fork, err
}

// Closed reports whether Close has been called.
func (o *Owner) Closed() bool { return o.whileOpen(func() error { return nil }) != nil }

func (o *Owner) whileOpen(run func() error) error {
	o.closing.RLock()
	defer o.closing.RUnlock()
	if o.closed {
		return net.ErrClosed
	}
	return run()
}

func (o *Owner) keep(c io.Closer) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.held == nil {
		o.held = make(map[io.Closer]struct{})
	}
	o.held[c] = struct{}{}
}

func (o *Owner) forget(c io.Closer) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.held, c)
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
func (o *Owner) Register(b []byte) (r *Region, err error) {
	if len(b) == 0 {
		return nil, errEmpty
	}
	b = b[:len(b):len(b)]
	err = o.whileOpen(func() error {
		if o.domain.keyless {
			r = &Region{buf: b}
			return nil
		}
		if r, err = o.domain.register(b, true); errors.Is(err, syscall.EFAULT) {
			r, err = o.domain.register(b, false) // it is mapped read-only
		}
		if err == nil {
			r.owner = o
			o.keep(r)
			o.domain.add(r)
		}
		return err
	})
	return r, err
}

// An Exposure is memory that peers can reach. It is a registration of its own,
// which local work never uses, so that revoking it has nothing to wait for.
type Exposure struct {
	Addr uint64
	Key  uint32

	owner    *Owner
	region   *verbs.Region
	readable bool
}

// Expose gives the domain's peers access to b.
func (o *Owner) Expose(b []byte, access verbs.Access) (x *Exposure, err error) {
	if len(b) == 0 {
		return nil, errEmpty
	}
	err = o.whileOpen(func() error {
		r, err := o.domain.verbs.Register(b, access)
		if err == nil {
			x = &Exposure{Addr: r.Addr, Key: r.RemoteKey, owner: o, region: r, readable: access&verbs.RemoteRead != 0}
			o.keep(x)
		}
		return err
	})
	return x, err
}

// Close revokes the exposure.
func (x *Exposure) Close() error {
	if err := x.region.Close(); err != nil {
		return err
	}
	if x.readable {
		x.owner.domain.passFences()
	}
	x.owner.forget(x)
	return nil
}

// Close closes the owner's regions and exposures. A second call returns
// net.ErrClosed, once the first is done.
func (o *Owner) Close() (err error) {
	o.closing.Lock()
	defer o.closing.Unlock()
	if o.closed {
		return net.ErrClosed
	}
	o.closed = true
	o.mu.Lock()
	held := o.held
	o.held = nil
	o.mu.Unlock()
	readable := false
	for c := range held {
		if x, ok := c.(*Exposure); ok { // one fence does for all
			err, readable = errors.Join(err, x.region.Close()), readable || x.readable
		} else {
			err = errors.Join(err, c.Close())
		}
	}
	if readable {
		o.domain.passFences()
	}
	return err
}
