package stream

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A ring is a region cut into equal chunks, which are announced in turn.
type ring struct {
	region    *verbs.Region
	start     int // of the first chunk in the region
	chunkSize int
	chunks    int
	next      int // the chunk to announce next
	out       int // chunks announced and not yet read
}

func (r *ring) size() int { return r.chunkSize * r.chunks }

// A chunk is a buffer that has been announced to the peer.
type chunk struct {
	ring         *ring
	offset       int // of buf in the ring's region
	buf          []byte
	filled, read int
}

// A window is a stream's receive memory. It does no I/O.
type window struct {
	account *account
	max     int
	slots   int // how many unfilled chunks the peer can remember

	base    ring
	current *ring   // supplies the chunks that are announced from now on
	chunks  []chunk // oldest first
	filling int     // the first of chunks that is not full

	// spill holds the oldest unread bytes, when they had to make room.
	spill  bytes.Buffer
	unread int // in spill and chunks

	// turned counts the bytes read since turnStart, up to a whole window.
	turned    int
	turnStart time.Time
}

// init lays the base ring over what follows the table and the sink in region.
func (w *window) init(a *account, region *verbs.Region, maxSize int) {
	const start = sinkAt + slotLen
	w.account, w.max, w.slots = a, maxSize, 1
	w.base = ring{region: region, start: start, chunkSize: (len(region.Buf) - start) / 2, chunks: 2}
	w.current = &w.base
	w.turnStart = time.Now()
}

func (w *window) grown() bool { return w.current != &w.base }

func (w *window) canAnnounce() bool {
	return w.current.out < w.current.chunks && len(w.chunks)-w.filling < w.slots
}

// announce hands out the next chunk.
func (w *window) announce() remoteBuffer {
	r := w.current
	off := r.start + r.next*r.chunkSize
	r.next = (r.next + 1) % r.chunks
	r.out++
	w.chunks = append(w.chunks, chunk{ring: r, offset: off, buf: r.region.Buf[off : off+r.chunkSize]})
	return remoteBuffer{addr: r.region.Addr + uint64(off), key: r.region.RemoteKey, len: uint32(r.chunkSize)}
}

// arrive records that the peer has written n more bytes.
func (w *window) arrive(n int) error {
	if w.filling == len(w.chunks) || n > len(w.chunks[w.filling].buf)-w.chunks[w.filling].filled {
		return fmt.Errorf("%w: the peer claims %d bytes that do not fit the buffer it was given", verbs.ErrProtocol, n)
	}
	c := &w.chunks[w.filling]
	c.filled += n
	w.unread += n
	if c.filled == len(c.buf) {
		w.filling++
	}
	return nil
}

// peek returns the oldest unread bytes that are contiguous. There must be some.
func (w *window) peek() []byte {
	if w.spill.Len() > 0 {
		return w.spill.Bytes()
	}
	c := &w.chunks[0]
	return c.buf[c.read:c.filled]
}

// consume drops the first n bytes that peek returned.
func (w *window) consume(n int) {
	w.unread -= n
	if w.spill.Len() == 0 {
		w.advance(n)
	} else if w.spill.Next(n); w.spill.Len() == 0 {
		w.spill = bytes.Buffer{}
	}
	if w.turned += n; w.turned >= w.current.size() {
		w.resize()
	}
}

// advance moves past n bytes of the oldest chunk.
func (w *window) advance(n int) {
	c := &w.chunks[0]
	if c.read += n; c.read == len(c.buf) {
		w.giveBack(c.ring)
		w.chunks = slices.Delete(w.chunks, 0, 1)
		w.filling--
	}
}

func (w *window) giveBack(r *ring) {
	r.out--
	w.freeIfUnused(r)
}

func (w *window) freeIfUnused(r *ring) {
	if r.out == 0 && r != w.current && r != &w.base {
		w.account.free(r.region)
	}
}

// use makes r the current ring. The old one goes once its chunks are read.
func (w *window) use(r *ring) {
	old := w.current
	if old != r {
		w.current = r
		w.freeIfUnused(old)
	}
}

// resize runs each time a window's worth has been read. It grows a window that
// turns over quickly, and shrinks one that is over its share of the budget.
func (w *window) resize() {
	now := time.Now()
	busy := now.Sub(w.turnStart) < growPeriod
	w.turned, w.turnStart = 0, now
	if w.max == 0 || !busy && !w.grown() {
		return
	}
	size, share := len(w.current.region.Buf), w.account.share()
	want := size
	switch {
	case size > 2*share:
		want = size / growth
	case busy && min(size*growth, w.max) <= share:
		want = min(size*growth, w.max)
	case busy && size*2 <= min(share, w.max):
		want = size * 2
	}
	switch {
	case want == size:
	case want <= baseWindow:
		w.use(&w.base)
	default:
		if region := w.account.alloc(want, verbs.RemoteWrite); region != nil {
			n := max(min(w.slots, windowChunks, want/minChunk), 2)
			w.use(&ring{region: region, chunkSize: want / n, chunks: n})
		}
	}
}

// cramped reports whether the window is full, though less than absorb is unread.
func (w *window) cramped() bool {
	return w.filling == len(w.chunks) && w.unread < absorb && w.current.out == w.current.chunks
}

// spillFull moves the full chunks to ordinary memory.
func (w *window) spillFull() {
	for w.filling > 0 {
		w.spillOldest()
	}
}

func (w *window) spillOldest() {
	c := &w.chunks[0]
	w.spill.Write(c.buf[c.read:c.filled])
	w.advance(c.filled - c.read)
}

// retract forgets the space that the peer has not filled, and now never will.
func (w *window) retract() {
	for len(w.chunks) > w.filling {
		last := &w.chunks[len(w.chunks)-1]
		if last.filled > last.read {
			last.buf = last.buf[:last.filled]
			w.filling++
			return
		}
		r := last.ring
		w.chunks = slices.Delete(w.chunks, len(w.chunks)-1, len(w.chunks))
		r.next = (r.next + r.chunks - 1) % r.chunks
		w.giveBack(r)
	}
}

// release frees all registered memory, having saved the unread bytes if keep
// is set.
func (w *window) release(keep bool) {
	w.max = 0
	w.retract()
	w.use(&w.base)
	for len(w.chunks) > 0 {
		if c := &w.chunks[0]; !keep {
			c.read = c.filled
		}
		w.spillOldest()
	}
	_ = w.base.region.Close() // the stream has its error already
	w.base.region = nil
}
