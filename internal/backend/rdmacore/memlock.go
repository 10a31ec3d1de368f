//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"bytes"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// memoryLimit returns how many bytes the process may lock, or zero if there is no limit.
func memoryLimit() int64 {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	if err != nil || limit.Cur > math.MaxInt64 || exemptFromMemoryLimit() {
		return 0
	}
	return max(int64(limit.Cur), 1)
}

// exemptFromMemoryLimit reports whether the process has CAP_IPC_LOCK in the
// initial user namespace. In any other namespace the capability has no effect.
func exemptFromMemoryLimit() bool {
	const initialUserNamespace = 0xeffffffd // its inode number, which Linux fixes
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	err := unix.Capget(&header, &sets[0])
	if err != nil || sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	var namespace unix.Stat_t
	err = unix.Stat("/proc/self/ns/user", &namespace)
	return err != nil || namespace.Ino == initialUserNamespace
}

// memoryUsed returns how many bytes the process has pinned. If the kernel's count cannot
// be read, as when no descriptor is free, it returns the size of the regions alone.
func memoryUsed() int64 {
	status, _ := os.ReadFile("/proc/self/status")
	_, value, _ := bytes.Cut(status, []byte("\nVmPin:"))
	var kib int64
	if _, err := fmt.Sscan(string(value), &kib); err != nil {
		return verbs.RegisteredBytes.Load()
	}
	return kib << 10
}
