package udplink

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
)

func TestClosedPeerIsHeardAndCostsOthersNoPacket(t *testing.T) {
	eachOffload(t, func(t *testing.T, from, live *port, _ bool) {
		for _, flowLabel := range []uint32{0, 0x12345} {
			closed := softib.Route{Addr: RandomLoopback(), FlowLabel: flowLabel}
			require.False(t, from.PortClosed(closed, time.Hour))
			for range 3 {
				require.NoError(t, from.Send(closed, makePackets(100, 200, 300, 300)))
				sendAndReceive(t, from, live, makePackets(100, 200))
			}
			require.Eventually(t, func() bool { return from.PortClosed(closed, time.Hour) }, time.Minute, time.Millisecond)
			require.False(t, from.PortClosed(closed, 0), "the news is older than that")
			require.False(t, from.PortClosed(softib.Route{Addr: live.addr}, time.Hour))
		}
	})
}
