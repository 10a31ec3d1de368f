//go:build lab && linux

package roce_test

import (
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// A byteCounter is an io.Writer that counts what it discards.
type byteCounter struct{ atomic.Int64 }

func (c *byteCounter) Write(b []byte) (int, error) {
	c.Add(int64(len(b)))
	return len(b), nil
}

// pump sends from one end to the other until they are closed, and counts what arrives.
func pump(from, to net.Conn, arrived *byteCounter) {
	go func() { _, _ = io.Copy(arrived, to) }()
	go func() {
		var err error
		for block := make([]byte, 16<<10); err == nil; {
			_, err = from.Write(block)
		}
	}()
}

// The streams to one peer share a congestion window, so twenty of them leave a TCP
// connection far more than a twentieth of a bottleneck.
func TestLabSoftwareLeavesRoomForTCP(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	link := lab.NewLink(t, lab.Shape{RoundTrip: 10 * time.Millisecond, BitsPerSecond: 10e6, Queue: 50 * time.Millisecond})
	var overRoCE, overTCP byteCounter

	s := streams(roce.Software(roce.Config{}), link.Far)
	l := s.Listener(t)
	for range 20 {
		client, server := s.Dial(t, l), conntest.Accept(t, l)
		t.Cleanup(client.Abort)
		pump(client, server, &overRoCE)
	}

	tcp, err := net.Listen("tcp", netip.AddrPortFrom(link.Far, 0).String())
	require.NoError(t, err)
	defer tcp.Close()
	dialer := net.Dialer{Control: bench.UseCongestionControl("reno")}
	client, err := dialer.Dial("tcp", tcp.Addr().String())
	require.NoError(t, err)
	defer client.Close()
	server, err := tcp.Accept()
	require.NoError(t, err)
	defer server.Close()
	pump(client, server, &overTCP)

	overRoCE.Store(0)
	time.Sleep(5 * time.Second)
	share := float64(overTCP.Load()) / float64(overTCP.Load()+overRoCE.Load())
	t.Logf("TCP carried %.0f%% of the bytes", 100*share)
	require.Greater(t, share, 0.2)
	require.Less(t, share, 0.95)
}
