package lab

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

const isolatedVariable = "LAB_ISOLATED"

// The script is the first process of its namespace, so all the others end with it.
// The test is not that process, because the first one ignores most signals.
const isolateScript = `set -e; mount -t sysfs sys /sys; ip link set lo up; "$@"; exit`

// Isolate moves the test or subtest to a process and a network namespace of its
// own, as [Machine.Enter] moves it to a machine. There [Host] is that namespace,
// and has only a loopback interface until [NewLink] adds more.
//
// An isolated test needs root, but no guest and no running lab. It shares neither
// ports nor the library's process-wide state with others, so it can be parallel.
func Isolate(tb testing.TB, options ...Option) bool {
	tb.Helper()
	if isolated() {
		return true
	}
	dir := tb.TempDir()
	for _, name := range []string{"bin", "tmp"} {
		require.NoError(tb, os.Mkdir(filepath.Join(dir, name), 0o755))
	}
	for _, path := range []string{dir, filepath.Dir(dir)} {
		require.NoError(tb, os.Chmod(path, 0o755)) // for a role that runs as nobody
	}
	return Host.enterIsolated(tb, append(options, Env("LAB_DIR", dir)))
}

// IsolateInGuest is [Isolate] on the kernel of guest n, which has kinds of interface
// that the host's may lack, such as bonds and VLANs.
func IsolateInGuest(tb testing.TB, n int, options ...Option) bool {
	tb.Helper()
	return isolated() || Guest(tb, n).enterIsolated(tb, options)
}

func (m Machine) enterIsolated(tb testing.TB, options []Option) bool {
	tb.Helper()
	unshare := Wrap("unshare --net --pid --fork --kill-child --mount-proc bash -c " + Quote(isolateScript) + " -")
	return m.Enter(tb, append(options, Env(isolatedVariable, 1), Env("LAB_GUESTS", 0), unshare)...)
}

func isolated() bool { return os.Getenv(isolatedVariable) != "" }

// isLocal reports whether m is this process's own machine, and has no shell that
// listens on the network.
func (m Machine) isLocal() bool { return m == Host && (isolated() || os.Getenv("LAB_DIR") == "") }

// localShell starts bash as a child, and returns its input and output.
func localShell(tb testing.TB) shell {
	tb.Helper()
	dir, err := os.MkdirTemp("", "shell") // a test's own directory can be too long for a socket's name
	require.NoError(tb, err)
	defer os.RemoveAll(dir)
	addr := &net.UnixAddr{Net: "unix", Name: filepath.Join(dir, "socket")}
	listener, err := net.ListenUnix("unix", addr)
	require.NoError(tb, err)
	defer listener.Close()
	ours, err := net.DialUnix("unix", nil, addr)
	require.NoError(tb, err)
	theirs, err := listener.AcceptUnix()
	require.NoError(tb, err)
	defer theirs.Close()
	file, err := theirs.File()
	require.NoError(tb, err)
	defer file.Close()

	cmd := exec.Command("bash", "--norc")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = file, file, file
	require.NoError(tb, cmd.Start())
	// cmd.Wait would close a descriptor at some later time, when a test may be counting them.
	// A Process that has only a PID holds none.
	byPID := &os.Process{Pid: cmd.Process.Pid}
	require.NoError(tb, cmd.Process.Release())
	go func() { _, _ = byPID.Wait() }() // the shell reports the line's status itself
	return ours
}
