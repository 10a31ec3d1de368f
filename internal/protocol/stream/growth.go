package stream

import (
	"math/bits"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file decides the size of a window.

// A round is the reading of half a window's worth of bytes. Its duration decides
// whether the window grows. Growing halfway keeps the window ahead of a sender that
// doubles its rate in each round trip, as TCP's slow start does.
type round struct {
	bytes int
	start time.Time // zero in the first round
	// burst means that a message has filled much of the base window at once.
	burst bool
}

// countRead adds n bytes to the round, and resizes the window at its end.
func (w *window) countRead(n int) {
	w.round.bytes += n
	half := w.current.size() / 2
	if w.round.bytes < half || w.maxSize == 0 {
		return
	}
	now := time.Now()
	busy := w.isBusy(now.Sub(w.round.start))
	w.round = round{bytes: w.round.bytes % half, start: now}
	if busy || w.grown() {
		w.resize(busy)
	}
}

// isBusy reports whether a round that took the given time calls for a larger window.
func (w *window) isBusy(took time.Duration) bool {
	if took < minGrowPeriod || took < growRoundTrips*w.roundTrip.current() {
		return true
	}
	// A round that began with a pause says nothing of the rate, and timing another
	// would cost a distant peer a round trip.
	return w.round.burst && w.roundTrip.distant()
}

// growForSpill grows a window that nobody reads, if a distant peer would otherwise need
// many round trips to write guaranteedBuffer.
func (w *window) growForSpill() {
	if w.current.size()*growthFactor <= guaranteedBuffer && w.roundTrip.distant() {
		w.resize(true)
	}
}

// resize grows a busy window, and shrinks one that is well over its share of the budget,
// or over what the back end can receive at once.
func (w *window) resize(busy bool) {
	size := len(w.current.region.Buf)
	share := w.account.share()
	limit := w.roundTrip.receiveLimit()
	want := size
	switch {
	case w.grown() && size > limit:
		want = 1 << (bits.Len(uint(limit)) - 1) // rounded down to a power of two
	case size > 2*share:
		want = size / growthFactor
	case busy:
		want = w.largerSize(size, min(share, limit))
	}
	if want == size || w.resizing {
		return
	}
	if want <= baseWindow {
		w.use(&w.base)
		return
	}
	w.resizing = true
	w.account.alloc(want, verbs.RemoteWrite, func(region *verbs.Region) {
		w.resizing = false
		if region != nil {
			n := w.chunkCount(want)
			w.use(&chunkRing{region: region, chunkSize: want / n, chunks: n})
		}
	})
}

// largerSize returns the next size of a busy window, or size if no larger one is within
// limit. On a device the first step is longer, which saves a registration.
func (w *window) largerSize(size, limit int) int {
	factor := growthFactor
	if !w.grown() && w.account.device.slow {
		factor *= growthFactor
	}
	for ; factor > 1; factor /= 2 {
		if larger := min(size*factor, w.maxSize); larger <= limit {
			return larger
		}
	}
	return size
}

// chunkCount returns the number of chunks into which a window of the given size is
// cut. Each chunk costs a message. But the one that is being read is not in flight,
// so for a distant peer there are as many as it can remember.
func (w *window) chunkCount(size int) int {
	n := w.peerSlots
	if !w.roundTrip.distant() {
		n = min(n, nearChunks, size/minNearChunk)
	}
	return max(n, 2)
}
