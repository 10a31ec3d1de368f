package rc

import (
	"cmp"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	// Quantum is how many bytes a queue pair sends in one turn while others wait.
	// It is also the first receive window, and the most that is sent without asking
	// for an ACK.
	Quantum = 64 << 10
	// defaultPeerWindow is the receive buffer assumed of a peer that advertises no window.
	defaultPeerWindow = 1 << 20
	// creditUnit is the bytes in one credit between rdmaconn peers.
	creditUnit = 1 << 10
)

// Signals is a version of the signals that only two ends of this package use.
type Signals uint8

// The versions of the signals.
const (
	// NoSignals is for a peer that does not run this package.
	NoSignals Signals = iota
	// Version1 has credits that limit the bytes in flight, turns, and repeated NAKs.
	Version1
	// In Version2 a credit limits only what may wait in the receive buffer, so a distant
	// sender that paces its packets may have more in flight. A sequence NAK has the
	// solicited bit if that buffer has overflowed.
	Version2

	Latest = Version2
)

// A Peer is the state shared by the queue pairs that lead to one remote port. They
// all fill the same receive buffer there, so they take turns at one window.
//
// Another rdmaconn peer advertises that window in the credit field of its ACKs, in
// KiB. A credit of 0 means that it schedules its senders, and the window is then one
// Quantum. A sender that has more to send says so with the solicited bit, and the
// peer may withhold the ACK until it has room for another Quantum.
type Peer struct {
	signals Signals

	// These limit what is sent to the peer.
	window    int               // the bytes of its receive buffer that are ours to fill
	inFlight  int               // counts each packet as a full MTU
	scheduled bool              // the peer's last credit was 0
	waiters   ring.Queue[*Path] // the paths that wait for room in the window

	// These limit what the peer sends.
	granted     int         // the bytes of the local receive buffer that are its to fill
	ackSyndrome ib.Syndrome // advertises granted in each ACK

	// These are scratch space for the packet that is being sent.
	packet    ib.Packet
	gatherBuf []byte
}

// Init prepares the Peer for the signals that both ends know.
func (p *Peer) Init(signals Signals) {
	*p = Peer{signals: signals, window: defaultPeerWindow, granted: Quantum, ackSyndrome: ib.ACKUnlimited}
	if p.isOurStack() {
		p.window = Quantum
		p.ackSyndrome = ib.CreditACK(Quantum / creditUnit)
	}
}

func (p *Peer) isOurStack() bool { return p.signals != NoSignals }

// Grant gives the peer n bytes of the local receive buffer. That bounds the Reads
// that are asked of any peer, and everything that another rdmaconn peer sends. If
// scheduled is set, such a peer is told to expect the delays of WithholdAck.
func (p *Peer) Grant(n int, scheduled bool) {
	switch {
	case !p.isOurStack():
	case scheduled:
		p.ackSyndrome = ib.CreditACK(0)
	case n != p.granted || p.ackSyndrome == ib.CreditACK(0):
		p.ackSyndrome = ib.CreditACK(max(n/creditUnit, 1))
	}
	p.granted = n
}

// updateWindow takes the window from the syndrome of one of the peer's ACKs.
func (p *Peer) updateWindow(s ib.Syndrome) {
	if n, ok := s.Credits(); ok && p.isOurStack() {
		p.window = cmp.Or(n*creditUnit, Quantum)
		p.scheduled = n == 0
	}
}

// addWaiter puts path at the end of the queue, if it has queue pairs that wait.
func (p *Peer) addWaiter(path *Path) {
	if !path.waiting && path.waiters.Len() > 0 {
		path.waiting = true
		*p.waiters.Extend() = path
	}
}

// serveWaiters lets the waiting paths send in turn, until the window is full. A path
// that meets a limit of its own leaves the queue, until its next ACK or its pacer's timer.
func (p *Peer) serveWaiters(now time.Duration) {
	for p.waiters.Len() > 0 {
		path := *p.waiters.At(0)
		limit := path.serveFirstWaiter(now)
		if limit == peerLimit {
			return
		}
		p.waiters.Pop()
		path.waiting = false
		if limit == noLimit {
			p.addWaiter(path)
		}
	}
}
