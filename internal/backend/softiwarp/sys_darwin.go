package softiwarp

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	// finLen is what this end's FIN adds to the count of unacknowledged bytes.
	finLen = 0
	// endOfRecord is zero because macOS's TCP has no records.
	endOfRecord = 0
)

// limitRetransmission makes TCP fail the connection once data has gone
// unacknowledged for limit.
func limitRetransmission(fd uintptr, limit time.Duration) error {
	return unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_RXT_CONNDROPTIME, int(limit/time.Second))
}

func (s tcpState) unacked() (n int, err error) {
	err = withFD(s.raw, func(fd uintptr) (err error) {
		n, err = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_NWRITE)
		return err
	})
	return n, err
}

// setWakeThreshold does nothing, because on macOS the threshold would hold back reads too.
func (tcpState) setWakeThreshold(int) {}
