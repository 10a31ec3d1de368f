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
}

func TestEndpointOnMappedMemory(t *testing.T) { checkMappedMemory(newEndpointTest(t, softwareIWARP())) }
