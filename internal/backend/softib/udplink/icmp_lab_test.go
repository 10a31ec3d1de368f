//go:build lab && linux

package udplink

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestLabFirewallOnTheWayDoesNotSpeakForThePeer(t *testing.T) {
	if !lab.Isolate(t) {
		return
	}
	lab.Host.Run(t, "ip link add near up type veth peer name far && ip addr add 192.0.2.1/24 dev near")
	lab.Host.Run(t, "nft 'table ip test { chain out { type filter hook output priority 0; udp dport 4791 reject; }; }'")
	p, err := Network{}.Open(netip.MustParseAddr("192.0.2.1"))
	require.NoError(t, err)
	defer p.Close()
	closeIfStuck(t, p)

	peer := softib.Route{Addr: netip.MustParseAddr("192.0.2.2")}
	request := (&ib.Packet{Opcode: ib.UDSend, DestQP: ib.ManagementQPN}).Append(nil)
	_ = p.Send(peer, [][]byte{request}) // the firewall also makes the call fail
	var arrivals []softib.Arrival
	for len(arrivals) == 0 {
		arrivals, err = p.Receive(true)
		require.NoError(t, err)
	}
	require.Equal(t, softib.ErrPortClosed, arrivals[0].Err)
	require.False(t, p.(*port).PortClosed(peer, time.Hour))
}
