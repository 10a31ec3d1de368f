//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// memoryLimit returns how many bytes the process may lock, or zero for any.
func memoryLimit() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur > math.MaxInt64 || exemptFromLimit() {
		return 0
	}
	return max(int64(limit.Cur), 1)
}

// exemptFromLimit reports whether the process has CAP_IPC_LOCK where it counts:
// in the initial user namespace.
func exemptFromLimit() bool {
	const initialUserNamespace = 0xeffffffd // its inode number, which Linux fixes
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if unix.Capget(&header, &sets[0]) != nil || sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	var namespace unix.Stat_t
	return unix.Stat("/proc/self/ns/user", &namespace) != nil || namespace.Ino == initialUserNamespace
}

// memoryUsed returns how many bytes the process has pinned.
func memoryUsed() int64 {
	status, _ := os.ReadFile("/proc/self/status")
	_, figure, _ := bytes.Cut(status, []byte("\nVmPin:"))
	var kib int64
	_, _ = fmt.Sscan(string(figure), &kib)
	return kib << 10
}

// shortage describes a failure to create an object that pins need bytes.
func (d *device) shortage(what string, errno syscall.Errno, need int64) error {
	if d.removed() {
		return verbs.ErrDeviceRemoved
	}
	if errno == syscall.ENOMEM || errno == syscall.EPERM {
		if limit, used := memoryLimit(), memoryUsed(); limit > 0 && need > 0 && used+need > limit {
			return &verbs.MemoryLimitError{Limit: limit, Used: used, Need: need}
		}
	}
	switch errno {
	case syscall.EAGAIN:
		return fmt.Errorf("%w: the rdma cgroup allows no further %s on %s; raise its rdma.max", verbs.ErrNoQueuePairs, what, d.name)
	case syscall.ENOMEM, syscall.ENOSPC, syscall.EBUSY:
		return fmt.Errorf("%w: %s has no further %s to give (%s)", verbs.ErrNoQueuePairs, d.name, what, errno.Error())
	}
	return callError("new "+what+" on "+d.name, errno)
}
