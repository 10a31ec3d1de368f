package softib

import (
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
)

// A peerKey names a remote port. A peer that restarts has another GUID.
type peerKey struct {
	addr netip.Addr
	guid uint64
}

func (k peerKey) kin() bool { return k.guid>>kinShift == kinMark }

type peer struct {
	rc.Peer
	key   peerKey
	users int
	// counted is the last census period in which it sent in bulk, plus 1.
	counted int64
}

func (p *port) holdPeer(key peerKey) *peer {
	r := p.peers[key]
	if r == nil {
		r = &peer{key: key}
		r.Init(key.kin())
		p.grant(r)
		p.peers[key] = r
	}
	r.users++
	return r
}

func (p *port) releasePeer(r *peer) {
	if r.users--; r.users == 0 {
		delete(p.peers, r.key)
	}
}

// A watch keeps alive the connections that stand or fall together: those with
// one route, to one life of one peer, and with the same timers.
//
// In each interval it probes one idle connection, in rotation, and the answer
// vouches for all. If none comes soon, it probes them all, as from the same
// moment, so that each lives or dies by its own answer. A connection that has
// died alone is found when its turn comes.
type watch struct {
	port  *port
	key   watchKey
	alarm alarm
	qps   []*qp
	next  int

	asked   *qp // while its answer is awaited
	askedAt time.Duration
}

type watchKey struct {
	route              Route
	guid               uint64
	interval, patience time.Duration
}

func (p *port) watch(q *qp) {
	if q.timers.keepalive <= 0 {
		return
	}
	key := watchKey{q.route, q.peer.key.guid, q.timers.keepalive, q.timers.ProgressTimeout}
	w := p.watches[key]
	if w == nil {
		w = &watch{port: p, key: key}
		w.alarm.Owner = w
		p.watches[key] = w
		p.schedule(&w.alarm, q.rc.LastAnswer()+key.interval)
	}
	q.watch, q.place = w, len(w.qps)
	w.qps = append(w.qps, q)
}

func (p *port) unwatch(q *qp) {
	w := q.watch
	if w == nil {
		return
	}
	last := len(w.qps) - 1
	w.qps[q.place] = w.qps[last]
	w.qps[q.place].place = q.place
	w.qps[last], w.qps, q.watch = nil, w.qps[:last], nil
	if last == 0 {
		p.cancel(&w.alarm)
		delete(p.watches, w.key)
	}
}

func (w *watch) ring() {
	p, interval := w.port, w.key.interval
	if w.asked != nil {
		w.followUp()
		p.schedule(&w.alarm, w.askedAt+interval)
		return
	}
	oldest, start := p.now, w.next
	for i := range w.qps {
		at := (start + i) % len(w.qps)
		q := w.qps[at]
		if q.rc.Busy() {
			continue // its own work is a probe
		}
		oldest = min(oldest, q.rc.LastAnswer())
		if p.now-q.rc.LastAnswer() < interval {
			continue
		}
		q.rc.Shrink()
		if w.asked == nil {
			w.asked, w.next = q, at+1
			w.probe(q, p.now)
		}
	}
	if w.asked == nil {
		p.schedule(&w.alarm, oldest+interval)
		return
	}
	w.askedAt = p.now
	p.schedule(&w.alarm, p.now+min(interval, w.key.patience)/2)
}

func (w *watch) followUp() {
	answered := w.asked.rc.LastAnswer() >= w.askedAt
	if w.asked = nil; answered {
		return
	}
	for _, q := range w.qps {
		switch {
		case q.rc.LastAnswer() >= w.askedAt:
		case q.rc.Busy():
			q.rc.BackdateTimeout(w.askedAt)
		default:
			w.probe(q, w.askedAt)
		}
	}
}

func (w *watch) probe(q *qp, since time.Duration) {
	w.port.counters.Keepalives++
	q.rc.Probe(w.port.now, since)
}
