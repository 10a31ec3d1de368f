package shm

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
)

func TestAPeerCannotResizeOrSealTheMemory(t *testing.T) {
	fd := openFD(t, fmt.Sprint("/proc/self/fd/", goodMemory(t)), unix.O_RDWR)
	for _, size := range []int64{0, segmentSize - 1, segmentSize + 1} {
		require.Equal(t, unix.EPERM, unix.Ftruncate(fd, size))
	}
	_, err := unix.Open(fmt.Sprint("/proc/self/fd/", fd), unix.O_RDWR|unix.O_TRUNC, 0)
	require.Equal(t, unix.EPERM, err)
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_FUTURE_WRITE)
	require.Equal(t, unix.EPERM, err)
}

func TestAChildInheritsNoDescriptor(t *testing.T) {
	list := func() []string {
		out, err := exec.Command("ls", "-l", "/proc/self/fd/").Output()
		require.NoError(t, err)
		return regexp.MustCompile(`socket:|memfd:`).FindAllString(string(out), -1)
	}
	before := list()
	conformance.Pair(t, setup(t), conformance.Config())
	m := makeOffer(t, Provider{})
	m.call(t)
	from, to := socketPair(t)
	require.NoError(t, from.send(bell, goodMemory(t)))
	_, fd, err := to.receive(t.Context())
	require.NoError(t, err)
	defer closeFD(fd)
	require.Equal(t, before, list())
}

// Go cannot fork without exec, so this asks the kernel what a fork would copy.
func TestAForkCopiesNoMapping(t *testing.T) {
	conformance.Pair(t, setup(t), conformance.Config())
	smaps, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	mappings := regexp.MustCompile(`(?s)memfd:rdmaconn.*?VmFlags:([^\n]*)`).FindAllStringSubmatch(string(smaps), -1)
	require.Len(t, mappings, 2)
	for _, m := range mappings {
		require.Contains(t, m[1], " dc")
	}
}

func TestAnOpenConnectionTakesNoDescriptors(t *testing.T) {
	requireNothingLeft(t)
	client, server := conformance.Pair(t, setup(t), conformance.Config())
	ends := []*qp{client.(*activeQP).qp, server.(*qp)}
	for i, from := range ends {
		err := from.sock.send(bell, goodMemory(t))
		if _, unknown := unix.GetsockoptInt(from.sock.fd, unix.SOL_SOCKET, unix.SO_PASSRIGHTS); unknown == nil {
			require.ErrorIs(t, err, unix.EPERM)
		}
		ends[1-i].sock.discardBells() // an older kernel drops it here
	}
}
