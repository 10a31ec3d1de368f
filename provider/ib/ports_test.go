package ib

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/umad"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa/responder"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

var twoPorts = []provider.Device{{Name: "mlx5_0", Port: 1}, {Name: "mlx5_0", Port: 2}}

func TestPathsToPort(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		h.stat = func(_ string, port int) (umad.PortInfo, error) { return umad.PortInfo{LID: 4, Active: port == 1}, nil }
		for _, to := range []verbs.PortAddr{{LID: 8}, {LID: 9}, {GID: there}} {
			paths, err := h.PathsToPort(t.Context(), twoPorts, to, qos.Bulk)
			require.NoError(t, err)
			require.Len(t, paths, 4)
			assert.Equal(t, there, paths[0].InfiniBand.DestinationGID)
			assert.Equal(t, qos.Bulk.QoSClass(), paths[0].InfiniBand.QoSClass)
			assert.Contains(t, paths[3].Notes, "no path is listed from port 2 of mlx5_0: peer unreachable: the port is down")
		}
		for _, to := range []verbs.PortAddr{{LID: 10}, {GID: netip.MustParseAddr("fe80::9")}} {
			_, err := h.PathsToPort(t.Context(), twoPorts, to, qos.DefaultClass)
			require.ErrorIs(t, err, verbs.ErrUnreachable)
			require.ErrorContains(t, err, "no path to "+to.String())
		}
	})
}

// An otherSubnet has the LIDs of host's, on other ports.
type otherSubnet struct{ *host }

func (o otherSubnet) Ports() []responder.Port {
	ports := o.host.Ports()
	ports[0].GID, ports[1].GID = netip.MustParseAddr("fec0::1"), netip.MustParseAddr("fec0::2")
	return ports
}

func TestLIDInTwoSubnetsIsRefused(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		var queue *sa.Queue
		other := responder.New(otherSubnet{h}, func(_ uint16, mad []byte) { queue.Deliver(mad) })
		queue = sa.NewQueue(func(mad []byte) error {
			other.Handle(4, mad)
			return nil
		})
		open := h.open
		h.open = func(device string, port int) (sa.Transport, error) {
			if port == 2 {
				return queue, nil
			}
			return open(device, port)
		}
		_, err := h.PathsToPort(t.Context(), twoPorts, verbs.PortAddr{LID: 8}, qos.DefaultClass)
		require.ErrorContains(t, err, "LID 8 is GID fe80::2 in one subnet of this host and GID fec0::2 in another")
	})
}
