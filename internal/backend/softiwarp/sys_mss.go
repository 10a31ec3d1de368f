//go:build unix && !linux

package softiwarp

import "golang.org/x/sys/unix"

func maxSegment(fd uintptr) (int, error) {
	return unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG)
}
