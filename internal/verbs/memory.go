package verbs

import (
	"fmt"
	"os"
	"sync/atomic"
)

// RegisteredBytes is the total size of the open regions in the process. Each
// Domain adds and subtracts its own.
var RegisteredBytes atomic.Int64

// Access is a set of rights to a region. Local reading is always allowed.
type Access uint8

// The rights. RemoteWrite implies LocalWrite.
const (
	LocalWrite Access = 1 << iota // receives may land in it; for Reads see Quirks.ReadSinkAccess
	RemoteRead
	RemoteWrite
	// RemoteOnly gives up the right to name the region in local work. In return, its
	// Addr and RemoteKey are most unlikely to name another region after it is closed.
	RemoteOnly
	// Relaxed lets an adapter store what arrives in any order, which can be much faster. The
	// bytes of a Write are then known to be in place only once a later Read has been answered.
	Relaxed
)

// ErrEmptyRegion is the error for a region of no bytes.
var ErrEmptyRegion = fmt.Errorf("%w: the buffer is empty", os.ErrInvalid)

// A Domain is a protection domain: a key works on all of its queue pairs and on
// no others. It lives as long as one of its queue pairs or regions does, and is
// safe for concurrent use.
type Domain interface {
	// Register registers the caller's memory, which must not be empty. The error
	// matches syscall.EFAULT if a peer would fault on it.
	Register(buf []byte, access Access) (*Region, error)
	// Alloc registers n zeroed bytes that are freed with the region.
	Alloc(n int, access Access) (*Region, error)
}

// An Invalidator is a Domain whose regions a peer can revoke, by a Send with
// invalidate. That ends once the domain is shared, so that no peer can take a region
// from the others (RFC 5040, section 8.1.1).
type Invalidator interface {
	// RefuseInvalidation is for a domain that is about to be shared. Naming it in
	// a QPConfig has the same effect.
	RefuseInvalidation()
}

// A Region is registered memory.
type Region struct {
	Buf []byte
	// Addr is the address by which a peer names Buf[0].
	Addr                uint64
	LocalKey, RemoteKey uint32
	// Close revokes the region: once it returns, no peer reads or changes Buf.
	// The caller first lets its own work on Buf finish. A second call does nothing.
	Close func() error
}

// Segment returns n bytes of the region from offset off.
func (r *Region) Segment(off, n int) Segment {
	return Segment{Buf: r.Buf[off : off+n], Key: r.LocalKey}
}

// SparseLen is the size of the regions of a SparseDomain.
const SparseLen = 16 << 10

// A SparseDomain is a Domain whose memory no device holds on to, so that pages of zeros need not
// take room.
type SparseDomain interface {
	// AllocSparse is like Alloc of SparseLen bytes. trim gives the system those pages of the open
	// region that hold only zeros. That changes no byte, even while a peer is writing, but the
	// caller must not write meanwhile. The memory goes to another region once this one is closed.
	AllocSparse(access Access) (r *Region, trim func())
}
