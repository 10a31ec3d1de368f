package conn

import (
	"context"
	"fmt"
	"os"

	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint/regions"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A Remote names a byte of a peer's memory. Protocols send its fields in their
// messages, to tell the peer where to write or read.
type Remote struct {
	Addr uint64
	Key  uint32
}

// At returns the name of the byte that is offset bytes after r.
func (r Remote) At(offset int) Remote { return Remote{Addr: r.Addr + uint64(offset), Key: r.Key} }

// Rights are what peers may do to exposed memory.
type Rights uint8

// The rights, which combine with |.
const (
	RemoteRead Rights = 1 << iota
	RemoteWrite
)

// A Region is memory that stays registered with a device, so that work on any
// part of it needs no copy and no system call. Work on other memory is slower on a
// device: up to 4 KiB is copied, and more than that is registered for each Work.
// Software back ends treat all memory alike. So do Reads on an iWARP adapter, whose
// memory has to be open to the peer while they last.
//
// A region gives peers no rights. On a device it counts against the process's
// limit on locked memory.
type Region struct {
	region  *regions.Region
	network string
}

// Bytes returns the region's memory, which stays valid after Close.
func (r *Region) Bytes() []byte { return r.region.Bytes() }

// Close ends the registration. Unfinished work on the memory continues, and still
// owns it. A second call does nothing.
func (r *Region) Close() error { return opError("deregister", r.network, nil, nil, r.region.Close()) }

// An Exposure is memory that the peers of one protection domain can reach, at
// any time and without any action by this program.
type Exposure struct {
	exposure *regions.Exposure
	network  string
}

// Remote returns the name of the first byte, for the peer.
func (x *Exposure) Remote() Remote { return Remote{Addr: x.exposure.Addr, Key: x.exposure.Key} }

// Revoke takes the peers' rights away. Once it has returned nil, no peer reads or
// changes the memory. An access that is in progress or comes later ends that peer's
// connection with [ErrAccess]. It is safe to call Revoke again.
//
// On siw, Linux's software iWARP driver, revoking RemoteRead waits for a round trip
// to each peer, because that driver finishes the Read responses that it has begun.
func (x *Exposure) Revoke() error { return x.RevokeContext(context.Background()) }

// RevokeContext is like [Exposure.Revoke], but stops waiting for peers when ctx ends.
// No new access begins after that, and the endpoints carry on. But a Read that had
// begun may still see the memory, until a later call returns nil.
func (x *Exposure) RevokeContext(ctx context.Context) error {
	return opError("revoke", x.network, nil, nil, x.exposure.Revoke(ctx))
}

// A Domain is a handle on a protection domain, the scope within which memory is
// registered. Endpoints share one by naming it in their [EndpointConfig]. All of
// them can use its regions, and the peer of each can reach whatever any of them
// has exposed.
//
// A domain belongs to one device. The software back ends together count as one.
// [OpenDomain] and [Endpoint.ShareDomain] return one.
type Domain struct {
	memory  *regions.Owner
	network string
}

// OpenDomain returns a new protection domain on one of p's devices, so that memory can be
// registered and exposed before any endpoint exists. The caller has to close it. No peer
// may invalidate its keys.
//
// device is the name in a [provider.Device], a [provider.Path] or an [EndpointRequest]. An
// adapter needs an IP address, and the error for one that has none, or is not there, matches
// [ErrNoDevice]. A software provider ignores the name, and its domain serves every software
// provider. Once OpenDomain has returned, ctx has no effect.
func OpenDomain(ctx context.Context, p provider.Provider, device string) (*Domain, error) {
	backend, ok := p.(verbs.Provider)
	if !ok {
		err := fmt.Errorf("%w: the provider was not made by a provider package", os.ErrInvalid)
		return nil, opError("open", "", nil, nil, err)
	}
	d := &Domain{network: p.Network()}
	err := ctx.Err()
	if err == nil {
		d.memory, err = regions.Open(ctx, backend, device)
	}
	if err != nil {
		return nil, d.opError("open", err)
	}
	return d, nil
}

// Alloc is like [Endpoint.Alloc], but the region lasts until d is closed.
func (d *Domain) Alloc(n int) (*Region, error) { return d.wrapRegion(d.memory.Alloc(n)) }

// Register is like [Endpoint.Register], but the region lasts until d is closed.
func (d *Domain) Register(b []byte) (*Region, error) { return d.wrapRegion(d.memory.Register(b)) }

func (d *Domain) wrapRegion(r *regions.Region, err error) (*Region, error) {
	if err != nil {
		return nil, d.opError("register", err)
	}
	return &Region{region: r, network: d.network}, nil
}

// Expose is like [Endpoint.Expose], but the exposure lasts until d is closed.
func (d *Domain) Expose(b []byte, rights Rights) (*Exposure, error) {
	if rights == 0 || rights&^(RemoteRead|RemoteWrite) != 0 {
		err := fmt.Errorf("%w: rights %#x are not RemoteRead, RemoteWrite or both", os.ErrInvalid, uint8(rights))
		return nil, d.opError("expose", err)
	}
	var access verbs.Access
	if rights&RemoteRead != 0 {
		access |= verbs.RemoteRead
	}
	if rights&RemoteWrite != 0 {
		access |= verbs.RemoteWrite
	}
	x, err := d.memory.Expose(b, access)
	if err != nil {
		return nil, d.opError("expose", err)
	}
	return &Exposure{exposure: x, network: d.network}, nil
}

// Close closes the regions and revokes the exposures that were made through d.
// The endpoints that share d stay open, but no new one can use it.
func (d *Domain) Close() error { return d.opError("close", d.memory.Close()) }

func (d *Domain) opError(op string, err error) error { return opError(op, d.network, nil, nil, err) }

// domain returns a handle for memory that is freed when the endpoint is closed.
func (e *Endpoint) domain() *Domain { return &Domain{memory: e.engine.Memory(), network: e.network} }

// Alloc returns a region of n zeroed bytes, where n is below 2 GiB. The region lasts
// until it or the endpoint is closed.
func (e *Endpoint) Alloc(n int) (*Region, error) {
	if err := e.Err(); err != nil {
		return nil, err
	}
	return e.domain().Alloc(n)
}

// Register makes a region of the caller's memory, from Go's heap or from mmap. The
// region lasts until it or the endpoint is closed, and b must stay mapped until then.
func (e *Endpoint) Register(b []byte) (*Region, error) {
	if err := e.Err(); err != nil {
		return nil, err
	}
	return e.domain().Register(b)
}

// Expose gives the peer rights to exactly the bytes of b, until the exposure is
// revoked or the endpoint is closed. b need not be in a [Region], and must stay
// mapped until then. If it is read-only, RemoteWrite fails with [syscall.EFAULT].
func (e *Endpoint) Expose(b []byte, rights Rights) (*Exposure, error) {
	if err := e.Err(); err != nil {
		return nil, err
	}
	return e.domain().Expose(b, rights)
}

// ShareDomain returns a handle on the endpoint's protection domain. The handle stays
// valid after the endpoint is closed, until the caller closes it. From then on
// no peer may invalidate a key of the domain.
func (e *Endpoint) ShareDomain() (*Domain, error) {
	if err := e.Err(); err != nil {
		return nil, err
	}
	memory, err := e.engine.Memory().Share()
	if err != nil {
		return nil, e.domain().opError("register", err)
	}
	return &Domain{memory: memory, network: e.network}, nil
}
