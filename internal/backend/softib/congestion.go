package softib

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// This file slows down a peer that does not run this package.
//
// An adapter has no congestion window. It sends at line rate until it gets a congestion
// notification packet (CNP), which its peer sends when a switch has marked a packet. Here
// a lost packet draws one too, since the queue that overflows first is usually the socket's.

const (
	// notificationInterval is the least time between two CNPs on a connection. It is
	// the interval of DCQCN, the congestion control that adapters use.
	notificationInterval = 50 * time.Microsecond
	// overflowCheckPackets is how many packets arrive between two checks for an overflow.
	// One that takes the end of a burst leaves no gap to be seen.
	overflowCheckPackets = 32
)

// A foreignSender is the state of a connection whose peer does not run this package.
type foreignSender struct {
	mark      senderMark    // its place in peer.senders
	unchecked int           // the packets since overflows was read
	overflows uint32        // the link's count
	notifyAt  time.Duration // no CNP is sent before this
	// isRXE means that the peer is Linux's rxe, which must never get a CNP, although its user
	// can make its packets ECN-capable. It knows no such opcode, and its older versions then
	// read far beyond the packet (rxe_icrc_hdr), which can crash their kernel.
	isRXE bool
}

// watchCongestionLocked prepares q for a peer that does not run this package.
func (q *qp) watchCongestionLocked() {
	q.foreign = &foreignSender{isRXE: isRXEManagementPort(q.conn.PeerSourcePort)}
	if link, ok := q.port.link.(OverflowPort); ok {
		link.ReportECN()
		q.foreign.overflows = link.Overflows()
	}
}

// inputForeignLocked counts a packet from such a peer, and answers signs of congestion.
// afterGap says that an earlier packet is missing.
func (q *qp) inputForeignLocked(a *Arrival, packet *ib.Packet, afterGap bool) {
	p := q.port
	f := q.foreign
	if len(packet.Payload) >= ib.MinMTU {
		q.peer.senders.add(int64(p.now/connectionCountPeriod), &f.mark)
	}
	overflowed := f.checkOverflow(p.link)
	congested := overflowed || afterGap || a.ECN == CongestionExperienced
	// A sender says that it acts on CNPs by making its packets ECN-capable.
	if !congested || a.ECN == NotECNCapable || f.isRXE || p.now < f.notifyAt {
		return
	}
	f.notifyAt = p.now + notificationInterval
	p.counters.CongestionNotifications++
	q.rc.NotifyCongestion()
}

// checkOverflow is called for each packet, and now and then reports whether the receive
// buffer has overflowed again. It then makes the buffer larger.
func (f *foreignSender) checkOverflow(port Port) bool {
	f.unchecked++
	if f.unchecked < overflowCheckPackets {
		return false
	}
	f.unchecked = 0
	link, ok := port.(OverflowPort)
	if !ok {
		return false
	}
	count := link.Overflows()
	if count == f.overflows {
		return false
	}
	f.overflows = count
	link.Enlarge()
	return true
}

// isRXEManagementPort reports whether rxe's connection manager sends from a UDP port. It adds
// a hash of its queue pair's number, which is always 1, to a base (rxe_qp_init_req). Its first
// versions used the base alone.
func isRXEManagementPort(port uint16) bool {
	const base, hashOfOne = 0xc000, 0x1872
	return port == base || port == base+hashOfOne
}
