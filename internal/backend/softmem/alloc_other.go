//go:build !linux

package softmem

// allocate returns n zeroed bytes from Go's heap, which need no freeing.
func allocate(n int) (buf []byte, free func() error) { return make([]byte, n), nil }
