package softmem

import "syscall"

// mmapThreshold is the size from which memory is mapped and not taken from Go's
// heap. Mapped pages cost nothing until they are touched. They also go back to the
// system as soon as they are freed, whereas an idle process collects no garbage.
const mmapThreshold = 64 << 10

// allocate returns n zeroed bytes and a function that frees them. The function is
// nil if the garbage collector does that.
func allocate(n int) (buf []byte, free func([]byte) error) {
	if n >= mmapThreshold {
		mapped, err := syscall.Mmap(-1, 0, n, syscall.PROT_READ|syscall.PROT_WRITE,
			syscall.MAP_PRIVATE|syscall.MAP_ANON)
		if err == nil {
			return mapped, syscall.Munmap
		}
	}
	return make([]byte, n), nil
}
