//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package conn_test

import (
	"context"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
)

func TestLabMemoryOnAdapters(t *testing.T) {
	if !lab.InGuest(t, 1, adapters.Layer(t)) {
		return
	}
	for _, check := range []struct {
		name    string
		profile adapters.Profile
		run     func(endpointTest)
	}{
		{"ReadSinks", adapters.CXGB4, checkReadSinks},
		{"RevokedKey", adapters.MLX5, checkRevokedKeyStaysDead},
		{"BlockedRegistration", adapters.Plain, checkBlockedRegistration},
		{"RefusedRegistration", adapters.Plain, checkRefusedRegistration},
		{"RemovedDevice", adapters.Plain, checkDomainOfARemovedDevice},
		{"OpenedDomains", adapters.Plain, checkDomainsOfSeveralDevices},
	} {
		t.Run(check.name, func(t *testing.T) {
			adapters.Use(t, check.profile)
			b := labBackend{name: check.profile.Name, rail: check.profile.Rail, backend: provider.Adapter}
			s := b.setup(netip.AddrPortFrom(lab.Guest(t, 1).Addr(b.rail), 0))
			s.Dialer.FailureTimeout, s.Listen.FailureTimeout = time.Minute, time.Minute
			check.run(newEndpointTest(t, s))
		})
	}
}

// checkRevokedKeyStaysDead exposes the same memory twice. mlx5 would give both exposures one
// key, and rxe beneath the profile does not, so the peer is given the new key here.
func checkRevokedKeyStaysDead(t endpointTest) {
	client, server := t.pair()
	memory := make([]byte, 10_000)[1:]
	first := t.expose(server, memory, conn.RemoteWrite)
	require.NoError(t, first.Revoke())
	second := t.expose(server, memory, conn.RemoteWrite)
	want := conntest.Bytes(1, len(memory))
	require.NoError(t, client.Write(t.ctx, second.Remote(), want))

	stale := conn.Remote{Addr: first.Remote().Addr, Key: second.Remote().Key}
	require.ErrorIs(t, client.Write(t.ctx, stale, []byte("stale")), conn.ErrAccess)
	t.requireSame(want, memory)
}

// checkBlockedRegistration blocks more registrations than may be in the library at once.
func checkBlockedRegistration(t endpointTest) {
	const waiting, limit = 16, 15 * time.Second
	writer, reader := t.Pair(t.T)
	ep, _ := t.pair()
	register := adapters.CallOf(t, "ibv_reg_mr")
	release := register.Block()
	began := time.Now()
	var blocked errgroup.Group
	for range waiting {
		blocked.Go(func() error { return ep.Send(t.ctx, make([]byte, 10_000)) })
	}
	register.AwaitWaiting(4)

	data := conntest.Bytes(1, 128<<10)
	go writer.Write(data) //nolint:errcheck // the reader would fail
	got := make([]byte, len(data))
	_, err := io.ReadFull(reader, got)
	require.NoError(t, err)
	t.requireSame(data, got)
	require.NoError(t, reader.SetReadDeadline(time.Now().Add(10*time.Millisecond)))
	_, err = reader.Read(got)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	ctx, cancel := context.WithTimeout(t.ctx, 10*time.Millisecond)
	defer cancel()
	_, err = ep.Receive(ctx, got)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.NotZero(t, conn.ReadProcessStats())

	require.NoError(t, writer.Close())
	reader.Abort()
	require.NoError(t, ep.Close())
	require.Less(t, time.Since(began), limit, "something waited for the layer to give up")
	release()
	require.ErrorIs(t, blocked.Wait(), net.ErrClosed)
}

func checkRefusedRegistration(t endpointTest) {
	ep, _ := t.pair()
	huge, err := unix.Mmap(-1, 0, 1100<<20, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	defer unix.Munmap(huge) //nolint:errcheck // it is mapped
	// rxe itself answers this way, but takes seconds and makes the kernel print a warning.
	adapters.CallOf(t, "ibv_reg_mr").Fail(unix.ENOMEM, 1)
	_, err = ep.Expose(huge, conn.RemoteRead)
	require.ErrorContains(t, err, "a region on rxe1 of 1153433600 bytes is over the limit of 1073741824")
	require.NotErrorIs(t, err, conn.ErrNoQueuePairs)

	for errno, want := range map[unix.Errno]string{
		unix.ENOMEM:     "rxe1 cannot register 100 bytes: memory or the device's keys ran out",
		unix.EINVAL:     "rxe1 cannot register 100 bytes: that is more than one region holds",
		unix.EOVERFLOW:  "no further memory region of 100 bytes",
		unix.EAGAIN:     "rdma.max",
		unix.EOPNOTSUPP: "cannot pin this kind of memory",
		unix.EFAULT:     "a writable mapping of a file",
	} {
		adapters.CallOf(t, "ibv_reg_mr").Fail(errno, 1)
		_, err = ep.Expose(make([]byte, 100), conn.RemoteWrite)
		require.ErrorContains(t, err, want)
	}
	for _, errno := range []unix.Errno{unix.EINVAL, unix.EOVERFLOW, unix.ENOMEM} {
		adapters.CallOf(t, "ibv_alloc_pd").Fail(errno, 1000)
		_, err = t.Dialer.DialEndpoint(t.ctx, t.Network, ep.RemoteAddr().String(), conn.EndpointConfig{})
		require.ErrorIs(t, err, conn.ErrNoQueuePairs)
		require.ErrorContains(t, err, "no further protection domain")
	}
}

func checkDomainOfARemovedDevice(t endpointTest) {
	ep, _ := t.pair()
	domain, err := ep.ShareDomain()
	require.NoError(t, err)
	defer domain.Close()
	lab.Guest(t, 1).RemoveDevice(t, lab.RXE1)()

	_, err = domain.Alloc(1)
	require.ErrorIs(t, err, conn.ErrDeviceRemoved)
	_, err = t.Dialer.DialEndpoint(t.ctx, t.Network, t.listen().Addr().String(), conn.EndpointConfig{Domain: domain})
	require.ErrorContains(t, err, "the protection domain ended when rxe1 was removed")
	require.ErrorIs(t, err, conn.ErrDeviceRemoved)
	require.ErrorIs(t, err, conn.ErrForeignDomain, "which is how programs have learnt of it")
}

// checkDomainsOfSeveralDevices opens domains by name, and removes the devices while those are open.
func checkDomainsOfSeveralDevices(t endpointTest) {
	guest := lab.Guest(t, 1)
	_, err := conn.OpenDomain(t.ctx, labRXE.adapters(), lab.SIW.Device())
	require.ErrorIs(t, err, conn.ErrNoDevice)

	req, outcome := t.dial(t.listen(), conn.EndpointConfig{})
	require.Equal(t, lab.RXE1.Device(), req.Device)
	_, err = req.Accept(t.ctx, conn.EndpointConfig{Domain: t.openDomain(req.Provider, lab.RXE2.Device())})
	require.ErrorIs(t, err, conn.ErrForeignDomain)
	_, err = outcome()
	require.Error(t, err)

	for _, b := range labDevices {
		domain := t.openDomain(b.adapters(), b.rail.Device())
		pinned := processStatus(t, "VmPin")
		_, err = domain.Expose(make([]byte, 1<<20), conn.RemoteRead)
		require.NoError(t, err)
		restore := guest.RemoveDevice(t, b.rail)
		require.LessOrEqual(t, processStatus(t, "VmPin"), pinned)
		_, err = conn.OpenDomain(t.ctx, b.adapters(), b.rail.Device())
		require.ErrorIs(t, err, conn.ErrNoDevice)
		restore()

		_, err = domain.Alloc(1)
		require.ErrorIs(t, err, conn.ErrDeviceRemoved)
		require.NoError(t, domain.Close())
		_, err = t.openDomain(b.adapters(), b.rail.Device()).Alloc(1)
		require.NoError(t, err)
	}
}
