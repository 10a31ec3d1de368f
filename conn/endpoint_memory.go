package conn

import (
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint/regions"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Remote names a byte of a peer's memory. Its fields are what protocols put in
// their messages.
type Remote struct {
	Addr uint64
	Key  uint32
}

// At returns the place offset bytes after r.
func (r Remote) At(offset int) Remote { return Remote{Addr: r.Addr + uint64(offset), Key: r.Key} }

// Rights are what peers may do to exposed memory.
type Rights uint8

// The rights, which combine with |.
const (
	RemoteRead Rights = 1 << iota
	RemoteWrite
)

// A Region is memory that stays registered with a device, so that work on any
// part of it needs no copy and no system call. A device treats other memory more
// slowly: it copies up to 4 KiB, and registers the rest afresh for each Work.
// Software back ends treat all memory alike.
//
// A region gives peers no rights. On a device it counts against the process's
// limit on locked memory.
type Region struct {
	region  *regions.Region
	network string
}

// Bytes returns the region's memory, which stays valid after Close.
func (r *Region) Bytes() []byte { return r.region.Bytes() }

// Close ends the registration. Unfinished work on the memory carries on, and owns
// it as before. A second call does nothing.
func (r *Region) Close() error { return opError("deregister", r.network, nil, nil, r.region.Close()) }

// An Exposure is memory that the peers of one protection domain can reach, at
// any time and without this program's taking part.
type Exposure struct {
	exposure *regions.Exposure
	network  string
}

// Remote returns the name of the first byte, for the peer.
func (x *Exposure) Remote() Remote { return Remote{Addr: x.exposure.Addr, Key: x.exposure.Key} }

// Revoke takes the peers' rights away. Once it has returned nil, no peer reads or
// changes the memory: an access that is under way or comes later ends that peer's
// connection with [ErrAccess]. A second call does no harm.
//
// On Linux's siw, revoking RemoteRead waits for a round trip to each peer, because
// that driver finishes the answers that it has begun.
func (x *Exposure) Revoke() error { return opError("revoke", x.network, nil, nil, x.exposure.Close()) }

// A Domain is a handle on a protection domain, which endpoints share by naming it
// in their [EndpointConfig]. Its regions serve all of them, and every one of
// their peers can reach whatever any of them has exposed.
//
// It belongs to one device. The software back ends together count as one.
type Domain struct {
	memory  *regions.Owner
	network string
}

// Alloc is [Endpoint.Alloc] for memory that lasts until d is closed.
func (d *Domain) Alloc(n int) (*Region, error) { return d.region(d.memory.Alloc(n)) }

// Register is [Endpoint.Register] for a region that lasts until d is closed.
func (d *Domain) Register(b []byte) (*Region, error) { return d.region(d.memory.Register(b)) }

func (d *Domain) region(r *regions.Region, err error) (*Region, error) {
	if err != nil {
		return nil, d.opError("register", err)
	}
	return &Region{region: r, network: d.network}, nil
}

// Expose is [Endpoint.Expose] for an exposure that lasts until d is closed.
func (d *Domain) Expose(b []byte, rights Rights) (*Exposure, error) {
	if rights == 0 || rights&^(RemoteRead|RemoteWrite) != 0 {
		return nil, d.opError("expose", fmt.Errorf("rights %#x are not RemoteRead, RemoteWrite or both", uint8(rights)))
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
// Its endpoints carry on, and no new one can name it.
func (d *Domain) Close() error { return d.opError("close", d.memory.Close()) }

func (d *Domain) opError(op string, err error) error { return opError(op, d.network, nil, nil, err) }

// inDomain calls use with the endpoint's own handle on its domain.
func inDomain[T any](e *Endpoint, use func(*Domain) (*T, error)) (*T, error) {
	if err := e.Err(); err != nil {
		return nil, err
	}
	return use(&Domain{memory: e.memory, network: e.network})
}

// Alloc returns a region of n zeroed bytes, where n is below 2 GiB. It lasts until
// it or the endpoint is closed.
func (e *Endpoint) Alloc(n int) (*Region, error) {
	return inDomain(e, func(d *Domain) (*Region, error) { return d.Alloc(n) })
}

// Register makes a region of the caller's memory, from Go's heap or from mmap. It
// lasts until it or the endpoint is closed, and b must stay mapped until then.
func (e *Endpoint) Register(b []byte) (*Region, error) {
	return inDomain(e, func(d *Domain) (*Region, error) { return d.Register(b) })
}

// Expose gives the peer rights to b and nothing around it, until the exposure is
// revoked or the endpoint is closed. b need not be in a [Region].
func (e *Endpoint) Expose(b []byte, rights Rights) (*Exposure, error) {
	return inDomain(e, func(d *Domain) (*Exposure, error) { return d.Expose(b, rights) })
}

// ShareDomain returns a handle on the endpoint's protection domain, which
// outlives the endpoint until the caller closes it.
func (e *Endpoint) ShareDomain() (*Domain, error) {
	return inDomain(e, func(d *Domain) (*Domain, error) {
		memory, err := d.memory.Fork()
		if err != nil {
			return nil, d.opError("register", err)
		}
		return &Domain{memory: memory, network: d.network}, nil
	})
}
