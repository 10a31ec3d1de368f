package udplink

import (
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// emptyPollsToMute is how many reads find nothing, with no wait between, before the reader counts
// as spinning.
const emptyPollsToMute = 3

// A watch waits for the sockets that receive. It is an epoll instance, which Go's poller
// watches in their place. So it can be muted while the reader spins, when a thread that is woken
// for each packet would cost both ends more than the spin saves.
//
// The sockets' descriptors are used for receiving only while the watch is open.
type watch struct {
	file *os.File
	raw  syscall.RawConn
	fd   int
	// emptyPolls counts the reads that have found nothing, and have not waited, since the last
	// that waited.
	emptyPolls int
}

func newWatch() (watch, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return watch{}, verbs.ExplainShortage(os.NewSyscallError("epoll_create1", err))
	}
	err = unix.SetNonblock(fd, true) // Only then does Go's poller take it.
	w := watch{file: os.NewFile(uintptr(fd), "roce"), fd: fd}
	if err == nil {
		w.raw, err = w.file.SyscallConn()
	}
	if err != nil {
		_ = w.file.Close()
	}
	return w, err
}

// set adds or changes a socket, whose events will have the given index. The watch must stay
// open meanwhile.
func (w *watch) set(op, socket, index int, events uint32) error {
	err := unix.EpollCtl(w.fd, op, socket, &unix.EpollEvent{Events: events, Fd: int32(index)})
	return os.NewSyscallError("epoll_ctl", err)
}

// countEmptyPoll mutes the main socket if the reader is spinning.
func (w *watch) countEmptyPoll(main int) {
	if w.emptyPolls == emptyPollsToMute {
		return
	}
	w.emptyPolls++
	if w.emptyPolls == emptyPollsToMute {
		_ = w.set(unix.EPOLL_CTL_MOD, main, 0, 0) // Changing a member allocates nothing, and cannot fail.
	}
}

// unmute makes the main socket end a wait again.
func (w *watch) unmute(main int) {
	if w.emptyPolls == emptyPollsToMute {
		_ = w.set(unix.EPOLL_CTL_MOD, main, 0, unix.EPOLLIN) // As above.
	}
	w.emptyPolls = 0
}

// read calls poll once if wait is not set. Otherwise it calls try whenever a socket may have
// something, until that returns true or interrupt is called.
func (w *watch) read(wait bool, try func(uintptr) bool, poll func(uintptr)) error {
	if wait {
		err := w.raw.Read(try)
		if err == nil {
			return nil
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			_ = w.file.SetReadDeadline(time.Time{}) // interrupt set it.
		}
	}
	if w.raw.Control(poll) != nil {
		return net.ErrClosed
	}
	return nil
}

// interrupt sets a deadline in the past, which read clears.
func (w *watch) interrupt() { _ = w.file.SetReadDeadline(time.Unix(1, 0)) }
