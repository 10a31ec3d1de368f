//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/provider/shm"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// Both nodes of these tests are in one process of a guest, since only a guest has dmabufs.

// A pool of a file is memorySize bytes from memoryOffset on. Neither is a number of pages.
const memoryFileSize, memoryOffset, memorySize = 256 << 10, 5000, 200_001

// A memoryPair is a node with the pool under test, and its peer.
type memoryPair struct {
	*testing.T
	ctx        context.Context
	node, peer *transfer.Node
}

func memoryListen(t *testing.T, addr netip.Addr, providers ...provider.Provider) *transfer.Node {
	cfg := transfer.Config{Providers: providers, FailureTimeout: lab.Patience}
	node, err := transfer.Listen(t.Context(), "rdma", netip.AddrPortFrom(addr, 0).String(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = node.Close() }) // some tests have closed it
	return node
}

func memoryPool(t *testing.T, node *transfer.Node, size int) *transfer.Pool {
	pool, err := node.Register(make([]byte, size))
	require.NoError(t, err)
	return pool
}

func memoryPairAt(t *testing.T, p provider.Provider, addr, peerAddr netip.Addr) memoryPair {
	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	t.Cleanup(cancel)
	return memoryPair{t, ctx, memoryListen(t, addr, p), memoryListen(t, peerAddr, p)}
}

func memoryAdapters(r lab.Rail) provider.Provider {
	if r == lab.SIW {
		return iwarp.Adapters()
	}
	return roce.Adapters()
}

func memoryPairOn(t *testing.T, r lab.Rail) memoryPair {
	addr := lab.Guest(t, 1).Addr(r)
	return memoryPairAt(t, memoryAdapters(r), addr, addr)
}

func (m memoryPair) lease(pool *transfer.Pool, offset, n int) transfer.Ticket {
	lease, err := pool.Lease(conn.RemoteRead|conn.RemoteWrite, transfer.Range{Offset: offset, Len: n})
	require.NoError(m, err)
	return lease.Ticket()
}

// check moves memorySize bytes in and out of pool at offset, as the owner and as the initiator.
// contents is another view of the file, in which those bytes begin at start.
func (m memoryPair) check(pool *transfer.Pool, offset int, contents []byte, start int) {
	other := memoryPool(m.T, m.peer, memorySize)
	lent, borrowed := m.lease(pool, offset, memorySize), m.lease(other, 0, memorySize)
	asOwner, asInitiator := transfer.Block{Len: memorySize}, transfer.Block{Local: offset, Len: memorySize}
	mine := contents[start : start+memorySize]
	for i, step := range []struct {
		from, to []byte
		move     func() error
	}{
		{other.Bytes(), mine, func() error { return other.Write(m.ctx, lent, asOwner) }},
		{mine, other.Bytes(), func() error { return other.Read(m.ctx, lent, asOwner) }},
		{mine, other.Bytes(), func() error { return pool.Write(m.ctx, borrowed, asInitiator) }},
		{other.Bytes(), mine, func() error { return pool.Read(m.ctx, borrowed, asInitiator) }},
	} {
		want := conntest.Bytes(byte(i), memorySize)
		copy(step.from, want)
		require.NoError(m, step.move(), "step %d", i)
		require.True(m, bytes.Equal(want, step.to), "step %d moved wrong bytes", i)
	}
	require.Equal(m, make([]byte, 100), contents[start-100:start], "the bytes before")
	require.Equal(m, make([]byte, 100), contents[start+memorySize:][:100], "the bytes after")
	require.NoError(m, pool.Close())
}

// register makes a pool of part of f, and closes f.
func (m memoryPair) register(f *os.File) *transfer.Pool {
	pool, err := m.node.RegisterFile(f, memoryOffset, memorySize)
	require.NoError(m, err)
	require.NoError(m, f.Close())
	return pool
}

// TestLabDMABufInSoftware has a network namespace of its own, since rxe holds RoCE's port.
func TestLabDMABufInSoftware(t *testing.T) {
	if !lab.IsolateInGuest(t, 1) {
		return
	}
	for _, p := range []provider.Provider{
		iwarp.Software(iwarp.Config{}), roce.Software(roce.Config{}), shm.New(shm.Config{}),
	} {
		t.Run(p.Network(), func(t *testing.T) {
			m := memoryPairAt(t, p, netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.0.2"))
			file := adapters.NewDMABuf(t, memoryFileSize)
			m.check(m.register(file.File), 0, file.Memory, memoryOffset)

			unmapped := m.register(adapters.NewUnmappableDMABuf(t, memoryFileSize).File)
			require.Nil(t, unmapped.Bytes())
			other, block := memoryPool(t, m.peer, 1), transfer.Block{Len: 1}
			const reason = "a dmabuf that only an adapter can reach"
			err := unmapped.Write(m.ctx, m.lease(other, 0, 1), block)
			require.ErrorIs(t, err, errors.ErrUnsupported)
			require.ErrorContains(t, err, reason)
			require.ErrorContains(t, other.Read(m.ctx, m.lease(unmapped, 0, 1), block), reason)
			require.NoError(t, memoryPool(t, m.node, 1).Write(m.ctx, m.lease(other, 0, 1), block), "other pools carry on")
		})
	}
}

func TestLabMemoryOnAdapters(t *testing.T) {
	if !lab.InGuest(t, 1, adapters.Layer(t)) {
		return
	}
	t.Run("DMABuf/mlx5", memoryCheckDMABufs)
	for _, r := range []lab.Rail{lab.RXE1, lab.SIW} {
		t.Run(r.Device(), func(t *testing.T) {
			adapters.Use(t, adapters.Plain)
			m := memoryPairOn(t, r)
			_, err := m.node.RegisterFile(adapters.NewDMABuf(t, memoryFileSize).File, 0, memorySize)
			require.ErrorIs(t, err, errors.ErrUnsupported)
			require.ErrorContains(t, err, "cannot register a dmabuf")
			m.checkPinned(r)
			m.checkHugePages()
			m.checkLeaseRegistersNothing()
		})
	}
	t.Run("Large", memoryCheckLargePool)
}

func memoryCheckDMABufs(t *testing.T) {
	adapters.Use(t, adapters.MLX5)
	m := memoryPairOn(t, adapters.MLX5.Rail)
	for _, file := range []adapters.DMABuf{
		adapters.NewDMABuf(t, memoryFileSize), adapters.NewUnmappableDMABuf(t, memoryFileSize),
	} {
		calls := adapters.CallOf(t, "ibv_reg_dmabuf_mr").Count()
		pool := m.register(file.File)
		require.Greater(t, adapters.CallOf(t, "ibv_reg_dmabuf_mr").Count(), calls)
		m.check(pool, 0, file.Memory, memoryOffset)
	}

	// The Read of a proof byte must not overtake the Writes before it, so only pools are relaxed.
	m.register(adapters.NewDMABuf(t, memoryFileSize).File)
	regions := adapters.Regions(t)
	require.Contains(t, regions, adapters.Region{Len: 1, Access: ffi.AccessRemoteRead})
	const relaxedRead = ffi.AccessRemoteRead | ffi.AccessRelaxedOrdering
	require.Contains(t, regions, adapters.Region{Len: memorySize, Access: relaxedRead})
	for _, r := range regions {
		require.Equal(t, r.Len == memorySize, r.Access&ffi.AccessRelaxedOrdering != 0, "%+v", r)
	}
}

// memoryPinned returns how many bytes of the process count against its limit on locked memory.
func memoryPinned(t *testing.T) int {
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	_, rest, _ := strings.Cut(string(status), "\nVmPin:")
	var kib int
	_, err = fmt.Sscan(rest, &kib)
	require.NoError(t, err)
	return kib << 10
}

// memoryMap maps a new memfd.
func memoryMap(t *testing.T, size, flags int) (*os.File, []byte) {
	fd, err := unix.MemfdCreate("pool", unix.MFD_CLOEXEC|flags)
	require.NoError(t, err)
	f := os.NewFile(uintptr(fd), "pool")
	t.Cleanup(func() { _ = f.Close() })
	require.NoError(t, f.Truncate(int64(size)))
	contents, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(contents)) })
	return f, contents
}

// checkPinned needs a node that has opened its devices, and has no connection.
func (m memoryPair) checkPinned(r lab.Rail) {
	const size = 4 << 20
	devices, err := memoryAdapters(r).Devices()
	require.NoError(m, err)
	want := size * len(devices)
	if r == lab.SIW {
		want *= 2 // it has no memory windows
	}
	_, contents := memoryMap(m.T, size, 0)
	before := memoryPinned(m.T)
	pool, err := m.node.Register(contents)
	require.NoError(m, err)
	pinned := memoryPinned(m.T) - before
	m.Logf("a pool of %d KiB pins %d KiB on %d devices", size>>10, pinned>>10, len(devices))
	require.Equal(m, want, pinned)
	require.NoError(m, pool.Close())
	require.Equal(m, before, memoryPinned(m.T))
}

// checkHugePages has a pool that begins in one huge page and ends in the next.
func (m memoryPair) checkHugePages() {
	const hugePage, setting = 2 << 20, "/proc/sys/vm/nr_hugepages" // the guest's
	const start = hugePage - memoryOffset
	require.NoError(m, os.WriteFile(setting, []byte("2"), 0))
	m.Cleanup(func() { require.NoError(m, os.WriteFile(setting, []byte("0"), 0)) })
	f, contents := memoryMap(m.T, 2*hugePage, unix.MFD_HUGETLB)
	pool, err := m.node.RegisterFile(f, start, memorySize)
	require.NoError(m, err)
	m.check(pool, 0, contents, start)
}

func (m memoryPair) checkLeaseRegistersNothing() {
	const pages, pageSize = 1000, 512
	count := func(name string) int { return adapters.CallOf(m, name).Count() }
	ofPools := func() int { return count("ibv_reg_mr_iova2") + count("ibv_alloc_mw") }
	ofAll := func() int { return ofPools() + count("ibv_reg_mr") + count("ibv_reg_mr_iova") }
	before := ofPools()
	there, here := memoryPool(m.T, m.node, 2*pages*pageSize), memoryPool(m.T, m.peer, pages*pageSize)
	require.Greater(m, ofPools(), before)

	ranges := make([]transfer.Range, pages)
	for i := range ranges {
		ranges[i] = transfer.Range{Offset: 2 * i * pageSize, Len: pageSize}
	}
	before = ofAll()
	lease, err := there.Lease(conn.RemoteRead|conn.RemoteWrite, ranges...)
	require.NoError(m, err)
	require.Equal(m, before, ofAll())

	// The control stream registers buffers of its own as it grows, so only the pools' calls count here.
	before = ofPools()
	require.NoError(m, here.Write(m.ctx, lease.Ticket(), transfer.Block{Len: here.Len()}))
	require.NoError(m, here.Read(m.ctx, lease.Ticket(), transfer.Block{Len: here.Len()}))
	require.NoError(m, lease.Revoke())
	require.Equal(m, before, ofPools())
}

// memoryCheckLargePool has a pool of more than rxe takes in one region. Its parts meet where an
// address is a multiple of 1 GiB, and the blocks lie across that.
func memoryCheckLargePool(t *testing.T) {
	const part, margin = 1 << 30, 1 << 20
	adapters.Use(t, adapters.Plain)
	m := memoryPairOn(t, lab.RXE1)
	space, err := unix.Mmap(-1, 0, 3*part, unix.PROT_READ|unix.PROT_WRITE,
		unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(space)) })
	aligned := part - int(ffi.AddressOf(&space[0])%part)
	contents := space[aligned : aligned+part+margin]
	pool, err := m.node.Register(contents)
	require.NoError(t, err)
	require.True(t, slices.ContainsFunc(adapters.Regions(t), func(r adapters.Region) bool { return r.Len == part }))
	m.check(pool, part-memoryOffset, contents, part-memoryOffset)
}

func TestLabMemoryLimit(t *testing.T) {
	const limit, size = 8 << 20, 3 << 20
	if !lab.InGuest(t, 1, lab.Unprivileged(limit)) {
		return
	}
	addr := lab.Guest(t, 1).Addr(lab.RXE1)
	_, contents := memoryMap(t, size, 0)

	// The pool fits on both of rxe's devices, and then not on siw.
	node := memoryListen(t, addr, roce.Adapters(), iwarp.Adapters())
	memoryPool(t, node, 1)
	before := memoryPinned(t)
	_, err := node.Register(contents)
	require.ErrorIs(t, err, conn.ErrNoMemory)
	require.ErrorContains(t, err, "ulimit -l")
	require.Equal(t, before, memoryPinned(t))
	_, err = node.Register(contents[:size/2])
	require.NoError(t, err, "the node carries on")
	require.NoError(t, node.Close())
	require.Zero(t, memoryPinned(t))

	_, err = memoryListen(t, addr, roce.Adapters()).Register(contents)
	require.NoError(t, err)
}
