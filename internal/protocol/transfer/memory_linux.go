package transfer

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/qos"
)

// FileMemory returns size bytes of the file fd, from offset on. It does not need fd afterwards.
func FileMemory(fd uintptr, offset, size int) (Memory, error) {
	if err := checkPoolSize(size); err != nil {
		return Memory{}, err
	}
	var stat unix.Stat_t
	var fs unix.Statfs_t
	if err := cmp.Or(unix.Fstat(int(fd), &stat), unix.Fstatfs(int(fd), &fs)); err != nil {
		return Memory{}, os.NewSyscallError("fstat", err)
	}
	if offset < 0 || int64(offset) > stat.Size-int64(size) {
		return Memory{}, invalid("%d bytes at %d are outside a file of %d bytes", size, offset, stat.Size)
	}
	pageSize := os.Getpagesize()
	if uint32(fs.Type) == unix.HUGETLBFS_MAGIC {
		pageSize = int(fs.Bsize)
	}
	skipped := offset % pageSize
	length := (skipped + size + pageSize - 1) / pageSize * pageSize

	m, err := mapFile(int(fd), offset-skipped, length)
	if uint32(fs.Type) == unix.DMA_BUF_MAGIC {
		m, err = dmabufMemory(int(fd), offset, length, m)
	}
	if err != nil {
		return Memory{}, err
	}
	m.buf = m.buf[skipped : skipped+size : skipped+size]
	return m, nil
}

// mapFile maps a file for writing, or only for reading if it allows no more.
func mapFile(fd, offset, length int) (Memory, error) {
	m := Memory{mapped: true, writable: true}
	buf, err := unix.Mmap(fd, int64(offset), length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if errors.Is(err, os.ErrPermission) {
		m.writable = false
		buf, err = unix.Mmap(fd, int64(offset), length, unix.PROT_READ, unix.MAP_SHARED)
	}
	if err != nil {
		return Memory{}, fmt.Errorf("the file cannot be mapped: %w", err)
	}
	m.buf = buf
	m.free = func() error { return unix.Munmap(buf) }
	return m, nil
}

// dmabufMemory returns the memory of a dmabuf, given its mapping. A GPU's often has none, and
// then takes its addresses from a mapping that allows no access.
func dmabufMemory(fd, offset, length int, m Memory) (Memory, error) {
	if !m.mapped {
		buf, err := unix.Mmap(-1, 0, length, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
		if err != nil {
			return Memory{}, os.NewSyscallError("mmap", err)
		}
		m = Memory{buf: buf, writable: true, free: func() error { return unix.Munmap(buf) }}
	}
	// An adapter that is added later needs the descriptor too.
	kept, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return Memory{}, errors.Join(os.NewSyscallError("fcntl", err), m.free())
	}
	unmap := m.free
	m.dmabuf = &dmabuf{fd: kept, offset: offset}
	m.free = func() error { return errors.Join(unmap(), unix.Close(kept)) }
	return m, nil
}

// nodeOf returns the NUMA node of the page at p. It is unknown where a sandbox forbids asking.
func nodeOf(p *byte) qos.NUMANode {
	const nodeOfAddress = 1 | 2 // MPOL_F_NODE and MPOL_F_ADDR
	node := int32(-1)
	_, _, _ = unix.Syscall6(unix.SYS_GET_MEMPOLICY,
		uintptr(unsafe.Pointer(&node)), 0, 0, uintptr(unsafe.Pointer(p)), nodeOfAddress, 0)
	return qos.NewNUMANode(int(node))
}
