//go:build lab

package conn_test

import (
	"net/netip"
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

func TestLabSoak(t *testing.T) {
	for _, b := range labDevices {
		t.Run(b.name, func(t *testing.T) {
			if guest := lab.Guest(t, 1); guest.Enter(t) {
				setup := b.setup(netip.AddrPortFrom(guest.Addr(b.rail), 0))
				conntest.Soak{Cycles: *soakCycles / 10, Setup: func() conntest.Setup { return setup }}.Run(t)
			}
		})
	}
}
