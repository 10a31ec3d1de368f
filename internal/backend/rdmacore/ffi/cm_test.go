//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import (
	"net/netip"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestSockaddr(t *testing.T) {
	for given, want := range map[string]string{
		"192.0.2.1:7471":          "192.0.2.1:7471",
		"[2001:db8::1]:7471":      "[2001:db8::1]:7471",
		"[::ffff:192.0.2.1]:7471": "192.0.2.1:7471",
		"[fe80::1%7]:7471":        "[fe80::1]:7471",
	} {
		require.Equal(t, want, NewSockaddr(netip.MustParseAddrPort(given)).AddrPort().String())
	}
	sa := NewSockaddr(netip.MustParseAddrPort("[fe80::1%7]:7471"))
	require.EqualValues(t, 7, (*unix.RawSockaddrInet6)(unsafe.Pointer(sa)).Scope_id)
}
