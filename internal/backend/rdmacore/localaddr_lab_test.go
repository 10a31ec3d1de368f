//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestLabFindLocalFault(t *testing.T) {
	if !lab.Isolate(t) {
		return
	}
	lab.Host.Run(t, "ip link set lo up mtu 1500")
	info := func(local string, mtu int) *verbs.Info {
		return &verbs.Info{Path: provider.Path{
			Provider: New(RoCE, nil), Interface: "lo", Local: netip.MustParseAddr(local), MTU: qos.Figure[int]{Value: mtu},
		}}
	}
	sound, removed := info("127.0.0.1", 1024), info("198.18.0.1", 1024)
	require.NoError(t, findLocalFault(errFlushed, sound))
	require.NoError(t, findLocalFault(errPeerClosed, removed), "the peer's own reason stands")
	require.EqualError(t, findLocalFault(verbs.ErrPeerLost, removed), "peer lost: the local address 198.18.0.1 was removed")
	require.ErrorContains(t, findLocalFault(errFlushed, info("127.0.0.1", 4096)), "MTU is 4096, and lo carries only 1024")

	restore := lab.LeaveDescriptors(t, 0)
	unknown := findLocalFault(errFlushed, removed)
	restore()
	require.NoError(t, unknown, "it could not look")

	lab.Host.Run(t, "ip link set lo down")
	lab.DenyNetlink(t)
	require.ErrorContains(t, findLocalFault(errFlushed, sound), "the local interface lo went down")
}
