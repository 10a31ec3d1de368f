package multipath

import (
	"cmp"
	"slices"
)

// A span is the offsets from start up to, but not including, end.
type span struct{ start, end int64 }

// spans is a set of offsets. Its elements are in order, with gaps between them.
type spans []span

// add adds the offsets of n, and merges it with the spans that it touches.
func (s *spans) add(n span) {
	all := *s
	i, _ := slices.BinarySearchFunc(all, n.start, func(s span, start int64) int { return cmp.Compare(s.end, start) })
	j := i
	for ; j < len(all) && all[j].start <= n.end; j++ {
		n = span{min(n.start, all[j].start), max(n.end, all[j].end)}
	}
	*s = slices.Replace(all, i, j, n)
}

// drop removes the offsets below offset.
func (s *spans) drop(offset int64) {
	all := *s
	n := 0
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
