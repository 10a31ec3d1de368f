//go:build darwin || (linux && race)

package softiwarp

import "golang.org/x/sys/unix"

// macOS has no raw system calls, and the race detector has to be told that a
// write comes before the read that it feeds. The functions of package unix handle
// both cases.

func readv(fd int, first, rest []byte) (int, error) { return unix.Readv(fd, [][]byte{first, rest}) }

func writev(fd int, bufs [][]byte, flags int) (int, error) {
	if flags == 0 {
		return unix.Writev(fd, bufs)
	}
	if _, err := unix.Write(fd, nil); err != nil { // this write only informs the race detector
		return 0, err
	}
	return unix.SendmsgBuffers(fd, bufs, nil, nil, flags)
}
