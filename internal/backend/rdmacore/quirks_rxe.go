//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import "time"

// If the last message of a handshake is lost, the dialer's first data shows the
// acceptor that the connection is open. Adapters raise an event for that data,
// but rxe does not. So every InfiniBand and RoCE acceptor also polls for it.

// firstDataPollPeriod is how often an acceptor looks for that data.
const firstDataPollPeriod = 50 * time.Millisecond

// startFirstDataPollLocked needs q.mu. Opening the connection stops the polling.
func (q *queuePair) startFirstDataPollLocked() {
	q.startTimer = time.AfterFunc(firstDataPollPeriod, q.pollForFirstData)
}

func (q *queuePair) pollForFirstData() {
	q.drainCQ()
	q.pollMu.Lock()
	received := q.receivedAny
	q.pollMu.Unlock()
	if received {
		q.notifyEstablished()
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.failed() && !q.opened.Load() {
		q.startTimer.Reset(firstDataPollPeriod)
	}
}
