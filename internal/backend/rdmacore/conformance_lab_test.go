//go:build lab

package rdmacore

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// rails has one rail for each kind of device.
var rails = []lab.Rail{lab.RXE1, lab.SIW}

// eachDevice runs test in guest 1, once for each kind of device.
func eachDevice(t *testing.T, test func(*testing.T, lab.Rail), options ...lab.Option) {
	if lab.InGuest(t, 1, options...) {
		for _, rail := range rails {
			t.Run(rail.Device(), func(t *testing.T) { test(t, rail) })
		}
	}
}

// ownAddress joins guest 1 to itself through the device on a rail.
func ownAddress(tb testing.TB, rail lab.Rail) conformance.Setup {
	p := New(rail.Network(), nil)
	return conformance.Setup{Client: p, Server: p, ListenAddr: lab.Guest(tb, 1).Addr(rail)}
}

func TestLabConformance(t *testing.T) {
	eachDevice(t, func(t *testing.T, rail lab.Rail) {
		conformance.Run(t, func(t *testing.T) conformance.Setup { return ownAddress(t, rail) })
	})
}

func TestLabDatagramConformance(t *testing.T) {
	if lab.InGuest(t, 1) {
		conformance.RunDatagram(t, func(t *testing.T) conformance.Setup { return ownAddress(t, lab.RXE1) })
	}
}
