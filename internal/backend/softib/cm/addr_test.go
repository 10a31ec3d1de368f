package cm

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLinkLocalAddressesKeepTheirZone(t *testing.T) {
	w := newTestNet(t)
	a, b := netip.MustParseAddrPort("[fe80::a%eth0]:1"), netip.MustParseAddrPort("[fe80::b%eth0]:2")
	var err error
	w.listener, err = w.server.Listen(b, 0, func() {})
	require.NoError(t, err)
	_, server := w.connect(func(d *Dial) { d.Local, d.Remote, d.Route = a, b, Route{Local: a.Addr(), Remote: b.Addr()} })
	assert.Equal(t, []netip.AddrPort{b, a}, []netip.AddrPort{server.Local, server.Remote})
}

func TestPortsAndLimits(t *testing.T) {
	w := newTestNet(t)
	_, err := w.server.Listen(serverAddr, 0, nil)
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	anyPort := netip.AddrPortFrom(serverAddr.Addr(), 0)
	for range ephemeralPorts {
		if _, err := w.server.Listen(anyPort, 0, nil); err != nil {
			t.Fatal(err)
		}
	}
	_, err = w.server.Listen(anyPort, 0, nil)
	require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)

	client := w.dial()
	d := Dial{Local: client.Local, Remote: serverAddr, MTU: 256}
	_, err = w.client.Connect(w.now, d, nil)
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	d.MTU = 255
	_, err = w.client.Connect(w.now, d, nil)
	require.ErrorContains(t, err, "MTU of 255")
	d.Params.Data = make([]byte, 57)
	_, err = w.client.Connect(w.now, d, nil)
	require.ErrorContains(t, err, "limit of 56")
	d.Remote = netip.MustParseAddrPort("[::1]:1")
	_, err = w.client.Connect(w.now, d, nil)
	require.ErrorContains(t, err, "one family")

	w.run(latency)
	c := w.listener.Next()
	require.ErrorContains(t, c.Accept(w.now, Params{Data: make([]byte, 197)}, timers, nil), "limit of 196")
	require.ErrorContains(t, c.Reject(w.now, make([]byte, 149)), "limit of 148")
	w.accept(c)
}
