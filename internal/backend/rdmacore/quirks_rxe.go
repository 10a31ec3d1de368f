//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// checkNamespace returns ErrNoDevice if addr's interface is in another network namespace
// than port's own. Linux gives rxe such an address, but rxe_find_route looks for routes only
// in the first namespace. A send that finds none puts its queue pair in error. That is the
// management queue pair for a handshake, and nobody can connect through the device again.
func checkNamespace(port sysfs.Port, addr netip.Addr) error {
	iface, err := netinfo.InterfaceOf(addr)
	if err != nil {
		return err
	}
	foreign, known, err := netinfo.HasForeignParent(iface)
	if err == nil && !known {
		var beneath []sysfs.Port
		beneath, err = host.sysfs.Beneath([]sysfs.Port{port}, iface)
		foreign = len(beneath) == 0
	}
	if err != nil || !foreign {
		return err
	}
	return verbs.Unusable(fmt.Errorf("%w: %s is rxe, which cannot send from %s, whose parent is in another network "+
		"namespace; use the host's network, or software iWARP", verbs.ErrNoDevice, port.Device, iface))
}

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
