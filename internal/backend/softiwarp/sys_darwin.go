package softiwarp

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	canCountUnacknowledged = true
	// finLen is what our FIN adds to that count.
	finLen = 0
	// TCP has no records here.
	endOfRecord = 0
)

func limitRetransmission(fd uintptr, s schedule) error {
	return unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_RXT_CONNDROPTIME, int(s.retransmit/time.Second))
}

func (s tcpState) unacknowledged() (n int, err error) {
	err = withFD(s.raw, func(fd uintptr) (err error) {
		n, err = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_NWRITE)
		return err
	})
	return n, err
}
