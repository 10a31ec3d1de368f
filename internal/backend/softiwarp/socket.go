package softiwarp

import (
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"
)

// A socket is an open TCP connection, with the operations that a queue pair needs.
// Its user must not call Close during a call of readNow or writeNow.
type socket interface {
	// readNow reads what has arrived into first and then into rest, which must not
	// be empty. It returns (0, nil) if nothing has arrived.
	readNow(first, rest []byte) (int, error)
	// writeNow writes as much of bufs as it can without waiting.
	writeNow(bufs [][]byte) (int, error)
	// writeSome waits until it has written at least some of b.
	writeSome(b []byte) (int, error)
	// hasRecords reports whether TCP begins a new segment after each complete write.
	// On systems that can, it does so until stopRecords is called.
	hasRecords() bool
	stopRecords()
	// segmenting returns how TCP will cut the next write.
	segmenting() segmenting
	// await calls try, and calls it again whenever more input may have arrived. It
	// returns when try returns true, when wake is called or when the socket closes.
	await(try func(uintptr) bool)
	// mute keeps short input from waking Go's poller until the next await, with which it must
	// not overlap. A thread that is woken for nothing costs both ends more than a spin saves.
	mute()
	// wake ends the await in progress, or else the next one.
	wake()
	// tcpInfo returns what TCP knows of the peer.
	tcpInfo() (tcpInfo, error)
	// setLimit and limitBackoff change how long TCP goes without an answer, and the
	// longest wait between its retransmissions. A system may ignore them.
	setLimit(time.Duration)
	limitBackoff(time.Duration)
	// unacked returns how many written bytes the peer's TCP has yet to acknowledge.
	unacked() (int, error)
	// resetOnClose makes Close drop undelivered output and send TCP's RST. If it
	// fails, Close sends a FIN as usual, which does no harm.
	resetOnClose()
	// CloseWrite sends TCP's FIN.
	CloseWrite() error
	// Read and SetDeadline are for the handshake, before the first readNow.
	SetDeadline(time.Time) error
	io.ReadWriteCloser
}

// A tcpInfo is what TCP knows of the peer.
type tcpInfo struct {
	// silence is the time since the peer's TCP last sent data or an ack, and
	// sinceData is the time since it last sent data.
	silence, sinceData time.Duration
	// sinceSent is the time since this end last sent data, or else since TCP's handshake.
	sinceSent time.Duration
	// inFlight means that the peer's TCP owes an ack.
	inFlight bool
	// resending means that TCP is recovering from a loss.
	resending bool
	// pacing means that TCP has output, and room for it at the peer, but has none on its
	// way. After heavy loss BBR can wait for seconds between segments.
	pacing bool
	// backingOff means that TCP has timed out, or is probing a closed window.
	backingOff bool
	bytesAcked uint64
	// segmentsIn counts all that has arrived, also keepalives and duplicates.
	segmentsIn uint32
	// outOfOrder counts the segments that arrived behind a gap. resent counts those of
	// segmentsOut that were retransmissions.
	outOfOrder, segmentsOut, resent uint32
	roundTrip, minRoundTrip         time.Duration
}

// lostMuchSince reports whether a large part of the segments since before was lost, in
// either direction. TCP's ordinary probing for bandwidth loses far fewer.
func (i tcpInfo) lostMuchSince(before tcpInfo) bool {
	sending := i.resent-before.resent > (i.segmentsOut-before.segmentsOut)/8
	// One loss puts many segments out of order.
	receiving := i.outOfOrder-before.outOfOrder > (i.segmentsIn-before.segmentsIn)/2
	return sending || receiving
}

// A tcpState asks the system about a TCP connection. Its methods are in the files
// for each system.
type tcpState struct{ raw syscall.RawConn }

// tcpInfoSeen means that TCP's counts have been seen to work in this process.
var tcpInfoSeen atomic.Bool

// tcpInfoWorks reports whether the watchdog can ask TCP how long a peer has been silent.
func tcpInfoWorks(raw syscall.RawConn) bool {
	if !tcpInfoSeen.Load() && isCounted(tcpState{raw}.tcpInfo()) {
		tcpInfoSeen.Store(true)
	}
	return tcpInfoSeen.Load()
}

// isCounted reports whether what TCP said of an open connection is real. A system that
// only imitates Linux, such as gVisor, may answer with zeros.
func isCounted(info tcpInfo, err error) bool { return err == nil && info.segmentsIn > 0 }

// withFD calls f with raw's file descriptor.
func withFD(raw syscall.RawConn, f func(fd uintptr) error) error {
	var err error
	controlErr := raw.Control(func(fd uintptr) { err = f(fd) })
	if controlErr != nil {
		return controlErr
	}
	return err
}

// addrOf converts a TCP address, and unmaps an IPv4 address that is in IPv6 form.
func addrOf(a net.Addr) netip.AddrPort {
	tcp, _ := a.(*net.TCPAddr)
	ap := tcp.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}
