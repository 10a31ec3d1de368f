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
	for _, b := range labDevices {
		t.Run(b.name, func(t *testing.T) {
			if guest := lab.Guest(t, 1); guest.Enter(t) {
				conntest.Run(t, func(*testing.T) conntest.Setup { return b.setup(netip.AddrPortFrom(guest.Addr(b.rail), 0)) })
			}
		})
	}
}
