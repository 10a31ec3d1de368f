package transfer

import (
	"github.com/rdmaconn/rdmaconn/internal/base/memcheck"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Memory is what a pool is made of.
type Memory struct {
	// buf gives the bytes their addresses. It can be read unless the memory is a dmabuf that
	// is not mapped.
	buf              []byte
	mapped, writable bool
	// dmabuf, if not nil, is what adapters register in place of buf.
	dmabuf *dmabuf
	// free, if not nil, is called once the pool is closed.
	free func() error
}

type dmabuf struct{ fd, offset int }

// SliceMemory returns the memory of buf, which stays the caller's.
func SliceMemory(buf []byte) (Memory, error) {
	if err := checkPoolSize(len(buf)); err != nil {
		return Memory{}, err
	}
	if err := memcheck.Readable(buf); err != nil {
		return Memory{}, err
	}
	return Memory{buf: buf[:len(buf):len(buf)], mapped: true, writable: memcheck.Writable(buf) == nil}, nil
}

func checkPoolSize(size int) error {
	switch {
	case size <= 0:
		return invalid("a pool of %d bytes", size)
	case size > maxPoolSize:
		return overLimit("bytes in a pool", maxPoolSize)
	}
	return nil
}

func (m *Memory) close() error {
	if m.free == nil {
		return nil
	}
	return m.free()
}

// numaNode returns the node that has the first page.
func (m *Memory) numaNode() qos.NUMANode {
	if m.dmabuf != nil {
		return qos.NUMANode{}
	}
	return nodeOf(&m.buf[0])
}
