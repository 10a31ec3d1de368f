//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import (
	"testing"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"
)

// libc returns the address of a function in the C library.
func libc(t *testing.T, name string) uintptr {
	address, err := purego.Dlsym(purego.RTLD_DEFAULT, name)
	require.NoError(t, err)
	return address
}

// compared is not on a stack, which could move.
var compared = [2][4]byte{{1, 2, 3, 4}, {1, 2, 3, 5}}

// TestHotCall uses memcmp, whose result depends on all three arguments and has a sign.
func TestHotCall(t *testing.T) {
	low, high := AddressOf(&compared[0]), AddressOf(&compared[1])
	for _, call := range []func(*HotCall) int32{(*HotCall).Call, (*HotCall).CallViaScheduler} {
		h := &HotCall{Func: libc(t, "memcmp"), Args: [3]uintptr{low, high, 3}}
		require.Zero(t, call(h))
		h.Args = [3]uintptr{low, high, 4}
		require.Negative(t, call(h))
		h.Args = [3]uintptr{high, low, 4}
		require.Positive(t, call(h))
		require.EqualValues(t, 3, h.Count)
	}
}
