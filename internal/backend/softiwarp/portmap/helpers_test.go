package portmap

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const testTimeout = time.Minute

var loopback = netip.MustParseAddr("127.0.0.1")

// A peer is a UDP socket on loopback that a test speaks through.
type peer struct {
	*net.UDPConn
	t *testing.T
}

// newPeer binds the given port, or any if that is zero. Like iwpmd, it shares it with nobody.
func newPeer(t *testing.T, port uint16) peer {
	t.Helper()
	c, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(loopback, port)))
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(testTimeout)))
	return peer{c, t}
}

func (p peer) addr() netip.AddrPort { return p.LocalAddr().(*net.UDPAddr).AddrPort() }

func (p peer) send(b []byte, to netip.AddrPort) {
	p.t.Helper()
	_, err := p.WriteToUDPAddrPort(b, to)
	require.NoError(p.t, err)
}

func (p peer) receive() (iwpm.Message, netip.AddrPort) {
	p.t.Helper()
	buf := make([]byte, 100)
	n, from, err := p.ReadFromUDPAddrPort(buf)
	require.NoError(p.t, err)
	m, err := iwpm.Parse(buf[:n])
	require.NoError(p.t, err)
	return m, from
}

// requireNothingQueued checks that a datagram which p sends to itself is the next to arrive.
func (p peer) requireNothingQueued() {
	p.t.Helper()
	p.send(requestFor(1, 0).Append(nil), p.addr())
	_, from := p.receive()
	require.Equal(p.t, p.addr(), from)
}

func requestFor(port uint16, handle uint64) iwpm.Message {
	return iwpm.Message{Handle: handle, Listener: netip.AddrPortFrom(loopback, port), Dialer: netip.AddrPortFrom(loopback, 9)}
}
