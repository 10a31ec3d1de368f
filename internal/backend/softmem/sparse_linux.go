package softmem

import (
	"bytes"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Sparse regions are cut from large mappings, because Linux allows a process only some 65,000
// mappings. They lie outside Go's heap, where they would count in full towards the next collection.
const (
	slabSize = 256 * verbs.SparseLen
	// maxResidentSlots is how many free slots keep their pages, which saves the next
	// connections their page faults.
	maxResidentSlots = 64
)

// freeSlots holds zeroed slots of verbs.SparseLen bytes.
var freeSlots struct {
	sync.Mutex
	resident, empty [][]byte
}

// AllocSparse implements verbs.SparseDomain.
func (d *Domain) AllocSparse(access verbs.Access) (*verbs.Region, func()) {
	slot := takeSlot()
	if slot == nil {
		return d.allocDense(access)
	}
	r := newRegion(slot, access)
	r.free = freeSlot
	return d.add(r), r.trim
}

// takeSlot returns nil if the system refuses another mapping.
func takeSlot() []byte {
	f := &freeSlots
	f.Lock()
	defer f.Unlock()
	if len(f.resident) > 0 {
		return pop(&f.resident)
	}
	if len(f.empty) == 0 {
		slab, err := unix.Mmap(-1, 0, slabSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		if err != nil {
			return nil
		}
		_ = unix.Madvise(slab, unix.MADV_NOHUGEPAGE) // it fails if the kernel has no huge pages
		for ; len(slab) > 0; slab = slab[verbs.SparseLen:] {
			f.empty = append(f.empty, slab[:verbs.SparseLen:verbs.SparseLen])
		}
	}
	return pop(&f.empty)
}

func pop(slots *[][]byte) []byte {
	last := len(*slots) - 1
	slot := (*slots)[last]
	*slots = (*slots)[:last]
	return slot
}

func freeSlot(slot []byte) error {
	f := &freeSlots
	f.Lock()
	defer f.Unlock()
	if len(f.resident) >= maxResidentSlots && discard(slot) {
		f.empty = append(f.empty, slot)
		return nil
	}
	clear(slot)
	f.resident = append(f.resident, slot)
	return nil
}

// discard gives whole pages back to the system, which makes them zeros, and reports whether it
// did. It cannot if they are locked, or if a page is larger than a slot.
func discard(pages []byte) bool {
	return os.Getpagesize() <= len(pages) && unix.Madvise(pages, unix.MADV_DONTNEED) == nil
}

var zeros [verbs.SparseLen]byte

// trim discards the pages that hold only zeros. The lock keeps peers from writing meanwhile.
func (r *region) trim() {
	r.mu.Lock()
	defer r.mu.Unlock()
	page := os.Getpagesize()
	start := 0 // of the present run of such pages
	for at := 0; at+page <= len(r.buf); at += page {
		if !bytes.Equal(r.buf[at:at+page], zeros[:page]) {
			discard(r.buf[start:at])
			start = at + page
		}
	}
	discard(r.buf[start:])
}
