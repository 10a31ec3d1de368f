//go:build lab

package main

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// The command is built as it would be where there is no C compiler.
func TestLabDoctor(t *testing.T) {
	server, client, program := lab.Guest(t, 1), lab.Guest(t, 2), filepath.Join(lab.Dir(t), "rdmaconn")
	lab.Host.Run(t, "CGO_ENABLED=0 CC=/nonexistent go build -tags rdmadevice -o %s .", program)
	serverProgram := server.Install(t, program)
	listener := server.Start(t, "%s bench --upgrade --listen :0", serverProgram)
	port := listener.WaitFor(`listening on .*:(\d+)`)[1]
	rdmaconn := client.Install(t, program)

	t.Run("Healthy", func(t *testing.T) {
		out := client.Run(t, "%s doctor --timeout 20s %v:%s", rdmaconn, server.Addr(lab.SIW), port)
		require.Regexp(t, `\nok +addresses rxe1:1 rail1: \[198.18.1.12 fd00:1::12\], each with a GID`, out)
		require.Regexp(t, `\nnote +software RoCE UDP port 4791: is taken on every address`, out)
		require.Regexp(t, `\nok +trial rxe1:1 rail1: listens, makes a queue pair and registers memory`, out)
		require.Regexp(t, `\nok +trial siw3:1 rail3: `, out)
		require.Regexp(t, `\nok +peer iwarp/adapter: round trip`, out)
		require.NotContains(t, out, "warning")
	})

	t.Run("ReachesRXEWithoutC", func(t *testing.T) {
		out := client.Run(t, "%s ping --backend adapter --failure-timeout 1m -c 2 %v:%s", rdmaconn, server.Addr(lab.RXE1), port)
		require.Contains(t, out, "over roce/adapter on rxe1")
	})

	// The endpoint reaches the adapter only if bench dials the address that the stream moved to.
	t.Run("UpgradesToRXE", func(t *testing.T) {
		const noDevice lab.Rail = 9
		out := client.Run(t, "%s bench --upgrade --upgrade-to %v --failure-timeout 1m -m write -s 64 --rounds 1 -t 1ms %v:%s",
			rdmaconn, server.Addr(lab.RXE2), server.Addr(noDevice), port)
		require.Regexp(t, `^upgraded: it began over TCP, and moved to roce/adapter rxe2 `, out)
		require.Contains(t, out, "write round trip")
	})

	// after runs doctor in a mount namespace that setup has changed.
	after := func(t *testing.T, setup string) (string, error) {
		return client.Try(t, "unshare -m bash -ec %s", lab.Quote(setup+"; "+rdmaconn+" doctor"))
	}

	t.Run("NoDriverLibrary", func(t *testing.T) {
		out, err := after(t, "mount -t tmpfs none /etc/libibverbs.d")
		require.ErrorIs(t, err, lab.ExitStatus(exitFailure))
		require.Regexp(t, `\nfailure +device rxe1: libibverbs has no driver for rxe1\n +-> install ibverbs-providers`, out)
	})

	// As under a devices cgroup, the modes of the other two files allow what open refuses.
	t.Run("OneDeviceOfThree", func(t *testing.T) {
		out, err := after(t, "for node in $(grep -Lx rxe1 /sys/class/infiniband_verbs/*/ibdev | cut -d/ -f5); "+
			"do mount --bind -o nodev /dev/infiniband/$node /dev/infiniband/$node; done")
		require.NoError(t, err, out)
		require.Regexp(t, `\nok +trial rxe1:1`, out)
		require.Regexp(t, `\nnote +device node /dev/infiniband/uverbs\d+: .*permission denied\n +-> `, out)
		require.NotRegexp(t, `\n(warning|failure)`, out)
	})

	t.Run("MacvlanOnRXE", func(t *testing.T) {
		out, err := client.Try(t, "unshare -mn bash -ec %s", lab.Quote(
			"nsenter -t 1 -n ip link add name net1 link rail1 netns $$ type macvlan; mount -t sysfs sys /sys; "+
				"ip link set net1 up; ip addr add 198.19.1.1/24 dev net1; "+rdmaconn+" doctor"))
		require.ErrorIs(t, err, lab.ExitStatus(exitFailure))
		require.Regexp(t, `\nfailure +trial rxe1:1 net1: rxe1 is rxe, .*another network namespace\n +-> use the host's`, out)
	})

	t.Run("PeerWithoutLockableMemory", func(t *testing.T) {
		starved := server.Start(t, "ulimit -l 0; exec setpriv --reuid 65534 %s bench --listen :0", serverProgram)
		port := starved.WaitFor(`listening on .*:(\d+)`)[1]
		out, err := client.Try(t, "%s doctor --timeout 20s %v:%s", rdmaconn, server.Addr(lab.RXE1), port)
		require.ErrorIs(t, err, lab.ExitStatus(exitFailure))
		require.Regexp(t, `\nfailure +peer roce/adapter: the listener is out of lockable memory.*\n +-> on the peer`, out)
	})

	t.Run("Container", func(t *testing.T) {
		client.LinkDown(t, lab.RXE2)
		out, err := client.Try(t, "unshare -m bash -c %s", lab.Quote(
			"mount -t tmpfs none /dev/infiniband; ulimit -l 64; setpriv --reuid 65534 "+rdmaconn+" doctor"))
		require.ErrorIs(t, err, lab.ExitStatus(exitFailure))
		require.Regexp(t, `\nfailure +device node /dev/infiniband/rdma_cm: .* is missing\n +-> .*give the container /dev/infiniband`, out)
		require.Regexp(t, `\nwarning +lockable memory: 64 KiB.*\n +-> .*ulimit -l`, out)
		require.Regexp(t, `\nwarning +port rxe2:1 rail2: down\n +-> .*ip link set rail2 up`, out)
	})
}
