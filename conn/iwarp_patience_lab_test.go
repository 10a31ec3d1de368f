//go:build lab && linux

package conn_test

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// dropConnection drops the packets of c, which is the end that dialed.
func dropConnection(link *lab.Link, c net.Conn) (restore func()) {
	local := netip.MustParseAddrPort(c.LocalAddr().String())
	return link.Drop(func(p lab.Packet) bool { return p.From == local || p.To == local })
}

// TestLabIWARPSharesEvidence silences some connections to a peer, and then all.
func TestLabIWARPSharesEvidence(t *testing.T) {
	t.Parallel()
	// With the second timeout, TCP's keepalive probes idle connections.
	for _, timeout := range []time.Duration{time.Second, 5 * time.Second} {
		t.Run(timeout.String(), func(t *testing.T) {
			t.Parallel()
			if !lab.Isolate(t) {
				return
			}
			link := lab.NewLink(t, lab.Shape{RoundTrip: 20 * time.Millisecond})
			s := iwarpWithTimeout(timeout)
			s.Address = netip.AddrPortFrom(link.Far, 0).String()
			l := s.Listener(t)
			endings := map[string]<-chan ending{}
			open := func(name string) *conn.Conn {
				client := s.Dial(t, l)
				endings[name+" dialer"] = untilItFails(readAll(client))
				endings[name+" listener"] = untilItFails(readAll(conntest.Accept(t, l)))
				return client
			}
			idle, busy := open("idle"), open("busy")
			open("heard")
			time.Sleep(timeout / 8)
			restoreIdle, restoreBusy := dropConnection(link, idle), dropConnection(link, busy)
			_, err := busy.Write(make([]byte, 1000))
			require.NoError(t, err)
			time.Sleep(timeout * 5 / 4)
			restoreIdle()
			restoreBusy()
			_, err = busy.Ping(t.Context())
			require.NoError(t, err)
			requireAlive(t, endings)

			link.Cut()
			cut := time.Now()
			for what, ended := range endings {
				requireLostInTime(t, what, <-ended, cut, timeout)
			}
		})
	}
}

// readAll returns work for untilItFails that discards c's input.
func readAll(c net.Conn) func() error {
	buf := make([]byte, 4096)
	return func() error {
		_, err := c.Read(buf)
		return err
	}
}

// TestLabIWARPStalledConnection checks that a connection ends if it alone gets nothing
// through, also if only its long packets are lost.
func TestLabIWARPStalledConnection(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	const timeout = time.Second
	link := lab.NewLink(t, lab.Shape{RoundTrip: 2 * time.Millisecond})
	s := iwarpWithTimeout(timeout)
	s.Address = netip.AddrPortFrom(link.Far, 0).String()
	l := s.Listener(t)
	var clients []*conn.Conn
	for range 3 {
		clients = append(clients, s.Dial(t, l))
		conntest.Accept(t, l)
	}
	heard, silent, narrow := clients[0], clients[1], clients[2]
	time.Sleep(timeout / 8)
	dropConnection(link, silent)
	narrowAddr := netip.MustParseAddrPort(narrow.LocalAddr().String())
	link.Drop(func(p lab.Packet) bool { return p.From == narrowAddr && len(p.Payload) > 500 })
	cut := time.Now()
	_, err := narrow.Write(make([]byte, 5000))
	require.NoError(t, err)
	for what, ended := range map[string]<-chan ending{"silent": untilItFails(readAll(silent)), "narrow": untilItFails(readAll(narrow))} {
		e := <-ended
		requireLostInTime(t, what, e, cut, 6*timeout)
		require.Greater(t, e.at.Sub(cut), 3*timeout, what)
	}
	_, err = heard.Ping(t.Context())
	require.NoError(t, err)
}

// TestLabIWARPStoppedPeer stops a server, which is no failure unless a proxy hides its
// kernel. A translator of addresses does not.
func TestLabIWARPStoppedPeer(t *testing.T) {
	t.Parallel()
	if serveSoftwareEcho(t) || !lab.Isolate(t) {
		return
	}
	const timeout = time.Second
	link := lab.NewLink(t, lab.Shape{RoundTrip: 2 * time.Millisecond})
	stopped, port := startIWARPEcho(t, lab.Host, timeout)
	_, otherPort := startIWARPEcho(t, lab.Host, timeout)
	server := netip.AddrPortFrom(link.Far, port)
	translated := netip.MustParseAddrPort("198.19.200.1:80")
	lab.Host.Run(t, "ip route add %v dev near1 src %v; nft 'table ip nat { chain out { type nat hook output priority 0; "+
		"ip daddr %[1]v tcp dport 80 dnat to %[3]v; }; }'", translated.Addr(), link.Near, server)
	proxy := startTCPProxy(t, netip.AddrPortFrom(link.Near, 0).String(), server.String(), netip.AddrPortFrom(link.Far, otherPort).String())
	proxyAddr := netip.MustParseAddrPort(proxy.Addr().String())
	dial := func(addr netip.AddrPort) *conn.Conn {
		c := dialSetup(t, iwarpWithTimeout(timeout), addr)
		require.NoError(t, conntest.Echo(c, []byte("hello")))
		return c
	}
	direct, throughNAT, proxied, proxiedToOther := dial(server), dial(translated), dial(proxyAddr), dial(proxyAddr)

	stopped.Signal("STOP")
	stop := time.Now()
	requireLostInTime(t, "proxied", <-untilItFails(readAll(proxied)), stop, timeout)
	time.Sleep(time.Until(stop.Add(3 * timeout)))
	stopped.Signal("CONT")
	for name, c := range map[string]*conn.Conn{"direct": direct, "through NAT": throughNAT, "to the proxy's other server": proxiedToOther} {
		require.NoError(t, conntest.Echo(c, []byte("again")), name)
	}
}
