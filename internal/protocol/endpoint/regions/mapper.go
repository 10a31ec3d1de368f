package regions

import (
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/base/memcheck"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Copying a page costs far less than registering it, so a Mapper keeps up to
// maxBounceBuffers registered buffers of bounceSize bytes for small work on
// unregistered memory.
const (
	bounceSize       = 4096
	maxBounceBuffers = 16
)

// A Mapping is the local memory of one piece of work. It can be reused after
// Unmap, and then allocates nothing.
type Mapping struct {
	// Segments are what the queue pair is given, and Len is their total size.
	Segments []verbs.Segment
	Len      int
	// Inline means that the request needs the verbs.Inline flag.
	Inline bool
	// Unused is filled by Unmap. The caller closes and clears it before it gives the
	// memory back, because a peer may be able to write there until then.
	Unused Unused

	// acquired are the regions that cover Segments.
	acquired []*Region
	// bounce, if not nil, is the bounce buffer that Segments points to. The
	// caller's segments are then in original.
	bounce   *Region
	original []verbs.Segment
}

// Set makes an empty mapping the concatenation of first and more.
func (m *Mapping) Set(first []byte, more [][]byte) {
	m.add(first)
	for _, buf := range more {
		m.add(buf)
	}
}

func (m *Mapping) add(buf []byte) {
	if len(buf) > 0 {
		m.Segments = append(m.Segments, verbs.Segment{Buf: buf})
		m.Len += len(buf)
	}
}

// Fill copies data to memory that has not been passed to Map. The data must fit. It
// copies nothing if the memory cannot be written.
func (m *Mapping) Fill(data []byte) error {
	left := len(data)
	for i := range m.Segments {
		buf := m.Segments[i].Buf
		n := min(left, len(buf))
		if err := memcheck.Buffer(buf[:n], n); err != nil {
			return err
		}
		left -= n
	}
	scatter(m.Segments, data)
	return nil
}

// checkIncoming checks the memory of an op whose data this process will write there
// itself, since that would crash where a device would refuse.
func (m *Mapping) checkIncoming(op verbs.Op) error {
	if !isIncoming(op) {
		return nil
	}
	for i := range m.Segments {
		buf := m.Segments[i].Buf
		filled := 0
		if op == verbs.OpRead {
			filled = len(buf)
		}
		if err := memcheck.Buffer(buf, filled); err != nil {
			return err
		}
	}
	return nil
}

func isIncoming(op verbs.Op) bool { return op == verbs.OpRead || op.IsRecv() }

// scatter copies data to segments.
func scatter(segments []verbs.Segment, data []byte) {
	for i := range segments {
		n := copy(segments[i].Buf, data)
		data = data[n:]
	}
}

// gather copies segments to data.
func gather(data []byte, segments []verbs.Segment) {
	for i := range segments {
		n := copy(data, segments[i].Buf)
		data = data[n:]
	}
}

// A Mapper makes any memory usable by one queue pair, for the duration of a piece
// of work. Its methods need its lock.
type Mapper struct {
	domain *Domain
	caps   verbs.Caps
	lock   sync.Locker
	// lastUsed is tried first, because it is likely to cover the next segment too.
	lastUsed *Region

	// A peer can write to the buffers in readSinks, so they hold nothing but what it
	// has sent. They are used only with the quirk ReadSinkNeedsRemoteWrite.
	bounces, readSinks bouncePool
	closed             bool
}

// A bouncePool holds bounce buffers of bounceSize bytes.
type bouncePool struct {
	free  []*Region
	count int // of those that are free, in use or being registered
}

// NewMapper returns a Mapper for a queue pair of d.
func NewMapper(d *Domain, caps verbs.Caps, lock sync.Locker) Mapper {
	return Mapper{domain: d, caps: caps, lock: lock}
}

// MapMayUnlock prepares m for op. In order of preference it uses inline data, the
// regions that cover the segments, a bounce buffer if the segments are small or too
// many, and a registration for this work alone. It drops the lock to register memory.
// The caller must call Unmap, even after an error.
func (p *Mapper) MapMayUnlock(m *Mapping, op verbs.Op) error {
	maxSegments := p.caps.MaxSegments
	var access verbs.Access
	switch {
	case op == verbs.OpRead:
		maxSegments = min(maxSegments, p.caps.MaxReadSegments)
		access = p.caps.Quirks.ReadSinkAccess()
	case op.IsRecv():
		access = verbs.LocalWrite
	}
	switch {
	case len(m.Segments) > maxSegments:
		return p.bounceMayUnlock(m, op, access)
	case p.domain.needsNoLocalKeys:
		return m.checkIncoming(op)
	case !isIncoming(op) && m.Len <= p.caps.MaxInline:
		m.Inline = m.Len > 0
		return nil
	}
	for i := range m.Segments {
		s := &m.Segments[i]
		region := p.acquire(s.Buf, access)
		if region == nil {
			pool := p.poolFor(access)
			if m.Len <= bounceSize && (len(pool.free) > 0 || pool.count < maxBounceBuffers) {
				return p.bounceMayUnlock(m, op, access)
			}
			var err error
			region, err = p.registerMayUnlock(s.Buf, access)
			if err != nil {
				return err
			}
		}
		s.Key = region.verbs.LocalKey
		m.acquired = append(m.acquired, region)
	}
	return nil
}

func (p *Mapper) registerMayUnlock(buf []byte, access verbs.Access) (*Region, error) {
	p.lock.Unlock()
	defer p.lock.Lock()
	return p.domain.register(buf, access)
}

// acquire returns a region that covers buf, which the caller must release, or nil.
func (p *Mapper) acquire(buf []byte, access verbs.Access) *Region {
	if access == verbs.RemoteWrite {
		return nil // a region gives peers no rights
	}
	writable := access == verbs.LocalWrite
	if p.lastUsed == nil || !p.lastUsed.acquire(buf, writable) {
		p.lastUsed = p.domain.acquire(buf, writable)
	}
	return p.lastUsed
}

func (p *Mapper) poolFor(access verbs.Access) *bouncePool {
	if access == verbs.RemoteWrite {
		return &p.readSinks
	}
	return &p.bounces
}

// bounceMayUnlock replaces the segments of m with one bounce buffer.
func (p *Mapper) bounceMayUnlock(m *Mapping, op verbs.Op, access verbs.Access) error {
	if err := m.checkIncoming(op); err != nil {
		return err
	}
	bounce, err := p.getBounceBufferMayUnlock(m.Len, access)
	if err != nil {
		return err
	}
	segment := bounce.verbs.Segment(0, m.Len)
	if !isIncoming(op) {
		gather(segment.Buf, m.Segments)
	}
	m.bounce = bounce
	// The slices are swapped so that both keep their capacity.
	m.original, m.Segments = m.Segments, m.original
	m.Segments = append(m.Segments, segment)
	return nil
}

// getBounceBufferMayUnlock returns a bounce buffer of at least size bytes.
func (p *Mapper) getBounceBufferMayUnlock(size int, access verbs.Access) (*Region, error) {
	if access == 0 {
		access = verbs.LocalWrite // the next work to use it may be incoming
	}
	if size > bounceSize {
		return p.registerMayUnlock(make([]byte, size), access)
	}
	pool := p.poolFor(access)
	if last := len(pool.free) - 1; last >= 0 {
		bounce := pool.free[last]
		pool.free = pool.free[:last]
		return bounce, nil
	}
	pool.count++
	bounce, err := p.registerMayUnlock(make([]byte, bounceSize), access)
	if err != nil {
		pool.count--
	}
	return bounce, err
}

// putBounceBuffer keeps a bounce buffer for reuse, or adds it to unused if it is too
// large or there are too many.
func (p *Mapper) putBounceBuffer(bounce *Region, unused *Unused) {
	pool := p.poolFor(bounce.access)
	switch {
	case len(bounce.buf) > bounceSize:
		bounce.release(unused)
	case pool.count > maxBounceBuffers || p.closed:
		bounce.release(unused)
		pool.count--
	default:
		pool.free = append(pool.free, bounce)
	}
}

// Unmap ends the work on m, and empties all of m but Unused. received is the number of
// bytes that the work brought in, which are copied to the caller's memory if they are
// in a bounce buffer.
func (p *Mapper) Unmap(m *Mapping, received int) {
	for i, region := range m.acquired {
		region.release(&m.Unused)
		m.acquired[i] = nil
	}
	m.acquired = m.acquired[:0]
	if m.bounce != nil {
		scatter(m.original, m.bounce.buf[:received])
		p.putBounceBuffer(m.bounce, &m.Unused)
		m.bounce = nil
		clear(m.original)
		m.original = m.original[:0]
	}
	for i := range m.Segments {
		m.Segments[i].Buf = nil
	}
	m.Segments = m.Segments[:0]
	m.Len = 0
	m.Inline = false
}

// Close returns the free bounce buffers, for the caller to close. Unmap gives up those
// that are in use.
func (p *Mapper) Close() (unused Unused) {
	p.closed = true
	p.lastUsed = nil
	for _, pool := range []*bouncePool{&p.bounces, &p.readSinks} {
		for _, bounce := range pool.free {
			bounce.release(&unused)
		}
		pool.count -= len(pool.free)
		pool.free = nil
	}
	return unused
}
