package softiwarp

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An addressedConn is a wrapper that reports another peer, and gives access to its socket.
type addressedConn struct {
	net.Conn
	remote net.Addr
}

func (c addressedConn) RemoteAddr() net.Addr { return c.remote }
func (c addressedConn) Raw() net.Conn        { return c.Conn }

// A PROXY header gives the responder the initiator's own view of the addresses. If it
// concluded that there is no proxy, it would take the proxy's acks for the peer's.
func TestAWrappersAddressesDoNotRuleOutAProxy(t *testing.T) {
	c := dialRaw(t, listen(t, Config{}, verbs.ListenConfig{})).TCPConn
	require.False(t, newTCPConn(c).mayHideProxy())
	require.False(t, newTCPConn(addressedConn{c, c.RemoteAddr()}).mayHideProxy())
	require.True(t, newTCPConn(addressedConn{c, &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1), Port: 1}}).mayHideProxy())
	require.True(t, newTCPConn(struct{ net.Conn }{c}).mayHideProxy())
}
