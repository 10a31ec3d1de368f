package rc

import "time"

const (
	// maxWindowBytes is the most that one path has in flight.
	maxWindowBytes = 256 << 20
	// minWindowPackets is large enough that later packets follow a lost one, so that
	// the loss draws a NAK and needs no timeout.
	minWindowPackets = 4
	// The first window is a Quantum, but at most maxInitialPackets.
	maxInitialPackets = 32
)

func initialWindow(mtu int) int { return min(Quantum, maxInitialPackets*mtu) }

// A congestionWindow limits the bytes in flight on a path, as TCP's does. It doubles in
// each round trip during slow start, then grows more slowly, and shrinks after a loss.
type congestionWindow struct {
	size      int
	threshold int   // slow start ends at this size
	remainder int64 // the growth that is still below one byte, times size

	// An epoch lasts from one reduction to the next. Only the packets sent in the present
	// one say anything about the present size.
	epoch     uint32
	peak      int   // the most that has been in flight in this epoch
	delivered int64 // the bytes that were sent and acknowledged in this epoch

	congestedAt time.Duration // when the network last lost a packet

	// These count the recent packets, and the retransmissions among them. Both are halved
	// with each epoch.
	sent, resent int64
}

// lossIsHeavy reports whether a quarter of the recent packets were retransmissions.
func (w *congestionWindow) lossIsHeavy() bool { return 4*w.resent > w.sent }

func (w *congestionWindow) inSlowStart() bool { return w.size < w.threshold }

// onAck grows the window for acked bytes. After slow start, it grows by growth when a
// whole window has been acknowledged.
func (w *congestionWindow) onAck(acked, growth int) {
	w.delivered += int64(acked)
	// Nothing is known of sizes far beyond those that have been used.
	limit := min(2*w.peak, maxWindowBytes)
	switch {
	case w.size >= limit:
	case w.inSlowStart():
		w.size = min(w.size+acked, w.threshold, limit)
	default:
		w.remainder += int64(acked) * int64(growth)
		increase := w.remainder / int64(w.size)
		w.remainder %= int64(w.size)
		w.size = min(w.size+int(increase), limit)
	}
}

// A lossCause is what is known of why a packet was lost.
type lossCause uint8

const (
	lostInNetwork lossCause = iota
	lostInSilence           // the whole path gave no answer for a retransmission timeout
	lostInBuffer            // the receiver did not empty its buffer in time
)

// onLoss shrinks the window, and begins an epoch.
func (w *congestionWindow) onLoss(now time.Duration, cause lossCause, mtu int) {
	least := minWindowPackets * mtu
	used := min(w.size, max(w.peak, initialWindow(mtu)))
	size := used / 10 * 7
	threshold := size
	switch {
	case w.delivered < int64(used/4) && w.epoch > 0:
		// Little has arrived since the last loss, so the window is still far too large.
		size = used / 2
		threshold = size
	case cause == lostInBuffer && (w.epoch == 0 || w.delivered >= int64(used)):
		// The receiver has only paused, and the network has lost nothing.
		threshold = max(w.threshold, used)
	case w.inSlowStart() && cause != lostInBuffer:
		size = used / 2
		threshold = size
	}
	if cause == lostInSilence {
		size = least // Nothing is known of the path any more.
	}
	if cause != lostInBuffer {
		w.congestedAt = now
	}
	*w = congestionWindow{
		size:        max(size, least),
		threshold:   max(threshold, least),
		epoch:       w.epoch + 1,
		congestedAt: w.congestedAt,
		sent:        w.sent / 2,
		resent:      w.resent / 2,
	}
}

// An epochMark says which of a queue pair's packets belong to which epoch of its path.
type epochMark struct {
	epoch uint32
	first uint64 // the first packet that was sent in it
}

// sentInThisEpoch reports whether the packet seq was sent since the congestion window
// last shrank.
func (q *QP) sentInThisEpoch(seq uint64) bool {
	return q.sentIn.epoch == q.params.Path.cwnd.epoch && seq >= q.sentIn.first
}

// shrinkWindow reacts to the loss of the oldest unacknowledged packet, unless the window
// has already shrunk since that was sent.
func (q *QP) shrinkWindow(now time.Duration, cause lossCause) {
	if !q.sentInThisEpoch(q.acked) {
		return
	}
	path := q.params.Path
	path.cwnd.onLoss(now, cause, q.params.MTU)
	path.pacer.restart(now, q.params.MTU)
}
