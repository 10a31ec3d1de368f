//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package umad

import (
	"fmt"
	"net"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab/ibfabric"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

func TestLabLayoutMatchesTheHeader(t *testing.T) {
	source := "#include <stddef.h>\n#include <infiniband/umad.h>\n"
	for expression, want := range map[string]uintptr{
		"offsetof(ib_user_mad_t, status)":           statusOffset,
		"offsetof(ib_user_mad_t, addr.lid)":         lidOffset,
		"offsetof(ib_user_mad_t, addr.grh_present)": hasGRHOffset,
		"offsetof(ib_user_mad_t, addr.hop_limit)":   hopLimitOffset,
		"offsetof(ib_user_mad_t, addr.gid)":         gidOffset,
	} {
		source += fmt.Sprintf("_Static_assert(%s == %d, %[1]q);\n", expression, want)
	}
	cmd := exec.Command("cc", "-fsyntax-only", "-xc", "-")
	cmd.Stdin = strings.NewReader(source)
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func TestLabPort(t *testing.T) {
	ibfabric.Run(t, "h1", func(t *testing.T) {
		info, err := Stat(ibfabric.Device, 1)
		require.NoError(t, err)
		require.True(t, info.Active && info.Owns(info.LID+3) && !info.Owns(info.LID+4))
		_, err = Open(ibfabric.Device, 2)
		require.ErrorIs(t, err, ErrUnavailable)

		p, err := Open(ibfabric.Device, 1)
		require.NoError(t, err)
		query := samad.Message{
			Method: samad.Get, TID: 1, Attribute: samad.AttrNode, Mask: samad.NodeLID,
			Data: samad.Encode(samad.NodeRecord{LID: info.LID}),
		}.Marshal()
		require.NoError(t, p.Send(query))
		b, err := p.Receive()
		require.NoError(t, err)
		node, err := samad.Decode[samad.NodeRecord](b[samad.HeaderLen:])
		require.NoError(t, err)
		require.Equal(t, "h1", node.Description)

		require.NoError(t, p.Send(query))
		require.NoError(t, p.Close())
		require.Zero(t, p.outstanding.Load(), "Close waits for the response")
		require.ErrorIs(t, p.Send(query), net.ErrClosed)
		_, err = p.Receive()
		require.ErrorIs(t, err, net.ErrClosed)
	})
}
