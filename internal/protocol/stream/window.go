package stream

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A chunkRing is a region cut into equal chunks, which are announced in turn.
type chunkRing struct {
	region    *verbs.Region
	start     int // the offset of the first chunk in the region
	chunkSize int
	chunks    int
	next      int // the chunk to announce next
	announced int // how many chunks have been announced and not yet read
}

func (r *chunkRing) size() int { return r.chunkSize * r.chunks }

// A chunk is a buffer that has been announced to the peer.
type chunk struct {
	ring   *chunkRing
	offset int // of buf in the ring's region
	buf    []byte
	filled int // how much of buf the peer has written
	read   int // how much of that has been read
	// joined means that the next chunk was announced with this one, as one buffer.
	joined bool
}

// A window is a stream's receive memory. It does no I/O.
//
// It changes size by moving to another ring. Chunks of the old ring stay in use
// until they have been read, so chunks can belong to several rings at once.
type window struct {
	account   *account
	roundTrip *roundTrip
	maxSize   int // zero once the window has been released
	peerSlots int // how many unfilled chunks the peer can remember

	base    chunkRing  // the memory that the stream always has
	current *chunkRing // supplies the chunks that are announced from now on
	chunks  []chunk    // oldest first
	filling int        // the index of the first chunk that is not full

	// spilled holds the oldest unread bytes, if they were moved to make room.
	spilled bytes.Buffer
	// spillCharge is how much of spilled is counted in the budget. See unpin.
	spillCharge int
	unread      int // bytes in spilled and chunks
	unfilled    int // bytes of chunks that the peer has yet to write

	// trimBase, if not nil, gives the system the pages of the base ring that hold only zeros.
	trimBase func()

	round round
	// resizing means that the memory of another ring is being registered.
	resizing bool
}

// init makes the base ring in region.
func (w *window) init(a *account, rt *roundTrip, region *verbs.Region, maxSize int) {
	w.account = a
	w.roundTrip = rt
	w.maxSize = maxSize
	w.base = chunkRing{region: region, start: baseStart, chunkSize: baseChunk, chunks: 2}
	w.current = &w.base
}

func (w *window) grown() bool { return w.current != &w.base }

// canAnnounce reports whether a chunk is free, the peer has a slot for it, and filling
// it would keep the unread data within its limit. Without that last check, a ring
// and the one that it replaced could both be full. While a ring is being registered,
// the peer's slots are kept for its chunks, unless the peer has nowhere to write.
func (w *window) canAnnounce() bool {
	r := w.current
	return r.announced < r.chunks && len(w.chunks)-w.filling < w.peerSlots &&
		w.unread+w.unfilled+r.chunkSize <= w.maxSize+guaranteedBuffer && (!w.resizing || w.unfilled == 0)
}

// announceBase returns both chunks of the base ring as one buffer, because the
// handshake has room for only one.
func (w *window) announceBase() remoteBuffer {
	buffer := w.announce()
	buffer.len += w.announce().len
	w.chunks[0].joined = true
	return buffer
}

// announce takes the next free chunk, and returns it as the peer will name it.
func (w *window) announce() remoteBuffer {
	r := w.current
	offset := r.start + r.next*r.chunkSize
	r.next = (r.next + 1) % r.chunks
	r.announced++
	w.unfilled += r.chunkSize
	w.chunks = append(w.chunks, chunk{ring: r, offset: offset, buf: r.region.Buf[offset : offset+r.chunkSize]})
	return remoteBuffer{addr: r.region.Addr + uint64(offset), key: r.region.RemoteKey, len: uint32(r.chunkSize)}
}

// markFilled records that the peer has written n more bytes.
func (w *window) markFilled(n int) error {
	if n > w.bufferRoom() {
		return fmt.Errorf("%w: the peer claims %d bytes that do not fit the buffer it was given", verbs.ErrProtocol, n)
	}
	w.unread += n
	w.unfilled -= n
	if n >= baseChunk/2 && !w.grown() {
		w.round.burst = true
	}
	for n > 0 {
		c := &w.chunks[w.filling]
		filled := min(n, len(c.buf)-c.filled)
		c.filled += filled
		n -= filled
		if c.filled == len(c.buf) {
			w.filling++
		}
	}
	return nil
}

// bufferRoom returns how many bytes are left in the buffer that the peer is filling.
func (w *window) bufferRoom() int {
	if w.filling == len(w.chunks) {
		return 0
	}
	c := &w.chunks[w.filling]
	if c.joined {
		return 2*len(c.buf) - c.filled
	}
	return len(c.buf) - c.filled
}

// peek returns the oldest unread bytes that are contiguous. There must be some.
func (w *window) peek() []byte {
	if w.spilled.Len() > 0 {
		return w.spilled.Bytes()
	}
	c := &w.chunks[0]
	return c.buf[c.read:c.filled]
}

// copyUnread fills b with the first unread bytes, and leaves them unread.
func (w *window) copyUnread(b []byte) {
	n := copy(b, w.spilled.Bytes())
	for i := 0; n < len(b); i++ {
		c := &w.chunks[i]
		n += copy(b[n:], c.buf[c.read:c.filled])
	}
}

// consume drops the first n bytes that peek returned.
func (w *window) consume(n int) {
	w.unread -= n
	if w.spilled.Len() == 0 {
		w.advance(n)
	} else {
		w.spilled.Next(n)
		if w.spilled.Len() == 0 {
			w.spilled = bytes.Buffer{} // frees its memory
			w.releaseSpillCharge()
		}
	}
	w.countRead(n)
}

// advance moves past n bytes of the oldest chunk, and frees the chunk at its end.
func (w *window) advance(n int) {
	c := &w.chunks[0]
	c.read += n
	if c.read == len(c.buf) {
		w.returnChunk(c)
		w.chunks = slices.Delete(w.chunks, 0, 1)
		w.filling--
	}
}

// returnChunk records that c is no longer in use.
func (w *window) returnChunk(c *chunk) {
	w.zeroIfTrimmed(c)
	c.ring.announced--
	w.freeIfUnused(c.ring)
}

func (w *window) freeIfUnused(r *chunkRing) {
	if r.announced == 0 && r != w.current && r != &w.base {
		w.account.free(r.region)
	}
}

// use makes r the current ring. The old ring is freed once its chunks are read.
func (w *window) use(r *chunkRing) {
	old := w.current
	if old != r {
		w.current = r
		w.freeIfUnused(old)
	}
}

// needsSpill reports whether the window is full, although less than
// guaranteedBuffer is unread.
func (w *window) needsSpill() bool {
	return w.filling == len(w.chunks) && w.unread < guaranteedBuffer && w.current.announced == w.current.chunks
}

// spillFullChunks moves the data of the full chunks to the heap.
func (w *window) spillFullChunks() {
	for w.filling > 0 {
		w.spillOldest()
	}
}

// needsUnpinning reports whether a full chunk keeps a grown ring registered, although
// the window has shrunk and the system limits such memory.
func (w *window) needsUnpinning() bool {
	return w.account.pinned() && !w.grown() && w.filling > 0 && w.chunks[0].ring != &w.base
}

// unpin moves the data of a paused reader to the heap, if the heap's budget has room
// for it, so that other streams can have the lockable memory.
func (w *window) unpin() {
	n := w.unread - w.spilled.Len()
	if heapBudget.reservePaused(n) {
		w.spillCharge += n
		w.spilled.Grow(n)
		w.spillFullChunks()
	}
}

func (w *window) releaseSpillCharge() {
	if w.spillCharge > 0 {
		heapBudget.releasePaused(w.spillCharge)
		w.spillCharge = 0
	}
}

func (w *window) spillOldest() {
	c := &w.chunks[0]
	w.spilled.Write(c.buf[c.read:c.filled])
	w.advance(c.filled - c.read)
}

// dropUnfilled takes back the announced space that the peer has not filled. The
// caller must know that the peer will never write there.
func (w *window) dropUnfilled() {
	w.unfilled = 0
	for len(w.chunks) > w.filling {
		last := &w.chunks[len(w.chunks)-1]
		if last.filled > last.read {
			// The chunk has unread data, so it is shortened to be full.
			last.buf = last.buf[:last.filled]
			w.filling++
			return
		}
		r := last.ring
		r.next = (r.next + r.chunks - 1) % r.chunks
		w.returnChunk(last)
		w.chunks = slices.Delete(w.chunks, len(w.chunks)-1, len(w.chunks))
	}
}

// release frees all registered memory. With keepUnread, it first spills the unread
// bytes, so that they can still be read.
func (w *window) release(keepUnread bool) {
	w.maxSize = 0
	w.dropUnfilled()
	w.use(&w.base)
	for len(w.chunks) > 0 {
		if !keepUnread {
			w.chunks[0].read = w.chunks[0].filled
		}
		w.spillOldest()
	}
	w.releaseSpillCharge()
	w.account.device.release(w.base.region.Close, func() {})
	w.base.region = nil
}
