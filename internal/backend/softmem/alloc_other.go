//go:build !linux

package softmem

func allocate(n int) (buf []byte, free func() error) { return make([]byte, n), nil }
