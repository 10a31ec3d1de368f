package rc

const (
	// maxWindowBytes is the most that one queue pair has in flight.
	maxWindowBytes = 32 << 20
	// minWindowPackets is large enough that later packets follow a lost one, so that
	// the loss draws a NAK and needs no timeout.
	minWindowPackets = 4
	// The first window is a Quantum, but at most maxInitialPackets.
	maxInitialPackets = 32
)

// A congestionWindow limits the packets in flight, as TCP's does. It doubles in each
// round trip during slow start, then grows by one packet in each, and falls to seven
// tenths after a loss.
type congestionWindow struct {
	size      int
	threshold int // slow start ends at this size
	maxSize   int
	acked     int // packets acknowledged since the last increase, after slow start
	// limited means that the window has held data back. Otherwise it has not been
	// tested at its present size, and does not grow.
	limited bool
}

func (w *congestionWindow) init(mtu int) {
	*w = congestionWindow{
		size:      min(Quantum/mtu, maxInitialPackets),
		threshold: maxWindowBytes / mtu,
		maxSize:   maxWindowBytes / mtu,
	}
}

func (w *congestionWindow) inSlowStart() bool { return w.size < w.threshold }

func (w *congestionWindow) onAck(packets int) {
	if !w.limited {
		return
	}
	if w.inSlowStart() {
		w.size = min(w.size+packets, w.threshold)
		return
	}
	w.acked += packets
	if w.acked >= w.size {
		w.size = min(w.size+1, w.maxSize)
		w.acked = 0
	}
}

func (w *congestionWindow) onLoss() {
	w.size = max(w.size*7/10, minWindowPackets)
	w.threshold = w.size
	w.acked = 0
}

// onTimeout goes back to slow start, because after a timeout nothing is known of
// the path.
func (w *congestionWindow) onTimeout() {
	w.onLoss()
	w.size = minWindowPackets
}
