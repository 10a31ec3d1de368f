//go:build !linux

package softmem

import "github.com/rdmaconn/rdmaconn/internal/verbs"

// allocate returns n zeroed bytes from Go's heap, which need no freeing.
func allocate(n int) (buf []byte, free func([]byte) error) { return make([]byte, n), nil }

// AllocSparse implements verbs.SparseDomain, with memory that is never trimmed.
func (d *Domain) AllocSparse(access verbs.Access) (*verbs.Region, func()) {
	return d.allocDense(access)
}
