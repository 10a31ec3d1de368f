//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func isOpen(name string) bool {
	return slices.ContainsFunc(listOpenDevices(), func(d *device) bool { return d.name == name })
}

func awaitDeviceClosed(t *testing.T, rail lab.Rail) {
	require.Eventually(t, func() bool { return !isOpen(rail.Device()) }, lab.Patience, 10*time.Millisecond)
}

// blockFirstCall makes the next call of a C function wait until release is called.
func blockFirstCall(t *testing.T, function string) (entered <-chan struct{}, release func()) {
	waiting, released := make(chan struct{}), make(chan struct{})
	first := make(chan struct{}, 1)
	first <- struct{}{}
	intercept(t, ffi.Symbol(function), func(_ [3]uintptr, call func() uintptr) uintptr {
		select {
		case <-first:
			close(waiting)
			<-released
		default:
		}
		return call()
	})
	release = sync.OnceFunc(func() { close(released) })
	t.Cleanup(release)
	return waiting, release
}

func TestLabDeviceOpening(t *testing.T) {
	if !lab.InGuest(t, 1) {
		return
	}
	slow := ownAddress(t, lab.RXE2)
	path, err := slow.Client.Route(t.Context(), verbs.Query{Remote: netip.AddrPortFrom(slow.ListenAddr, 1)})
	require.NoError(t, err)
	newQP := func(timeout time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		qp, err := slow.Client.NewQP(ctx, path, conformance.Config())
		if err != nil {
			return err
		}
		return qp.Close()
	}

	t.Run("SlowOpen", func(t *testing.T) {
		entered, release := blockFirstCall(t, "ibv_open_device")
		require.ErrorIs(t, newQP(100*time.Millisecond), context.DeadlineExceeded)
		<-entered
		streamPair(t, lab.RXE1)
		release()
		require.NoError(t, newQP(lab.Patience))
	})
	awaitDeviceClosed(t, lab.RXE1)
	awaitDeviceClosed(t, lab.RXE2)

	t.Run("SlowClose", func(t *testing.T) {
		port, _, err := New(RoCE, nil).listenPort(slow.ListenAddr)
		require.NoError(t, err)
		d, err := acquireDevice(port, slow.ListenAddr)
		require.NoError(t, err)
		entered, release := blockFirstCall(t, "rdma_destroy_id")
		d.release()
		<-entered
		require.ErrorIs(t, newQP(100*time.Millisecond), context.DeadlineExceeded)
		streamPair(t, lab.RXE1)
		release()
		require.NoError(t, newQP(lab.Patience))
	})
	awaitDeviceClosed(t, lab.RXE1)
	awaitDeviceClosed(t, lab.RXE2)

	t.Run("SlowRejection", func(t *testing.T) {
		s := ownAddress(t, lab.RXE1)
		l, err := s.Server.Listen(netip.AddrPortFrom(s.ListenAddr, 0), verbs.ListenConfig{Backlog: 1})
		require.NoError(t, err)
		defer l.Close()
		path, err := s.Client.Route(t.Context(), verbs.Query{Remote: l.Addr()})
		require.NoError(t, err)
		entered, release := blockFirstCall(t, "rdma_reject")
		defer release()
		for range 2 { // the second finds the backlog full
			qp, err := s.Client.NewQP(t.Context(), path, conformance.Config())
			require.NoError(t, err)
			go func() {
				defer qp.Close()
				_, _ = qp.Connect(t.Context(), verbs.Params{}) // nobody accepts it
			}()
		}
		<-entered
		streamPair(t, lab.RXE1)
	})
	awaitDeviceClosed(t, lab.RXE1)

	t.Run("AnAdapterStaysOpenUntilItIsRemoved", func(t *testing.T) {
		t.Run("Use", func(t *testing.T) { openDevice(t, lab.RXE2).quirks.contextBlocksRemoval = false })
		time.Sleep(3 * idleTimeout)
		require.True(t, isOpen(lab.RXE2.Device()))
		lab.Guest(t, 1).RemoveDevice(t, lab.RXE2)
		awaitDeviceClosed(t, lab.RXE2)
	})

	t.Run("PortHeldOnAllAddresses", func(t *testing.T) {
		holder, err := openDevice(t, lab.RXE1).newID(ffi.PortSpaceTCP)
		require.NoError(t, err)
		defer holder.destroy()
		port := lab.Port(t)
		require.Zero(t, ffi.BindAddr(holder.raw, ffi.NewSockaddr(netip.AddrPortFrom(netip.IPv4Unspecified(), port))))
		s := ownAddress(t, lab.RXE1)
		_, err = s.Server.Listen(netip.AddrPortFrom(s.ListenAddr, port), verbs.ListenConfig{})
		require.ErrorIs(t, err, syscall.EADDRINUSE)
		require.ErrorContains(t, err, "on all addresses")
	})

	// This is what librdmacm does when the kernel reports a node GUID of 0.
	t.Run("NoNodeGUID", func(t *testing.T) {
		openDevice(t, lab.RXE1)
		intercept(t, ffi.Symbol("rdma_bind_addr"), func(args [3]uintptr, call func() uintptr) uintptr {
			defer func() { ffi.At[ffi.CMID](args[0]).Verbs = nil }()
			return call()
		})
		s := ownAddress(t, lab.RXE1)
		_, err := s.Server.Listen(netip.AddrPortFrom(s.ListenAddr, 0), verbs.ListenConfig{})
		require.ErrorIs(t, err, verbs.ErrNoDevice)
		require.ErrorContains(t, err, "set the virtual function's GUID or MAC address")
	})
}
