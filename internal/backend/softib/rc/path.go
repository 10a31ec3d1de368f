package rc

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/ring"
)

const (
	// drainInterval is how often a receiver is expected to empty its buffer. A path whose
	// round trip is longer than that is distant: most of what is in flight on it is in the
	// network, and not in the buffer.
	drainInterval = time.Millisecond
	// minDrainInterval is how often a receiver that has kept up so far may have to.
	minDrainInterval = drainInterval / 4
)

// A Path is the state shared by the queue pairs whose packets take one route to one
// [Peer]. They cross the same queues, so they have one round trip and one congestion
// window, at which they take turns. An answer to any of them shows that the route works
// and that the peer is alive. The zero value is ready for use.
type Path struct {
	rtt      rttEstimator
	cwnd     congestionWindow
	pacer    pacer
	inFlight int // counts each packet as a full MTU

	waiters ring.Queue[*QP] // the queue pairs that wait for their turn to send
	waiting bool            // the path is in Peer.waiters

	lastAnswer time.Duration // when the peer last showed that it receives our packets
	lastData   time.Duration // when it last sent data that was not the same packet again
	// silent means that a retransmission timeout has passed with no answer on the path.
	silent bool
}

// BoundRoundTrip tells the path that a message and its answer took rtt, which may
// include time that the peer spent on other work.
func (p *Path) BoundRoundTrip(now, rtt time.Duration) { p.rtt.lowerMin(now, rtt) }

// LastAnswer returns when the peer last answered any queue pair of the path.
func (p *Path) LastAnswer() time.Duration { return p.lastAnswer }

func (p *Path) onAnswer(now time.Duration) {
	p.lastAnswer = now
	p.silent = false
}

// IsDistant reports whether the least round trip is longer than drainInterval.
func (p *Path) IsDistant() bool { return p.rtt.min > drainInterval }

// congestionLimit returns how many bytes the network may have in flight.
func (p *Path) congestionLimit(mtu int) int {
	least := minWindowPackets * mtu
	if p.silent {
		// A queue pair that times out gives up its part of the window. The others must
		// not fill that part while the packets may only be waiting in a queue.
		return least
	}
	return max(p.cwnd.size, least)
}

// bufferLimit returns how many bytes may be in flight towards a receive buffer of the
// given size. On a distant path that is one buffer for each minDrainInterval of the
// round trip, and the pacer keeps them from arriving together.
func (p *Path) bufferLimit(buffer int) int {
	if !p.IsDistant() {
		return buffer
	}
	return int(min(float64(buffer)*float64(p.rtt.min)/float64(minDrainInterval), maxWindowBytes))
}

// growthPerRoundTrip returns how many bytes the congestion window gains in one round trip
// after slow start.
//
// While packets wait in a queue that is half a packet. With a decrease to seven tenths, the
// path then takes as much as one TCP Reno flow would (RFC 9438, 4.3). With no queue the
// network has room to spare, and that would need minutes to fill a long path. Each waiting
// queue pair then adds a packet unless many are lost, and a distant path speeds up for as
// long as the network loses nothing.
func (p *Path) growthPerRoundTrip(now time.Duration, mtu int) int {
	if p.rtt.showsQueue() {
		return mtu / 2
	}
	growth := mtu / 2
	if !p.cwnd.lossIsHeavy() {
		growth *= max(2*p.waiters.Len(), 1)
	}
	if p.IsDistant() {
		// This rises to an eighth of the window, in 16 round trips.
		const rampRoundTrips = 16
		roundTrips := min((now-p.cwnd.congestedAt)/p.rtt.min, rampRoundTrips)
		growth += p.cwnd.size / 8 / rampRoundTrips * int(roundTrips)
	}
	return min(growth, p.cwnd.size)
}

func (p *Path) addWaiter(q *QP) {
	if !q.share.waiting {
		q.share.waiting = true
		*p.waiters.Extend() = q
	}
}

// serveFirstWaiter gives the first waiting queue pair its turn. If that has to wait
// longer, it keeps its place, and the result says what for.
func (p *Path) serveFirstWaiter(now time.Duration) sendLimit {
	q := *p.waiters.At(0)
	sent := q.transmit(now, firstWaiter)
	if !sent && q.share.limit != noLimit {
		return q.share.limit
	}
	p.waiters.Pop()
	q.share.waiting = false
	if sent && q.next < q.postedEnd {
		p.addWaiter(q)
	}
	return noLimit
}

// A windowShare is one queue pair's state in the sharing of its Path and its Peer.
type windowShare struct {
	inFlight     int           // its part of Path.inFlight and of Peer.inFlight
	pacedUntil   time.Duration // when the pacer lets it send, or Never
	limit        sendLimit     // why the last transmit found no room
	waiting      bool          // the queue pair is in Path.waiters
	signaledMore bool          // the last burst told the peer that more data is waiting
}

// A sendLimit is what keeps a queue pair from sending.
type sendLimit uint8

const (
	noLimit   sendLimit = iota
	pathLimit           // the congestion window or the pacer
	peerLimit           // the receive buffer
)

// updateInFlight brings the shared counts up to date, after a change to the state or to
// the sequence numbers. The single packet that follows a timeout or an RNR NAK is not
// counted, so that queue pairs which get no answer cannot use up the others' window.
func (q *QP) updateInFlight() {
	inFlight := 0
	if q.state == stateSending {
		inFlight = int(q.next-q.acked) * q.params.MTU
	}
	change := inFlight - q.share.inFlight
	q.share.inFlight = inFlight
	q.params.Path.inFlight += change
	q.params.Peer.inFlight += change
}
