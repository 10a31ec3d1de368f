package verbs

// An OpenedDomain is a protection domain that was made before any connection.
type OpenedDomain struct {
	Domain
	// Close gives up the domain, which lives on while it has a queue pair or a region.
	Close func() error
}

// A DeviceDomain is a Domain of one adapter.
type DeviceDomain interface {
	// Removed reports whether the adapter has gone. The domain is then of no use, even if an
	// adapter of the same name has taken its place.
	Removed() bool
	// RegisterWithWindow is like Register, for a buf that is not empty. If the adapter can, it also
	// gives a window: a second key to the same pages, which only lets peers read, and pins nothing.
	// Otherwise window is nil. A window cannot be named in local work, and ends with its region.
	RegisterWithWindow(buf []byte, access Access) (region, window *Region, err error)
	// RegisterDMABuf registers len(buf) bytes of the dmabuf fd, from offset on. buf gives them
	// their addresses, and is never read or written, so it may be a mapping with no access. It
	// has the same offset in its page as the bytes have.
	RegisterDMABuf(buf []byte, fd, offset int, access Access) (*Region, error)
}

// A Range is Len bytes from Offset on.
type Range struct{ Offset, Len int }

// End returns the offset after the last byte.
func (r Range) End() int { return r.Offset + r.Len }

// A SoftwareDomain is a Domain whose accesses this library checks itself. Local work on its
// queue pairs needs no keys.
type SoftwareDomain interface {
	// ExposeRanges returns a region of buf in which peers reach only the given ranges. Those
	// are in order, and neither touch nor overlap. The caller has checked that buf allows the
	// access, and does not change the ranges. Nothing is added to RegisteredBytes.
	ExposeRanges(buf []byte, ranges []Range, access Access) *Region
}

// A deviceRequest is a Request that has arrived through an adapter.
type deviceRequest interface{ Device() string }

// DeviceOf returns the name of the adapter through which req has arrived, or "" if there is none.
func DeviceOf(req Request) string {
	if r, ok := req.(deviceRequest); ok {
		return r.Device()
	}
	return ""
}
