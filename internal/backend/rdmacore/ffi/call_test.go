//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"
)

// useLibc gives lib the functions that it takes from the C library, and restores all of
// lib when the test ends.
func useLibc(t *testing.T) {
	original := lib
	t.Cleanup(func() { lib = original })
	lib.errnoLocation = function(libc(t, "__errno_location"))
	lib.unsetenv = function(libc(t, "unsetenv"))
}

func TestAFailureDoesNotReportAnEarlierErrno(t *testing.T) {
	useLibc(t)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	require.Equal(t, syscall.EBADF, function(libc(t, "close")).callErrno(^uintptr(0)))
	_, errno := function(libc(t, "abs")).create(0)
	require.Equal(t, syscall.EINVAL, errno)
}

func TestOpeningADeviceTurnsMLX5sLocksOn(t *testing.T) {
	useLibc(t)
	t.Setenv("MLX5_SINGLE_THREADED", "1")
	name := []byte("MLX5_SINGLE_THREADED\x00")
	isSet := func() bool {
		value, _ := function(libc(t, "getenv")).callWithErrno(uintptr(unsafe.Pointer(&name[0])))
		return value != 0
	}
	require.True(t, isSet())
	lib.getDeviceList = function(purego.NewCallback(func() uintptr { return 0 }))
	_, _ = OpenDevice("mlx5_0")
	require.False(t, isSet())
	require.Equal(t, "1", os.Getenv("MLX5_SINGLE_THREADED"))
}

// Each kind of slow call fills its slots in turn, and stays in them.
func TestSlowCallsDoNotHoldUpOthers(t *testing.T) {
	useLibc(t)
	var wg sync.WaitGroup
	defer wg.Wait()
	finish := make(chan struct{})
	defer close(finish)
	var inside atomic.Int32
	slow := function(purego.NewCallback(func() uintptr {
		inside.Add(1)
		<-finish
		return 0
	}))
	quick := function(purego.NewCallback(func() uintptr { return 0 }))
	lib.regMR, lib.modifyQP, lib.createQP = slow, slow, slow
	lib.destroyQP, lib.reject, lib.destroyID = quick, quick, quick
	fill := func(slots Limiter, call func()) {
		want := inside.Load() + int32(cap(slots))
		for range 100 {
			wg.Go(call)
		}
		require.Eventually(t, func() bool { return inside.Load() == want }, 20*time.Second, time.Millisecond)
	}
	requireReturns := func(call func()) {
		var returned atomic.Bool
		wg.Go(func() {
			call()
			returned.Store(true)
		})
		require.Eventually(t, returned.Load, 20*time.Second, time.Millisecond)
	}
	fill(memoryCalls, func() { _, _ = RegMR(0, 0, 0, 0) })
	fill(lookupCalls, func() { _ = ModifyQP(nil, nil, MaskAddress) })
	requireReturns(func() { DestroyQP(nil) })
	fill(objectCalls, func() { _, _ = CreateQP(0, nil) })
	requireReturns(func() { Reject(nil, nil) })
	requireReturns(func() { DestroyID(nil) })
}
