package softiwarp

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
)

// lingerInterval is the time between a lingering socket's checks for progress.
const lingerInterval = 50 * time.Millisecond

// startLinger closes the socket in the background. If too many linger already, it closes
// the socket now. TCP then still delivers the output, unless the peer sends more.
func (q *qp) startLinger() {
	if !verbs.Lingering.Add() {
		q.closeSocket()
		return
	}
	q.tx.mu.Lock()
	q.setTCPLimit(q.watchdog.watchedLimit())
	q.tx.mu.Unlock()
	go func() {
		defer verbs.Lingering.Done()
		q.linger()
		q.closeSocket()
	}()
}

// linger discards input until the peer has all the output or has gone, or has taken
// none of it for the failure timeout. If input reached a closed socket, TCP would send
// a reset and drop the output that it still holds.
func (q *qp) linger() {
	inputEnded := false
	discard := func(uintptr) bool {
		n := q.discardInput()
		inputEnded = n < 0
		return n != 0
	}
	start := time.Now()
	watch := liveness.Watch{Limit: q.options.Timeout()}
	progress := liveness.Evidence{Heard: start, Progressed: start}
	acked := q.ackedBytes()
	tick := time.AfterFunc(lingerInterval, q.sock.wake)
	defer tick.Stop()
	for {
		// A Wait that is about to return could consume the timer's wake-up, so the
		// timer is set only after that Wait has released awaitMu.
		q.awaitMu.Lock()
		watch.Schedule(time.Now(), lingerInterval)
		tick.Reset(lingerInterval)
		q.sock.await(discard)
		q.awaitMu.Unlock()
		now := time.Now()
		if inputEnded || (now.Sub(start) >= lingerInterval && q.allDelivered()) {
			return
		}
		if n := q.ackedBytes(); n != acked {
			acked = n
			progress = liveness.Evidence{Heard: now, Progressed: now}
		}
		if _, err := watch.Check(now, progress); err != nil {
			return
		}
	}
}

// ackedBytes returns how much output TCP is known to have delivered.
func (q *qp) ackedBytes() uint64 {
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	q.updateAcked()
	return q.tx.acked
}

// allDelivered reports whether the peer's TCP is known to have everything that was
// framed. Behind a proxy it never is, and only the end of input shows it.
func (q *qp) allDelivered() bool {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.writerRunning {
		return false
	}
	if !t.hadTraffic {
		return true
	}
	n, err := q.sock.unacked()
	return err == nil && n <= finLen && !q.peer.proxied
}
