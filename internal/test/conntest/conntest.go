// Package conntest checks the promises of package conn's streams, on whatever
// providers it is given.
package conntest

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/provider"
)

// waitLimit bounds every wait. It is generous, for emulated machines.
const waitLimit = 50 * time.Second

// A Setup says how to listen, and how to dial that listener.
type Setup struct {
	Network string
	// Address is listened on. Its port is usually 0.
	Address string
	Listen  conn.ListenConfig
	Dialer  conn.Dialer
	// ServerPicksDepths means that the listener's driver negotiates read depths by itself,
	// and does not report those of a request, as irdma does on iWARP.
	ServerPicksDepths bool
	// Relay, if not nil, returns the address to dial in place of a listener's. Another process
	// can then stand between the two ends, and so be the peer of each.
	Relay func(listener net.Addr) string
}

func (s Setup) addressOf(l net.Listener) string {
	if s.Relay != nil {
		return s.Relay(l.Addr())
	}
	return l.Addr().String()
}

// Listener listens as s says, until the test ends.
func (s Setup) Listener(tb testing.TB) *conn.Listener {
	tb.Helper()
	l, err := s.Listen.Listen(context.Background(), s.Network, s.Address)
	require.NoError(tb, err)
	tb.Cleanup(func() { l.Close() })
	return l.(*conn.Listener)
}

// Dial connects to l, until the test ends.
func (s Setup) Dial(tb testing.TB, l net.Listener) *conn.Conn {
	tb.Helper()
	c, err := s.Dialer.Dial(s.Network, s.addressOf(l))
	require.NoError(tb, err)
	tb.Cleanup(func() { c.Close() })
	return c.(*conn.Conn)
}

// Accept returns l's next connection, which lasts until the test ends.
func Accept(tb testing.TB, l *conn.Listener) *conn.Conn {
	tb.Helper()
	require.NoError(tb, l.SetDeadline(time.Now().Add(waitLimit)))
	c, err := l.Accept()
	require.NoError(tb, err)
	require.NoError(tb, l.SetDeadline(time.Time{}))
	tb.Cleanup(func() { c.Close() })
	return c.(*conn.Conn)
}

// Pair returns the two ends of a new connection.
func (s Setup) Pair(tb testing.TB) (client, server *conn.Conn) {
	tb.Helper()
	l := s.Listener(tb)
	return s.Dial(tb, l), Accept(tb, l)
}

// WithoutSharedMemory returns the system's other providers. A dialer on "rdma" that has them
// reaches its own host as it would another.
func WithoutSharedMemory() []provider.Provider {
	return slices.DeleteFunc(conn.SystemProviders(), func(p provider.Provider) bool { return p.Network() == "shm" })
}

// Loopback returns an address of this host that is unlikely to be another test's.
func Loopback() netip.Addr { return udplink.RandomLoopback() }

// Bytes returns n bytes that depend on seed and have no period.
func Bytes(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b) // it never fails
	return b
}

// Run runs all the checks, each on a Setup of its own.
func Run(t *testing.T, setup func(*testing.T) Setup) {
	t.Run("nettest", func(t *testing.T) { Nettest(t, setup(t)) })
	for _, check := range checks {
		t.Run(check.name, func(t *testing.T) { check.run(t, setup(t)) })
	}
}

// RunRelayed is Run for a Setup with a Relay. It leaves out the checks that dial directly.
func RunRelayed(t *testing.T, s Setup) {
	t.Run("nettest", func(t *testing.T) { Nettest(t, s) })
	direct := []string{"Addresses", "WriteAfterPeerClose", "Refused", "HTTP", "HTTPS", "HTTP2"}
	for _, check := range checks {
		if !slices.Contains(direct, check.name) {
			t.Run(check.name, func(t *testing.T) { check.run(t, s) })
		}
	}
}

// Nettest runs nettest.TestConn.
func Nettest(t *testing.T, s Setup) {
	l := s.Listener(t)
	nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
		if c1, err = s.Dialer.Dial(s.Network, s.addressOf(l)); err != nil {
			return nil, nil, nil, err
		}
		if c2, err = l.Accept(); err != nil {
			c1.Close()
			return nil, nil, nil, err
		}
		return c1, c2, func() { c1.Close(); c2.Close() }, nil
	})
}

var checks = []struct {
	name string
	run  func(*testing.T, Setup)
}{
	{"Addresses", checkAddresses},
	{"ServerSpeaksFirst", checkServerSpeaksFirst},
	{"HalfClose", checkHalfClose},
	{"BothWays", checkBothWays},
	{"AbsorbsBeforeAccept", checkAbsorbs},
	{"CloseDelivers", checkCloseDelivers},
	{"BothClose", checkBothClose},
	{"WriteAfterPeerClose", checkWriteAfterPeerClose},
	{"Closed", checkClosed},
	{"Copy", checkCopy},
	{"WriteBuffers", checkWriteBuffers},
	{"ConcurrentWrites", checkConcurrentWrites},
	{"CloseRead", checkCloseRead},
	{"SocketOptions", checkSocketOptions},
	{"FileCopy", checkFileCopy},
	{"RawConn", checkRawConn},
	{"Ping", checkPing},
	{"Refused", checkRefused},
	{"HTTP", checkHTTP},
	{"HTTPS", checkHTTPS},
	{"HTTP2", checkHTTP2},
}
