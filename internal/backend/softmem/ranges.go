package softmem

import (
	"context"
	"sort"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An Opener gives a software provider its OpenDomain.
type Opener struct{}

// OpenDomain implements verbs.Provider. The domain serves every device of every software back end.
func (Opener) OpenDomain(context.Context, string) (verbs.OpenedDomain, error) {
	d := new(Domain)
	d.RefuseInvalidation()
	return verbs.OpenedDomain{Domain: d, Close: func() error { return nil }}, nil
}

// ExposeRanges implements verbs.SoftwareDomain.
func (d *Domain) ExposeRanges(buf []byte, ranges []verbs.Range, access verbs.Access) *verbs.Region {
	return d.add(&region{access: access, buf: buf, ranges: ranges})
}

// allows reports whether peers may reach the n bytes of r.buf at offset.
func (r *region) allows(offset, n int) bool {
	if r.ranges == nil {
		return true
	}
	i := sort.Search(len(r.ranges), func(i int) bool { return r.ranges[i].End() >= offset+n })
	return i < len(r.ranges) && r.ranges[i].Offset <= offset
}
