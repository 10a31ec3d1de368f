package plain

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// hasTCPState means that readTCPState can work on this system.
const hasTCPState = true

func readTCPState(fd uintptr) (tcpState, error) {
	info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return tcpState{}, errNoAcks
	}
	unacked, err := unix.IoctlGetUint32(int(fd), unix.SIOCOUTQ)
	if err != nil {
		return tcpState{}, errNoAcks
	}
	return tcpState{
		disconnected: info.State == unix.BPF_TCP_CLOSE,
		unacked:      int64(unacked),
		silence:      time.Duration(min(info.Last_ack_recv, info.Last_data_recv)) * time.Millisecond,
		unanswered:   int(max(info.Retransmits, info.Probes)),
		peerClosed:   slices.Contains(statesAfterFIN, info.State),
		roundTrip:    time.Duration(info.Rtt) * time.Microsecond,
	}, nil
}

var statesAfterFIN = []uint8{unix.BPF_TCP_CLOSE_WAIT, unix.BPF_TCP_LAST_ACK, unix.BPF_TCP_CLOSING}

func readUnread(fd uintptr) int64 {
	n, _ := unix.IoctlGetUint32(int(fd), unix.SIOCINQ) // on an error it is zero, for unknown
	return int64(n)
}

// retransmitSooner makes TCP retransmit without backoff while little is in flight, so
// that it finds the end of a short outage before the watchdog gives up.
func retransmitSooner(fd uintptr) {
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_THIN_LINEAR_TIMEOUTS, 1) // it is only a help
}
