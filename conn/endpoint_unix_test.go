//go:build unix

package conn_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// checkMappedMemory moves a file that is mapped read-only to anonymous memory.
func checkMappedMemory(t endpointTest) {
	const size = 64 << 10
	want, name := conntest.Bytes(1, size), filepath.Join(t.TempDir(), "data")
	require.NoError(t, os.WriteFile(name, want, 0o600))
	file, err := os.Open(name)
	require.NoError(t, err)
	defer file.Close()
	mmap := func(fd, length, protection, flags int) []byte {
		b, err := unix.Mmap(fd, 0, length, protection, flags)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, unix.Munmap(b)) })
		return b
	}
	source := mmap(int(file.Fd()), size, unix.PROT_READ, unix.MAP_SHARED)
	sink := mmap(-1, 2*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)

	client, server := t.pair()
	_, err = client.Register(source)
	require.NoError(t, err)
	_, err = server.Register(sink)
	require.NoError(t, err)
	require.NoError(t, client.Write(t.ctx, t.expose(server, sink[:size], conn.RemoteWrite).Remote(), source))
	require.NoError(t, server.Read(t.ctx, t.expose(client, source, conn.RemoteRead).Remote(), sink[size:]))
	t.sendAndReceive(client, server)
	t.requireSame(append(want, want...), sink)

	checkUnwritableMemory(t, source)
	inaccessible := mmap(-1, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	checkUnwritableMemory(t, inaccessible)
	_, err = client.Expose(inaccessible, conn.RemoteRead)
	require.ErrorIs(t, err, unix.EFAULT)
	_, err = client.Register(inaccessible)
	require.ErrorIs(t, err, unix.EFAULT)
}

// checkUnwritableMemory gives bad to each call that would write to it, and checks that
// the call fails and the endpoint carries on.
func checkUnwritableMemory(t endpointTest, bad []byte) {
	ep, peer := t.pair()
	_, err := ep.Expose(bad, conn.RemoteWrite)
	require.ErrorIs(t, err, unix.EFAULT)
	direct, _ := t.pairWith(conn.EndpointConfig{DirectReceives: true}, conn.EndpointConfig{})
	remote := t.expose(peer, make([]byte, len(bad)), conn.RemoteRead).Remote()
	for _, b := range [][]byte{bad[:100], bad} { // a device copies the first, and registers the second
		require.ErrorIs(t, ep.Read(t.ctx, remote, b), unix.EFAULT)
		require.ErrorIs(t, ep.Read(t.ctx, remote, slicesOf(b, 8)...), unix.EFAULT)
		require.ErrorIs(t, direct.Post(conn.Work{Op: conn.OpReceive, Buf: b}), unix.EFAULT)
	}
	require.NoError(t, peer.Send(t.ctx, []byte("kept")))
	_, err = ep.Receive(t.ctx, bad)
	require.ErrorIs(t, err, unix.EFAULT)
	t.requireReceives(ep, []byte("kept"))
	require.NoError(t, direct.Err())
}

func TestEndpointOnMappedMemory(t *testing.T) {
	device, _ := onMinimalDevice(t, simulated(t, simfabric.Ethernet))
	for name, s := range map[string]conntest.Setup{
		"iwarp": softwareIWARP(), "roce": simulated(t, simfabric.Ethernet), "device": device,
	} {
		newEndpointTest(t, s).run(name, checkMappedMemory)
	}
}
