package regions

import "github.com/rdmaconn/rdmaconn/internal/verbs"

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

// Fill copies data to memory that has not been passed to Map. The data must fit.
func (m *Mapping) Fill(data []byte) { scatter(m.Segments, data) }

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
// of work. It is not safe for concurrent use.
type Mapper struct {
	domain *Domain
	caps   verbs.Caps
	// lastUsed is tried first, because it is likely to cover the next segment too.
	lastUsed *Region

	freeBounces []*Region
	// bounceCount counts the bounce buffers of bounceSize bytes, free or in use.
	bounceCount int
}

// NewMapper returns a Mapper for a queue pair of d.
func NewMapper(d *Domain, caps verbs.Caps) Mapper { return Mapper{domain: d, caps: caps} }

// Map prepares m for op. In order of preference it uses inline data, the regions
// that cover the segments, a bounce buffer if the segments are small or too many,
// and a registration for this work alone. The caller must call Unmap, even after
// an error.
func (p *Mapper) Map(m *Mapping, op verbs.Op) error {
	incoming := op == verbs.OpRead || op.IsRecv()
	maxSegments := p.caps.MaxSegments
	if op == verbs.OpRead {
		maxSegments = min(maxSegments, p.caps.MaxReadSegments)
	}
	switch {
	case len(m.Segments) > maxSegments:
		return p.useBounceBuffer(m, incoming)
	case p.domain.needsNoLocalKeys:
		return nil
	case !incoming && m.Len <= p.caps.MaxInline:
		m.Inline = m.Len > 0
		return nil
	}
	for i := range m.Segments {
		s := &m.Segments[i]
		region := p.acquire(s.Buf, incoming)
		if region == nil {
			if m.Len <= bounceSize && (len(p.freeBounces) > 0 || p.bounceCount < maxBounceBuffers) {
				return p.useBounceBuffer(m, incoming)
			}
			var err error
			region, err = p.domain.register(s.Buf, incoming)
			if err != nil {
				return err
			}
		}
		s.Key = region.verbs.LocalKey
		m.acquired = append(m.acquired, region)
	}
	return nil
}

// acquire returns a region that covers buf, which the caller must release, or nil.
func (p *Mapper) acquire(buf []byte, writable bool) *Region {
	if p.lastUsed == nil || !p.lastUsed.acquire(buf, writable) {
		p.lastUsed = p.domain.acquire(buf, writable)
	}
	return p.lastUsed
}

// useBounceBuffer replaces the segments of m with one bounce buffer.
func (p *Mapper) useBounceBuffer(m *Mapping, incoming bool) error {
	bounce, err := p.getBounceBuffer(m.Len)
	if err != nil {
		return err
	}
	segment := bounce.verbs.Segment(0, m.Len)
	if !incoming {
		gather(segment.Buf, m.Segments)
	}
	m.bounce = bounce
	// The slices are swapped so that both keep their capacity.
	m.original, m.Segments = m.Segments, m.original
	m.Segments = append(m.Segments, segment)
	return nil
}

// getBounceBuffer returns a bounce buffer of at least size bytes.
func (p *Mapper) getBounceBuffer(size int) (*Region, error) {
	if size > bounceSize {
		return p.domain.register(make([]byte, size), true)
	}
	if last := len(p.freeBounces) - 1; last >= 0 {
		bounce := p.freeBounces[last]
		p.freeBounces = p.freeBounces[:last]
		return bounce, nil
	}
	bounce, err := p.domain.register(make([]byte, bounceSize), true)
	if err != nil {
		return nil, err
	}
	p.bounceCount++
	return bounce, nil
}

// putBounceBuffer keeps a bounce buffer for reuse, or frees it if it is too large
// or there are too many.
func (p *Mapper) putBounceBuffer(bounce *Region) {
	switch {
	case len(bounce.buf) > bounceSize:
		_ = bounce.release()
	case p.bounceCount > maxBounceBuffers:
		_ = bounce.release()
		p.bounceCount--
	default:
		p.freeBounces = append(p.freeBounces, bounce)
	}
}

// Unmap ends the work on m and empties m. received is the number of bytes that the
// work brought in, which are copied to the caller's memory if they are in a bounce
// buffer.
//
// A failure to deregister is ignored, because no peer has rights to these regions
// and the work already has its outcome.
func (p *Mapper) Unmap(m *Mapping, received int) {
	for i, region := range m.acquired {
		_ = region.release()
		m.acquired[i] = nil
	}
	m.acquired = m.acquired[:0]
	if m.bounce != nil {
		scatter(m.original, m.bounce.buf[:received])
		p.putBounceBuffer(m.bounce)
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

// Close frees the bounce buffers. Every mapping must have been unmapped.
func (p *Mapper) Close() {
	for _, bounce := range p.freeBounces {
		_ = bounce.release()
	}
	p.freeBounces = nil
	p.bounceCount = 0
	p.lastUsed = nil
}
