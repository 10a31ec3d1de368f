//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// TestLabWhatIsMissing takes each prerequisite away in turn, in a mount namespace.
func TestLabWhatIsMissing(t *testing.T) {
	guest := lab.Guest(t, 1)
	if !guest.Enter(t) {
		return
	}
	if lab.Role() == "listener" {
		_, err := New(RoCE, nil).Listen(netip.AddrPortFrom(guest.Addr(lab.RXE1), 0), verbs.ListenConfig{})
		require.ErrorIs(t, err, verbs.ErrNoDevice)
		fmt.Println(err)
		fmt.Println("unusable:", isUnusable(t, guest.Addr(lab.RXE1)), isUnusable(t, netip.MustParseAddr("127.0.0.1")))
		return
	}
	const hideLibrary = "mount --bind /dev/null /usr/lib/x86_64-linux-gnu/"
	for hide, want := range map[string]string{
		hideLibrary + ffi.CMLibrary:                 "cannot load librdmacm.so.1 .* install librdmacm1",
		hideLibrary + ffi.VerbsLibrary:              "cannot load libibverbs.so.1 .* install libibverbs1",
		"mount -t tmpfs none /etc/libibverbs.d":     "no driver for rxe1; install ibverbs-providers",
		"mount -t tmpfs none /dev/infiniband":       "/dev/infiniband/rdma_cm is missing",
		"mount -t tmpfs none /sys/class/infiniband": "this host has none",
	} {
		line := fmt.Sprintf("%s && LAB_DIR=%s LAB_ROLE=listener %s -test.run '^%s$'",
			hide, os.Getenv("LAB_DIR"), os.Args[0], t.Name())
		out := guest.Run(t, "unshare --mount bash -c %s", lab.Quote(line))
		require.Regexp(t, want, out)
		require.Contains(t, out, fmt.Sprint("unusable: ", want != "this host has none", false), hide)
	}
	_, err := New(InfiniBand, nil).Devices()
	require.ErrorContains(t, err, "this host has no InfiniBand port, only rxe1 (RoCE), rxe2 (RoCE), siw3 (iWARP)")
}

// isUnusable reports whether a dial to addr fails in the way that makes software a fallback.
func isUnusable(t *testing.T, addr netip.Addr) bool {
	t.Helper()
	p := New(RoCE, nil)
	path, err := p.Route(t.Context(), verbs.Query{Remote: netip.AddrPortFrom(addr, 7471)})
	if err == nil {
		_, err = p.acquireDeviceFor(t.Context(), path)
	}
	require.ErrorIs(t, err, verbs.ErrNoDevice)
	return errors.Is(err, verbs.ErrUnusable)
}
