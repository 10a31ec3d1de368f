//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package transfer

import (
	"bytes"
	"net/netip"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// halfSize is the size of each of the two parts of the pools here.
const halfSize = 16 << 10

// TestLabKeys shows on rxe what the keys that an owner gives out can do.
func TestLabKeys(t *testing.T) {
	if !lab.InGuest(t, 1, adapters.Layer(t)) {
		return
	}
	for _, test := range []struct {
		name    string
		profile adapters.Profile
		// failing is a call that fails for both parts, if it is not empty.
		failing string
		dmabuf  bool
		// regions is how many regions each part takes.
		regions int
	}{
		{name: "Window", profile: adapters.Plain, regions: 1},
		{name: "WindowOnMLX5", profile: adapters.MLX5, regions: 1},
		{name: "NoWindow", profile: adapters.Plain, failing: "ibv_alloc_mw", regions: 2},
		{name: "NoBind", profile: adapters.Plain, failing: "ibv_bind_mw", regions: 2},
		{name: "DMABuf", profile: adapters.MLX5, dmabuf: true, regions: 2},
	} {
		t.Run(test.name, func(t *testing.T) {
			adapters.Use(t, test.profile)
			if test.failing != "" {
				adapters.CallOf(t, test.failing).Fail(syscall.EOPNOTSUPP, 2)
			}
			memory := Memory{buf: acrossParts(t), mapped: true, writable: true}
			contents := memory.buf
			if test.dmabuf {
				const skipped = 4096
				file := adapters.NewDMABuf(t, skipped+len(memory.buf))
				memory.dmabuf, contents = &dmabuf{fd: int(file.Fd()), offset: skipped}, file.Memory[skipped:]
			}
			k := newKeyTest(t, memory)
			require.Equal(t, 2*test.regions, k.countRegions())
			k.check(contents)
			require.NoError(t, k.pool.Close())
			require.Zero(t, k.countRegions())
		})
	}
}

// acrossParts returns memory whose middle is where two parts meet.
func acrossParts(t *testing.T) []byte {
	const flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE
	space, err := unix.Mmap(-1, 0, 3*regionSize, unix.PROT_NONE, flags)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(space)) })
	middle := 2*regionSize - int(uintptr(unsafe.Pointer(&space[0]))%regionSize)
	buf := space[middle-halfSize : middle+halfSize]
	require.NoError(t, unix.Mprotect(buf, unix.PROT_READ|unix.PROT_WRITE))
	return buf
}

// A keyTest has a pool on rxe1.
type keyTest struct {
	*testing.T
	setup  conformance.Setup
	device *device
	pool   *Pool
}

func newKeyTest(t *testing.T, memory Memory) keyTest {
	p := roce.Adapters().(verbs.Provider)
	node := New(Config{})
	t.Cleanup(func() { require.NoError(t, node.Close()) })
	// With no providers the node opens no other adapter, which would take some of the failures.
	d, err := node.devices.get(t.Context(), p, lab.RXE1.Device())
	require.NoError(t, err)
	pool, err := node.Register(memory)
	require.NoError(t, err)
	return keyTest{t, conformance.Setup{Client: p, Server: p, ListenAddr: lab.Guest(t, 1).Addr(lab.RXE1)}, d, pool}
}

func (k keyTest) countRegions() (n int) {
	for _, r := range adapters.Regions(k) {
		if r.Len == halfSize {
			n++
		}
	}
	return n
}

// extents returns what the holder of a lease of the whole pool is sent.
func (k keyTest) extents(rights verbs.Access) []extent {
	self := NewTarget(1, 1, []netip.Addr{k.setup.ListenAddr})
	l, err := NewLease(k.pool, self, rights, []verbs.Range{{Len: k.pool.Len()}})
	require.NoError(k, err)
	registered, err := k.pool.registrationOn(k.device)
	require.NoError(k, err)
	extents, err := parseExtents(l.adapterKeys(registered))
	require.NoError(k, err)
	require.Len(k, extents, 2)
	return extents
}

// try writes data to target, or reads it from there, on a new connection.
func (k keyTest) try(op verbs.Op, target remote, data []byte) error {
	cfg := conformance.Config()
	cfg.Domain = k.device.domain.Domain
	client, server := conformance.Pair(k, k.setup, cfg)
	defer client.Close()
	defer server.Close()
	local, err := cfg.Domain.Register(data, verbs.LocalWrite)
	require.NoError(k, err)
	defer func() { require.NoError(k, local.Close()) }()
	require.NoError(k, client.PostSend([]verbs.SendWR{{
		Op: op, Flags: verbs.Signaled, Segments: []verbs.Segment{local.Segment(0, len(data))},
		RemoteAddr: target.addr, RemoteKey: target.key,
	}}))
	_, err = client.Wait(make([]verbs.Completion, 1))
	return err
}

func (k keyTest) check(contents []byte) {
	reading, writing := k.extents(verbs.RemoteRead), k.extents(verbs.RemoteWrite)
	for i, reader := range reading {
		writer := writing[i]
		require.Zero(k, reader.write)
		require.Zero(k, writer.read)
		require.NotEqual(k, writer.write.key, reader.read.key)

		want, got := conformance.Pattern(i, halfSize), make([]byte, halfSize)
		require.NoError(k, k.try(verbs.OpWrite, writer.write, want))
		require.ErrorIs(k, k.try(verbs.OpWrite, reader.read, got), verbs.ErrAccess)
		require.ErrorIs(k, k.try(verbs.OpRead, writer.write, got), verbs.ErrAccess)
		require.NoError(k, k.try(verbs.OpRead, reader.read, got))
		require.True(k, bytes.Equal(want, got), "what was read")
		require.True(k, bytes.Equal(want, contents[reader.Offset:reader.End()]), "the pool")
	}
}
