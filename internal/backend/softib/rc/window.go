package rc

import (
	"cmp"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	// Quantum is the bytes that a queue pair sends in its turn, between
	// requests for an acknowledgement, and at first.
	Quantum = 64 << 10
	// maxWindow is the most bytes in flight on one queue pair.
	maxWindow = 32 << 20
	// minWindow is in packets. It lets a loss show as a gap, not as silence.
	minWindow = 4
	// foreignLimit is the bytes in flight towards a peer that states no limit.
	foreignLimit = 1 << 20
	// creditUnit is the bytes in one credit between kin.
	creditUnit = 1 << 10

	// AckDelay is the longest that an owner may put off Release.
	AckDelay = time.Millisecond
	// MaxWithheld is the longest that an owner may put off Admit.
	MaxWithheld = 20 * time.Millisecond
	// timerSlack allows for AckDelay, and for timers that tick in milliseconds.
	timerSlack = 2 * time.Millisecond
	// firstTimeout serves until there is a round trip to go by.
	firstTimeout = 20 * time.Millisecond
)

// A Peer is what the queue pairs that lead to one remote port have in common:
// they fill the same receive buffer, so they take turns at one window.
type Peer struct {
	// kin means that the peer runs this package. The credit field of an ACK
	// then gives the window in KiB, and a NAK may be repeated.
	kin bool
	// byTurns means that the last credit was 0, which stands for a Quantum at a
	// time. The solicited bit then tells the peer that more is waiting, and it
	// may withhold the acknowledgement.
	byTurns  bool
	limit    int // bytes that may be in flight
	grant    int // bytes that the peer may have in flight
	credits  ib.Syndrome
	inFlight int
	waiting  ring[*QP]

	packet   ib.Packet
	gathered []byte
}

// Init prepares the Peer. kin says that it is known to run this package.
func (p *Peer) Init(kin bool) {
	*p = Peer{kin: kin, limit: foreignLimit, grant: Quantum, credits: ib.ACKUnlimited}
	if kin {
		p.limit, p.credits = Quantum, ib.CreditACK(Quantum/creditUnit)
	}
}

// Grant gives the peer n bytes of the local receive buffer. That bounds the
// Reads asked of it, and whatever kin send. byTurns warns kin of Withhold.
func (p *Peer) Grant(n int, byTurns bool) {
	switch {
	case !p.kin:
	case byTurns:
		p.credits = ib.CreditACK(0)
	case n != p.grant || p.credits == ib.CreditACK(0):
		p.credits = ib.CreditACK(max(n/creditUnit, 1))
	}
	p.grant = n
}

func (p *Peer) credit(s ib.Syndrome) {
	if n, ok := s.Credits(); ok && p.kin {
		p.limit, p.byTurns = cmp.Or(n*creditUnit, Quantum), n == 0
	}
}

func (p *Peer) wait(q *QP) {
	if !q.queued {
		q.queued = true
		*p.waiting.push() = q
	}
}

// resume gives waiting queue pairs their turns, until one finds no room.
func (p *Peer) resume(now time.Duration) {
	for p.waiting.n > 0 {
		q := *p.waiting.at(0)
		sent := q.transmit(now, myTurn)
		if !sent && q.starved {
			return
		}
		*p.waiting.at(0) = nil
		p.waiting.pop()
		q.queued = false
		if sent && q.next < q.tail {
			p.wait(q)
		}
	}
}

// A window is a congestion window, in packets: slow start, then one more for
// each round trip, and seven tenths after a loss.
type window struct {
	size, threshold, ceiling int
	earned                   int
	// full means that the window has held work back, and so deserves to grow.
	full bool
}

func (w *window) init(mtu int) {
	*w = window{size: min(Quantum/mtu, 32), threshold: maxWindow / mtu, ceiling: maxWindow / mtu}
}

func (w *window) grow(acked int) {
	switch {
	case !w.full:
	case w.size < w.threshold:
		w.size = min(w.size+acked, w.threshold)
	default:
		if w.earned += acked; w.earned >= w.size {
			w.size, w.earned = min(w.size+1, w.ceiling), 0
		}
	}
}

func (w *window) shrink() {
	w.size = max(w.size*7/10, minWindow)
	w.threshold, w.earned = w.size, 0
}

// restart follows a timeout, after which nothing is known of the path.
func (w *window) restart() {
	w.shrink()
	w.size = minWindow
}

// An estimator smooths round trips as RFC 6298 does.
type estimator struct{ mean, deviation time.Duration }

func (e *estimator) sample(d time.Duration) {
	if d = max(d, 1); e.mean == 0 {
		e.mean, e.deviation = d, d/2
		return
	}
	e.deviation += ((e.mean - d).Abs() - e.deviation) / 4
	e.mean += (d - e.mean) / 8
}

// retryTime returns when to give up on a packet that is sent now. In the second
// half of its patience a queue pair tries often, however slow the answers have
// been: that costs one packet a time, and a few more losses would be fatal.
func (q *QP) retryTime(now time.Duration) time.Duration {
	at := now + q.retryAfter()
	if q.p.Fixed {
		return at
	}
	if q.eager {
		at += MaxWithheld
	}
	return min(at, max(now, q.since+q.p.Patience/2)+q.p.Patience/16)
}

// retryAfter returns how long to wait for an acknowledgement.
func (q *QP) retryAfter() time.Duration {
	if q.p.Fixed {
		return q.p.AckTimeout
	}
	// However slow the answers, enough tries must remain to outlast an outage.
	longest := q.p.Patience / 4
	if q.rtt.mean == 0 {
		return min(firstTimeout<<q.backoff, longest)
	}
	base := min(q.rtt.mean+max(4*q.rtt.deviation, q.rtt.mean/4)+timerSlack, longest)
	return min(base<<q.backoff, max(q.p.AckTimeout, base))
}
