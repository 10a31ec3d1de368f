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
	// defaultPeerWindow is the bytes in flight to a peer that advertises no window.
	defaultPeerWindow = 1 << 20
	// creditUnit is the bytes in one credit between rdmaconn peers.
	creditUnit = 1 << 10
)

// A Peer is the state shared by the queue pairs that lead to one remote port. They
// all fill the same receive buffer there, so they take turns at one window.
//
// Another rdmaconn peer advertises that window in the credit field of its ACKs, in
// KiB. A credit of 0 means that it schedules its senders, and the window is then one
// Quantum. A sender that has more to send says so with the solicited bit, and the
// peer may withhold the ACK until it has room for another Quantum.
type Peer struct {
	isOurStack bool // the peer runs this package

	// These limit what is sent to the peer.
	window    int             // the bytes that may be in flight
	inFlight  int             // counts each packet as a full MTU
	scheduled bool            // the peer's last credit was 0
	waiters   ring.Queue[*QP] // the queue pairs that wait for room in the window

	// These limit what the peer sends.
	granted     int         // the bytes that it may have in flight
	ackSyndrome ib.Syndrome // advertises granted in each ACK

	// These are scratch space for the packet that is being sent.
	packet    ib.Packet
	gatherBuf []byte
}

// Init prepares the Peer. isOurStack says that it is known to run this package.
func (p *Peer) Init(isOurStack bool) {
	*p = Peer{isOurStack: isOurStack, window: defaultPeerWindow, granted: Quantum, ackSyndrome: ib.ACKUnlimited}
	if isOurStack {
		p.window = Quantum
		p.ackSyndrome = ib.CreditACK(Quantum / creditUnit)
	}
}

// Grant gives the peer n bytes of the local receive buffer. That bounds the Reads
// that are asked of any peer, and everything that another rdmaconn peer sends. If
// scheduled is set, such a peer is told to expect the delays of WithholdAck.
func (p *Peer) Grant(n int, scheduled bool) {
	switch {
	case !p.isOurStack:
	case scheduled:
		p.ackSyndrome = ib.CreditACK(0)
	case n != p.granted || p.ackSyndrome == ib.CreditACK(0):
		p.ackSyndrome = ib.CreditACK(max(n/creditUnit, 1))
	}
	p.granted = n
}

// updateWindow takes the window from the syndrome of one of the peer's ACKs.
func (p *Peer) updateWindow(s ib.Syndrome) {
	if n, ok := s.Credits(); ok && p.isOurStack {
		p.window = cmp.Or(n*creditUnit, Quantum)
		p.scheduled = n == 0
	}
}

func (p *Peer) addWaiter(q *QP) {
	if !q.share.waiting {
		q.share.waiting = true
		*p.waiters.Extend() = q
	}
}

// serveWaiters lets each waiting queue pair send in turn, until one finds no room.
func (p *Peer) serveWaiters(now time.Duration) {
	for p.waiters.Len() > 0 {
		q := *p.waiters.At(0)
		sent := q.transmit(now, firstWaiter)
		if !sent && q.share.windowFull {
			return
		}
		p.waiters.Pop()
		q.share.waiting = false
		if sent && q.next < q.postedEnd {
			p.addWaiter(q)
		}
	}
}

// A windowShare is one queue pair's state in the sharing of its Peer's window.
type windowShare struct {
	waiting      bool // the queue pair is in Peer.waiters
	windowFull   bool // the last transmit found no room in the window
	signaledMore bool // the last burst told the peer that more data is waiting
}
