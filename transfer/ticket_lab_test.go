//go:build lab && linux

package transfer_test

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/transfer"
)

func TestLabATicketBeginsWithTheDefaultRoute(t *testing.T) {
	if !lab.Isolate(t) {
		return
	}
	lab.Host.Run(t, `for n in $(seq 10); do
		ip link add a$n type veth peer name b$n; ip addr add 198.19.$n.2/24 dev a$n; ip link set a$n up; ip link set b$n up
	done; ip route add default via 198.19.10.1`)
	node, err := transfer.Listen(t.Context(), "rdma", ":0", transfer.Config{})
	require.NoError(t, err)
	defer node.Close()
	lease, err := newPool(t, node, 1).Lease(conn.RemoteRead, transfer.Range{Len: 1})
	require.NoError(t, err)
	require.Equal(t, "198.19.10.2", lease.Ticket().Addr().(*net.TCPAddr).IP.String())
}
