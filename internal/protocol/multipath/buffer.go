package multipath

import (
	"cmp"
	"slices"
	"sync"
)

const pageSize = 64 << 10

type page [pageSize]byte

var pages = sync.Pool{New: func() any { return new(page) }}

// A buffer holds parts of a stream, by their offsets. It has memory only for the
// pages that have been written and not yet dropped.
type buffer struct {
	first int64 // the number of held[0]
	held  []*page
}

// at returns the memory from offset to the end of its page. offset is not below
// the last drop.
func (b *buffer) at(offset int64) []byte {
	i := int(offset/pageSize - b.first)
	for len(b.held) <= i {
		b.held = append(b.held, nil)
	}
	if b.held[i] == nil {
		b.held[i] = pages.Get().(*page)
	}
	return b.held[i][offset%pageSize:]
}

func (b *buffer) write(offset int64, data []byte) {
	for len(data) > 0 {
		n := copy(b.at(offset), data)
		offset, data = offset+int64(n), data[n:]
	}
}

// drop forgets what is below offset, or everything if nothing more is wanted.
func (b *buffer) drop(offset int64, more bool) {
	n := len(b.held)
	if more {
		n = int(min(offset/pageSize-b.first, int64(n)))
	}
	for _, p := range b.held[:n] {
		if p != nil {
			pages.Put(p)
		}
	}
	b.first, b.held = offset/pageSize, slices.Delete(b.held, 0, n)
}

// A span is the offsets from start up to end.
type span struct{ start, end int64 }

// spans are a set of offsets: in order, and with gaps between them.
type spans []span

func (s *spans) add(n span) {
	all := *s
	i, _ := slices.BinarySearchFunc(all, n.start, func(s span, start int64) int { return cmp.Compare(s.end, start) })
	j := i
	for ; j < len(all) && all[j].start <= n.end; j++ {
		n = span{min(n.start, all[j].start), max(n.end, all[j].end)}
	}
	*s = slices.Replace(all, i, j, n)
}

// drop removes what is below offset.
func (s *spans) drop(offset int64) {
	all, n := *s, 0
	for n < len(all) && all[n].end <= offset {
		n++
	}
	if n == len(all) {
		*s = all[:0]
		return
	}
	all[n].start = max(all[n].start, offset)
	*s = all[n:]
}
