package softmem

import "syscall"

// mapFrom is the size from which memory comes straight from the system. Pages that
// are never touched then cost nothing, and all go back at once, though a process
// that has fallen idle collects no garbage.
const mapFrom = 64 << 10

// allocate returns n zeroed bytes, and the function that frees them, if one must.
func allocate(n int) (buf []byte, free func() error) {
	if n >= mapFrom {
		if buf, err := syscall.Mmap(-1, 0, n, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON); err == nil {
			return buf, func() error { return syscall.Munmap(buf) }
		}
	}
	return make([]byte, n), nil
}
