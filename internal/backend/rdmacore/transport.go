//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
)

// A transportQuery asks how far the device has got within its requests. On an adapter
// that is a command to the firmware, which can take seconds. So it runs on a goroutine
// of its own, with no lock held. queuePair.mu guards it.
type transportQuery struct {
	// done is closed when the query in progress ends. It is nil if there is none.
	done chan struct{}
	// latest is the last answer since the connection became quiet.
	latest transportState
}

// refreshTransport updates q.query.latest if the watchdog wants it. An answer that does
// not come soon is left for the next check.
func (q *queuePair) refreshTransport() {
	q.mu.Lock()
	if q.failed() || !q.watchdog.quiet {
		q.query.latest = transportState{}
		q.mu.Unlock()
		return
	}
	if q.query.done == nil {
		q.query.done = make(chan struct{})
		go q.runTransportQuery()
	}
	done, patience := q.query.done, q.watchdog.watch.Margin()/2
	q.mu.Unlock()
	select {
	case <-done:
	case <-time.After(patience):
	}
}

func (q *queuePair) runTransportQuery() {
	state := q.queryTransport()
	q.mu.Lock()
	defer q.mu.Unlock()
	close(q.query.done)
	q.query = transportQuery{latest: state}
}

// queryTransport may use q.qp, because teardown does not destroy that until the query is done.
func (q *queuePair) queryTransport() transportState {
	if socket := q.proofs.socket(); socket != nil {
		s, ok := socket.state()
		return transportState{known: ok, sent: s.acked, written: s.written, received: s.received}
	}
	if q.dev.iwarp {
		return transportState{}
	}
	var attr ffi.QPAttr
	errno := ffi.QueryQP(q.qp, &attr, ffi.MaskSendPSN|ffi.MaskRecvPSN)
	return transportState{known: errno == 0, isPSN: true, sent: uint64(attr.SendPSN), received: uint64(attr.RecvPSN)}
}
