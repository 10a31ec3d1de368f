package transfer

import (
	"cmp"
	"errors"
	"fmt"
	"sort"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A registration is one pool's regions on one device, or the reason why it has none.
type registration struct {
	parts []part
	err   error
}

// A part is at most regionSize bytes of a pool. A key has all the rights of its region, so the
// key that readers get is that of a window or, failing that, of a second region over the same pages.
type part struct {
	verbs.Range
	// writable is nil for memory that cannot be written. local is the region for this end's work.
	readable, writable, local *verbs.Region
}

// partAt returns the part that holds the byte at offset.
func (r *registration) partAt(offset int) *part {
	return &r.parts[sort.Search(len(r.parts), func(i int) bool { return r.parts[i].End() > offset })]
}

func (r *registration) close() (err error) {
	for _, p := range r.parts {
		for _, region := range []*verbs.Region{p.readable, p.writable} {
			if region != nil {
				err = errors.Join(err, region.Close())
			}
		}
	}
	return err
}

func (d *device) register(m *Memory) *registration {
	r := new(registration)
	base := uintptr(unsafe.Pointer(unsafe.SliceData(m.buf)))
	for offset := 0; offset < len(m.buf) && r.err == nil; {
		// Parts meet at aligned addresses, so that no huge page is split.
		room := regionSize - int((base+uintptr(offset))%regionSize)
		p := part{Range: verbs.Range{Offset: offset, Len: min(room, len(m.buf)-offset)}}
		if m.writable {
			p.writable, p.readable, r.err = d.registerWritable(m, p.Range)
		}
		if r.err == nil && p.readable == nil {
			p.readable, r.err = d.registerRange(m, p.Range, verbs.RemoteRead)
		}
		p.local = cmp.Or(p.writable, p.readable)
		r.parts = append(r.parts, p)
		offset = p.End()
	}
	if r.err != nil {
		return &registration{err: errors.Join(fmt.Errorf("on %s: %w", d.name, r.err), r.close())}
	}
	return r
}

// registerWritable registers r for writing, with a window for readers if it can have one. Linux
// allows none on a dmabuf, whose regions do not count as locked memory anyway.
func (d *device) registerWritable(m *Memory, r verbs.Range) (region, window *verbs.Region, err error) {
	if domain, ok := d.domain.Domain.(verbs.DeviceDomain); ok && m.dmabuf == nil {
		return domain.RegisterWithWindow(m.buf[r.Offset:r.End()], verbs.RemoteWrite|verbs.Relaxed)
	}
	region, err = d.registerRange(m, r, verbs.RemoteWrite)
	return region, nil, err
}

func (d *device) registerRange(m *Memory, r verbs.Range, access verbs.Access) (*verbs.Region, error) {
	buf := m.buf[r.Offset:r.End()]
	if domain, ok := d.domain.Domain.(verbs.DeviceDomain); ok && m.dmabuf != nil {
		return domain.RegisterDMABuf(buf, m.dmabuf.fd, m.dmabuf.offset+r.Offset, access|verbs.Relaxed)
	}
	return d.domain.Register(buf, access|verbs.Relaxed)
}
