//go:build lab

package conn_test

import (
	"net/netip"
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// TestLabStreams runs nettest.TestConn, net/http, TLS and the other checks of a
// stream with both ends on one device.
func TestLabStreams(t *testing.T) {
	eachDeviceInItsOwnGuest(t, func(t *testing.T, s conntest.Setup) {
		conntest.Run(t, func(*testing.T) conntest.Setup { return s })
	})
}

// eachDeviceInItsOwnGuest runs test on both kinds of device at once. The settings
// join a guest to itself.
func eachDeviceInItsOwnGuest(t *testing.T, test func(*testing.T, conntest.Setup)) {
	for i, b := range labDevices {
		t.Run(b.name, func(t *testing.T) {
			t.Parallel()
			if guest := lab.Guest(t, 1+i); guest.Enter(t) {
				test(t, b.setup(netip.AddrPortFrom(guest.Addr(b.rail), 0)))
			}
		})
	}
}
