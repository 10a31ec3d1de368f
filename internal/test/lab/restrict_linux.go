package lab

import (
	"errors"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// DenyNetlink makes the creation of a netlink socket fail with EAFNOSUPPORT, as
// systemd's RestrictAddressFamilies does. That cannot be undone and children inherit
// it, so the test needs a process of its own, and must run ip(8) before the call or
// through the shell of a guest or a [Namespace].
func DenyNetlink(tb testing.TB) {
	tb.Helper()
	DenySockets(tb, unix.AF_NETLINK)
}

// DenySockets is [DenyNetlink] for any address family.
func DenySockets(tb testing.TB, family int) {
	tb.Helper()
	installFilter(tb, []unix.SockFilter{
		{Code: load, K: callNumber},
		{Code: ifEqual, K: unix.SYS_SOCKET, Jf: 3},
		{Code: load, K: firstArgument},
		{Code: ifEqual, K: uint32(family), Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EAFNOSUPPORT)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	})
	_, err := unix.Socket(family, unix.SOCK_RAW, 0)
	require.ErrorIs(tb, err, unix.EAFNOSUPPORT)
}

// DenyCall makes a system call fail with EPERM. As with [DenyNetlink], that cannot be undone.
func DenyCall(tb testing.TB, number uint32) {
	tb.Helper()
	installFilter(tb, []unix.SockFilter{
		{Code: load, K: callNumber},
		{Code: ifEqual, K: number, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	})
}

const (
	callNumber, firstArgument = 0, 16 // offsets in struct seccomp_data
	load, ifEqual             = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
)

func installFilter(tb testing.TB, filter []unix.SockFilter) {
	tb.Helper()
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	require.NoError(tb, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC,
		uintptr(unsafe.Pointer(&program)))
	require.Zero(tb, errno)
}

// LeaveDescriptors uses up all but spare of the process's descriptors, until restore
// is called or the test ends. The test needs a process of its own.
func LeaveDescriptors(tb testing.TB, spare int) (restore func()) {
	tb.Helper()
	// Go makes its poller at the first timer, and ends the process if it cannot.
	time.Sleep(time.Microsecond)
	open, err := os.ReadDir("/proc/self/fd")
	require.NoError(tb, err)
	var before syscall.Rlimit
	require.NoError(tb, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &before))
	lowered := syscall.Rlimit{Cur: min(before.Cur, uint64(len(open)+spare+256)), Max: before.Max}
	require.NoError(tb, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &lowered))

	var held []int
	for {
		fd, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if errors.Is(err, unix.EMFILE) {
			break
		}
		require.NoError(tb, err)
		held = append(held, fd)
	}
	releaseAllBut := func(keep int) {
		for _, fd := range held[keep:] {
			_ = unix.Close(fd)
		}
		held = held[:keep]
	}
	releaseAllBut(len(held) - spare)
	restore = func() {
		releaseAllBut(0)
		require.NoError(tb, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &before))
	}
	tb.Cleanup(restore)
	return restore
}
