package udplink

import (
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func openPort(t testing.TB, n Network) *port {
	p, err := n.Open(RandomLoopback())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, p.Close()) })
	// A fuzzer's ports last as long as it runs, so each input calls closeIfStuck itself.
	if t, ok := t.(*testing.T); ok {
		closeIfStuck(t, p)
	}
	return p.(*port)
}

// closeIfStuck closes p if the test runs for a minute, which ends a Receive that hangs.
func closeIfStuck(t *testing.T, p io.Closer) {
	stuck := time.AfterFunc(time.Minute, func() { _ = p.Close() })
	t.Cleanup(func() { stuck.Stop() })
}

// makePackets returns packets with payloads of the given sizes, end to end.
func makePackets(sizes ...int) (packets [][]byte) {
	buf := make([]byte, 0, len(sizes)*(ib.MaxMTU+ib.MaxOverhead))
	for i, size := range sizes {
		start := len(buf)
		buf = (&ib.Packet{Opcode: ib.WriteOnly, DestQP: 99, PSN: uint32(i), Payload: make([]byte, size)}).Append(buf)
		packets = append(packets, buf[start:])
	}
	return packets
}

// sendAndReceive sends packets before it reads any, and checks that all arrive. It
// returns the number of datagrams that they were read in.
func sendAndReceive(t *testing.T, from, to *port, packets [][]byte) (datagrams int) {
	t.Helper()
	require.NoError(t, from.Send(softib.Route{Addr: to.addr}, packets))
	for len(packets) > 0 {
		arrivals, err := to.Receive(true)
		require.NoError(t, err, "%d packets are missing", len(packets))
		for _, a := range arrivals {
			want := softib.Arrival{From: softib.Route{Addr: from.addr}, Packet: packets[0]}
			want.SourcePort = from.sendSockets[0].port
			require.Equal(t, want, a)
			packets = packets[1:]
		}
		datagrams += to.filled
	}
	return datagrams
}

// eachOffload runs test with offload on and off at each end. both says that it is on at both.
func eachOffload(t *testing.T, test func(t *testing.T, from, to *port, both bool)) {
	for _, sender := range []bool{true, false} {
		for _, receiver := range []bool{true, false} {
			t.Run(fmt.Sprintf("GSO=%v,GRO=%v", sender, receiver), func(t *testing.T) {
				from := openPort(t, Network{Buffer: StockBuffer, NoOffload: !sender})
				test(t, from, openPort(t, Network{Buffer: StockBuffer, NoOffload: !receiver}), sender && receiver)
			})
		}
	}
}
