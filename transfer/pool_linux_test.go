package transfer_test

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/transfer"
)

func newMemfd(t *testing.T, size int64) *os.File {
	fd, err := unix.MemfdCreate("pool", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	f := os.NewFile(uintptr(fd), "pool")
	t.Cleanup(func() { f.Close() })
	require.NoError(t, f.Truncate(size))
	return f
}

func TestAPoolCanBeTensOfGiBOfAFile(t *testing.T) {
	const skipped = 5
	size := testsize.Count(40) << 30
	onEachBackEnd(t, func(t *testing.T, owner, initiator *transfer.Node) {
		f := newMemfd(t, int64(skipped+size))
		there, err := owner.RegisterFile(f, skipped, size)
		require.NoError(t, err)
		lease, err := there.Lease(conn.RemoteWrite, transfer.Range{Offset: size - 2, Len: 2}, transfer.Range{Len: 3})
		require.NoError(t, err)
		here := newPool(t, initiator, 5)
		copy(here.Bytes(), "hello")
		require.NoError(t, here.Write(t.Context(), lease.Ticket(), transfer.Block{Len: 5}))
		got := make([]byte, 5)
		_, _ = f.ReadAt(got[:2], int64(skipped+size-2))
		_, _ = f.ReadAt(got[2:], skipped)
		require.Equal(t, "hello", string(got))
	})
}

func TestAReadOnlyPoolIsOnlyASource(t *testing.T) {
	node := newNode(t, "iwarp", transfer.Config{})
	readOnly, err := os.Open(fmt.Sprintf("/proc/self/fd/%d", newMemfd(t, 10).Fd()))
	require.NoError(t, err)
	pool, err := node.RegisterFile(readOnly, 0, 10)
	require.NoError(t, err)
	require.NoError(t, readOnly.Close())

	_, err = pool.Lease(conn.RemoteWrite, transfer.Range{Len: 10})
	require.ErrorContains(t, err, "cannot be written")
	lease, _, blocks := scatter(t, newPool(t, node, 20), 1)
	require.ErrorContains(t, pool.Read(t.Context(), lease.Ticket(), blocks...), "cannot be written")
	require.NoError(t, pool.Write(t.Context(), lease.Ticket(), blocks...))

	_, err = node.RegisterFile(readOnly, 0, 10)
	require.ErrorIs(t, err, os.ErrClosed)
}

func TestAPoolHasToLieWithinItsFile(t *testing.T) {
	node, f := newNode(t, "iwarp", transfer.Config{}), newMemfd(t, 10)
	for _, r := range []transfer.Range{{Len: 11}, {Offset: 1, Len: 10}, {Offset: -1, Len: 1}, {}} {
		_, err := node.RegisterFile(f, r.Offset, r.Len)
		require.ErrorIs(t, err, os.ErrInvalid, r)
	}
	_, err := node.RegisterFile(f, 0, 5<<40)
	require.ErrorIs(t, err, transfer.ErrLimit)
	_, err = node.RegisterFile(nil, 0, 1)
	require.ErrorIs(t, err, os.ErrInvalid)
}
