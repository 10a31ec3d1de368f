package udplink

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

func behind(adapter Adapter) Network {
	return Network{AdapterOf: func(string, netip.Addr) Adapter { return adapter }}
}

func TestAdapterThatTakesThePort(t *testing.T) {
	p := openPort(t, behind(Adapter{Name: "mlx5_0", TakesPort: true}))
	resolve := func(remote string) error {
		_, err := p.Resolve(t.Context(), provider.Path{Remote: netip.MustParseAddrPort(remote)}, 0)
		return err
	}
	err := resolve("192.0.2.77:7471")
	require.ErrorIs(t, err, verbs.ErrNoDevice)
	require.ErrorContains(t, err, "mlx5_0 takes UDP port 4791")
	require.NoError(t, resolve("127.0.0.1:7471"), "a peer on this host")
}

func TestAdapterIsSuspectedUntilAPacketArrives(t *testing.T) {
	p, peer := openPort(t, behind(Adapter{Name: "bnxt_re0"})), openPort(t, behind(Adapter{}))
	require.ErrorContains(t, p.Diagnose(softib.Route{Addr: peer.addr}, time.Second), "bnxt_re0")
	require.NoError(t, peer.Diagnose(softib.Route{Addr: p.addr}, time.Second))
	sendAndReceive(t, peer, p, makePackets(0))
	require.NoError(t, p.Diagnose(softib.Route{Addr: peer.addr}, time.Second))
}
