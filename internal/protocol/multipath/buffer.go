package multipath

import (
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
)

const pageSize = 64 << 10

// A buffer holds parts of a connection's data, by their offsets. It has memory only
// for the pages that have been written and not yet dropped.
type buffer struct {
	firstPage int64             // the number of pages[0]
	pages     []*bufpool.Buffer // nil for a page that has not been written
}

// at returns the memory from offset to the end of its page. offset must not be
// below that of the last drop.
func (b *buffer) at(offset int64) []byte {
	i := int(offset/pageSize - b.firstPage)
	for len(b.pages) <= i {
		b.pages = append(b.pages, nil)
	}
	if b.pages[i] == nil {
		b.pages[i] = bufpool.Get(pageSize)
	}
	return b.pages[i].Bytes[offset%pageSize:]
}

func (b *buffer) write(offset int64, data []byte) {
	for len(data) > 0 {
		n := copy(b.at(offset), data)
		offset += int64(n)
		data = data[n:]
	}
}

// drop frees the pages below offset. Unless keepRest is set, it frees the others too.
func (b *buffer) drop(offset int64, keepRest bool) {
	n := len(b.pages)
	if keepRest {
		n = int(min(offset/pageSize-b.firstPage, int64(n)))
	}
	for _, page := range b.pages[:n] {
		if page != nil {
			page.Release()
		}
	}
	b.firstPage = offset / pageSize
	b.pages = slices.Delete(b.pages, 0, n)
}
