package regions

import "github.com/rdmaconn/rdmaconn/internal/verbs"

// Copying a page costs far less than registering it, so a Binder keeps up to
// maxStages registered buffers of stageSize for small work on ordinary memory.
const (
	stageSize = 4096
	maxStages = 16
)

// A Binding is the local memory of one piece of work. It can be used again and
// again, and then allocates nothing.
type Binding struct {
	// Segments are what the queue pair is given, and Len is their size.
	Segments []verbs.Segment
	Len      int
	// Inline means that the request needs the flag of that name.
	Inline bool

	held []*Region
	// stage, if not nil, stands in for the caller's segments, which are in own.
	stage *Region
	own   []verbs.Segment
}

// Set makes b the concatenation of first and more.
func (b *Binding) Set(first []byte, more [][]byte) {
	b.add(first)
	for _, buf := range more {
		b.add(buf)
	}
}

func (b *Binding) add(buf []byte) {
	if len(buf) > 0 {
		b.Segments = append(b.Segments, verbs.Segment{Buf: buf})
		b.Len += len(buf)
	}
}

// Fill copies data, which fits, to a binding that has not been bound.
func (b *Binding) Fill(data []byte) { scatter(b.Segments, data) }

func scatter(segments []verbs.Segment, data []byte) {
	for i := range segments {
		data = data[copy(segments[i].Buf, data):]
	}
}

// A Binder makes any memory fit for one queue pair, and is not safe for
// concurrent use.
type Binder struct {
	domain *Domain
	caps   verbs.Caps
	last   *Region // likely to cover the next segment too

	stages []*Region // those that are free
	staged int       // how many exist
}

// NewBinder returns a Binder for a queue pair of d.
func NewBinder(d *Domain, caps verbs.Caps) Binder { return Binder{domain: d, caps: caps} }

// Bind prepares b for op. It prefers, in this order: inline data, the regions
// that cover the segments, a copy if they are small or too many, and registering
// them for the occasion. Whatever the outcome, the caller calls Release.
func (r *Binder) Bind(b *Binding, op verbs.Op) error {
	most, incoming := r.caps.MaxSegments, op == verbs.OpRead || op.IsRecv()
	if op == verbs.OpRead {
		most = min(most, r.caps.MaxReadSegments)
	}
	switch {
	case len(b.Segments) > most:
		return r.useStage(b, incoming)
	case r.domain.keyless:
		return nil
	case !incoming && b.Len <= r.caps.MaxInline:
		b.Inline = b.Len > 0
		return nil
	}
	for i := range b.Segments {
		s := &b.Segments[i]
		region := r.find(s.Buf, incoming)
		if region == nil {
			if b.Len <= stageSize && (len(r.stages) > 0 || r.staged < maxStages) {
				return r.useStage(b, incoming)
			}
			var err error
			if region, err = r.domain.register(s.Buf, incoming); err != nil {
				return err
			}
		}
		s.Key, b.held = region.verbs.LocalKey, append(b.held, region)
	}
	return nil
}

func (r *Binder) find(buf []byte, writable bool) *Region {
	if r.last == nil || !r.last.acquire(buf, writable) {
		r.last = r.domain.find(buf, writable)
	}
	return r.last
}

// useStage replaces b's segments with one of the binder's.
func (r *Binder) useStage(b *Binding, incoming bool) (err error) {
	if last := len(r.stages) - 1; last >= 0 && b.Len <= stageSize {
		b.stage, r.stages = r.stages[last], r.stages[:last]
	} else if b.stage, err = r.domain.register(make([]byte, max(b.Len, stageSize)), true); err != nil {
		return err
	} else if b.Len <= stageSize {
		r.staged++
	}
	stage := b.stage.verbs.Segment(0, b.Len)
	if !incoming {
		rest := stage.Buf
		for i := range b.Segments {
			rest = rest[copy(rest, b.Segments[i].Buf):]
		}
	}
	b.own, b.Segments = b.Segments, b.own
	b.Segments = append(b.Segments, stage)
	return nil
}

// Release ends the work on b, which brought in so many bytes, and empties b.
//
// A failure to deregister is dropped: no peer has rights to these regions, and
// the work has had its outcome.
func (r *Binder) Release(b *Binding, arrived int) {
	for i, region := range b.held {
		_ = region.release()
		b.held[i] = nil
	}
	if b.stage != nil {
		scatter(b.own, b.stage.buf[:arrived])
		switch {
		case b.Len > stageSize:
			_ = b.stage.release()
		case r.staged > maxStages:
			_ = b.stage.release()
			r.staged--
		default:
			r.stages = append(r.stages, b.stage)
		}
		clear(b.own)
		b.stage, b.own = nil, b.own[:0]
	}
	for i := range b.Segments {
		b.Segments[i].Buf = nil
	}
	b.Segments, b.held, b.Len, b.Inline = b.Segments[:0], b.held[:0], 0, false
}

// Close frees the binder's own memory, once every binding has been released.
func (r *Binder) Close() {
	for _, stage := range r.stages {
		_ = stage.release()
	}
	r.stages, r.staged, r.last = nil, 0, nil
}
